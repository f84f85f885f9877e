use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::FabricManagerNotReady,
    title: "The NVSwitch fabric has not come up",
    detects: "CUDA error 802, a Fabric Manager that failed or whose version is not the driver's, or a GPU that has not joined its fabric.",
    matters: "On machines with NVSwitches, CUDA does not start until Fabric Manager has set the switches up, although nvidia-smi looks normal.",
    example: Example::Pasted("cuInit failed: system not yet initialized"),
    fix: "Install the nvidia-fabricmanager package of exactly the driver's version, on the host, and start it. In a virtual machine that has no NVSwitch, ask the provider.\n$ sudo systemctl enable --now nvidia-fabricmanager",
    sources: &[sources::FABRIC_CASE],
    causes: &[],
    check,
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let error = evidence.error(Api::Cuda, &[802]);
    let outside = || {
        evidence
            .gpus
            .iter()
            .filter_map(|gpu| Some((gpu, gpu.fabric_ready.as_ref().filter(|ready| !ready.value)?)))
    };
    let has_no_board = !evidence.gpus.is_empty()
        && evidence.gpus.iter().all(|gpu| {
            environment::model(evidence, gpu).is_some() && !topology::is_sxm(evidence, gpu)
        });
    let failed = evidence.has(MessageKind::FabricServiceFailed)
        && !has_no_board
        && !evidence.has(MessageKind::FabricNotNeeded);
    let draft = if let Some(mismatch) = evidence.message(MessageKind::FabricVersionMismatch) {
        let (service, driver) = (mismatch.text("service")?, mismatch.text("module")?);
        Draft::new(
            Error,
            Certain,
            format!(
                "Fabric Manager is version {service} but the driver is {driver}, so it will not start, and CUDA cannot start without it"
            ),
        )
    } else if error.is_some() && has_no_board && evidence.host.is_none() {
        let summary = "CUDA cannot start: it is waiting for an NVSwitch fabric, although these GPUs do not seem to have one";
        let fix = "If the machine has no NVSwitch, reload the driver or reboot, and in a virtual machine ask the provider.";
        Draft::new(Error, Possible, summary).fix(fix)
    } else if error.is_some() {
        Draft::new(
            Error,
            Likely,
            "CUDA cannot start: it is waiting for the NVSwitch fabric, which Fabric Manager has not set up",
        )
    } else if outside().next().is_some() && !environment::cuda_works(evidence) {
        Draft::new(
            Error,
            Likely,
            format!(
                "CUDA cannot start on {}, for lack of a connection to the NVSwitch fabric",
                words::gpus(outside().map(|(gpu, _)| gpu))
            ),
        )
    } else {
        failed.then(|| {
            Draft::new(
                Warning,
                Likely,
                "the Fabric Manager service is not running; on a machine with NVSwitches, CUDA cannot start without it",
            )
        })?
    };
    let draft = draft.quotes(environment::quotes_of(
        evidence,
        &[MessageKind::FabricVersionMismatch, MessageKind::FabricServiceFailed],
    ));
    let draft = draft
        .quotes(error.map(|error| error.quote.clone()))
        .quotes(outside().map(|(_, ready)| ready.quote.clone()));
    Some(draft.subjects(outside().map(|(gpu, _)| gpu.label())))
}
