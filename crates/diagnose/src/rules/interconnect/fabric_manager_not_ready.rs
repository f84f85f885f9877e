use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::FabricManagerNotReady,
    title: "The NVSwitch fabric has not come up",
    detects: "CUDA error 802, a Fabric Manager that failed or whose version is not the driver's, or a GPU that has not joined its fabric.",
    matters: "On machines with NVSwitches, CUDA does not start until Fabric Manager has set the switches up, although nvidia-smi looks normal.",
    example: Pasted("cuInit failed: system not yet initialized"),
    fix: "Install the nvidia-fabricmanager package of exactly the driver's version, on the host, and start it. In a virtual machine that has no NVSwitch, ask the provider.\n$ sudo systemctl enable --now nvidia-fabricmanager",
    sources: &[sources::FABRIC_CASE],
    check: Check::Single(check),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let error = evidence.error(&["cudaErrorSystemNotReady"]);
    let is_outside = |gpu: &&Gpu| gpu.fabric_ready.as_ref().is_some_and(|ready| !ready.value);
    let outside = || evidence.gpus.iter().filter(is_outside);
    // Only SXM boards have NVSwitches.
    let is_card =
        |gpu| environment::model(evidence, gpu).is_some() && !topology::is_sxm(evidence, gpu);
    let has_no_board = !evidence.gpus.is_empty() && evidence.gpus.iter().all(is_card);
    let is_needed = !has_no_board && !evidence.has(MessageKind::FabricNotNeeded);
    let draft = if let Some(mismatch) = evidence.message(MessageKind::FabricVersionMismatch) {
        let (service, driver) = (mismatch.text("service")?, mismatch.text("module")?);
        let summary = format!(
            "Fabric Manager is version {service} but the driver is {driver}, so it will not start, and CUDA cannot start without it"
        );
        Draft::new(Error, Certain, summary)
    } else if error.is_some() && has_no_board && !evidence.is_live() {
        let summary = "CUDA cannot start: it is waiting for an NVSwitch fabric, although these GPUs do not seem to have one";
        let fix = "If the machine has no NVSwitch, reload the driver or reboot, and in a virtual machine ask the provider.";
        Draft::new(Error, Possible, summary).fix(fix)
    } else if error.is_some() {
        let summary = "CUDA cannot start: it is waiting for the NVSwitch fabric, which Fabric Manager has not set up";
        Draft::new(Error, Likely, summary)
    } else if outside().next().is_some() && !environment::cuda_works(evidence) {
        let gpus = words::gpus(outside());
        let summary =
            format!("CUDA cannot start on {gpus}, for lack of a connection to the NVSwitch fabric");
        Draft::new(Error, Likely, summary)
    } else if evidence.has(MessageKind::FabricServiceFailed) && is_needed {
        let summary = "the Fabric Manager service is not running; on a machine with NVSwitches, CUDA cannot start without it";
        Draft::new(Warning, Likely, summary)
    } else {
        return None;
    };
    let kinds = [MessageKind::FabricVersionMismatch, MessageKind::FabricServiceFailed];
    let draft = draft.quotes(environment::quotes_of(evidence, &kinds)).quotes(error);
    Some(draft.quotes(outside().flat_map(|gpu| &gpu.fabric_ready)).gpus(outside()))
}
