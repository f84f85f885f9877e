use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::UvmUnavailable,
    title: "The unified-memory module is missing or stuck",
    detects: "An nvidia-uvm module that does not load, no /dev/nvidia-uvm while CUDA fails, or CUDA's unknown error (999, formerly 30) with no better explanation.",
    matters: "CUDA cannot start without it, although nvidia-smi works. It often sticks after a suspend and resume.",
    example: Example::Pasted("failed call to cuInit: CUDA_ERROR_UNKNOWN: unknown error"),
    fix: "Stop the programs that use the GPU and reload the module, or reboot. For a container, do it on the host and start the container again.\n$ sudo rmmod nvidia_uvm; sudo modprobe nvidia_uvm",
    sources: &[sources::UVM_CASE],
    causes: &[],
    check,
};

const SIGNS: [MessageKind; 2] = [MessageKind::UvmFailed, MessageKind::UvmRegionFailed];

fn check(evidence: &Evidence) -> Option<Draft> {
    if environment::uses_windows_driver(evidence) || environment::cuda_works(evidence) {
        return None;
    }
    let error = evidence.error(Api::Cuda, &[999]);
    let node_missing = evidence
        .host
        .as_ref()
        .is_some_and(|host| !host.device_nodes.iter().any(|node| node == "nvidia-uvm"));
    let draft = if SIGNS.iter().any(|sign| evidence.has(*sign)) {
        Draft::new(
            Error,
            Certain,
            "the nvidia-uvm kernel module is not available, and CUDA cannot start without it",
        )
        .unless(&[FindingId::DriverNotLoaded])
    } else if node_missing {
        error.map(|_| {
            Draft::new(Error, Certain, "CUDA does not start, and /dev/nvidia-uvm does not exist")
        })?
    } else {
        let when = if evidence.has(MessageKind::Suspended) { "after a suspend, " } else { "" };
        let caveat = if error?.at_start {
            ""
        } else {
            "; in the middle of a run, look for a driver error (Xid) in the kernel log instead"
        };
        let summary = format!(
            "{when}CUDA fails with its unknown error, which at start-up usually means a missing or stuck nvidia-uvm module{caveat}"
        );
        let draft = Draft::new(Error, if error?.at_start { Likely } else { Possible }, summary);
        draft.unless(&[
            FindingId::XidError,
            FindingId::EccErrors,
            FindingId::DriverNotLoaded,
            FindingId::DriverLibraryMismatch,
            FindingId::DriverTooOld,
        ])
    };
    let draft = draft
        .quotes(environment::quotes_of(evidence, &SIGNS))
        .quotes(error.map(|error| error.quote.clone()));
    (!evidence.has(MessageKind::AdapterFailed)).then_some(draft)
}
