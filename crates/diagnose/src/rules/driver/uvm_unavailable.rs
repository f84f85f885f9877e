use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::UvmUnavailable,
    title: "The unified-memory module is missing or stuck",
    detects: "An nvidia-uvm module that does not load, no /dev/nvidia-uvm while CUDA fails, or CUDA's unknown error (999, formerly 30) with no better explanation.",
    matters: "CUDA cannot start without it, although nvidia-smi works. It often sticks after a suspend and resume.",
    example: Pasted("failed call to cuInit: CUDA_ERROR_UNKNOWN: unknown error"),
    fix: "Stop the programs that use the GPU and reload the module, or reboot. For a container, do it on the host and start the container again.\n$ sudo rmmod nvidia_uvm; sudo modprobe nvidia_uvm",
    sources: &[sources::UVM_CASE],
    check: Check::Single(check),
};

const MESSAGES: [MessageKind; 2] = [MessageKind::UvmFailed, MessageKind::UvmRegionFailed];

fn check(evidence: &Evidence) -> Option<Draft> {
    if environment::uses_windows_driver(evidence) || environment::cuda_works(evidence) {
        return None;
    }
    let error = evidence.error(&["cudaErrorUnknown"]);
    let lacks_node = |host: &Host| !host.device_nodes.iter().any(|node| node == "nvidia-uvm");
    let draft = if environment::has_any(evidence, &MESSAGES) {
        let summary =
            "the nvidia-uvm kernel module is not available, and CUDA cannot start without it";
        Draft::new(Error, Certain, summary).unless(&[DriverNotLoaded])
    } else if error.is_some() && evidence.host.as_ref().is_some_and(lacks_node) {
        Draft::new(Error, Certain, "CUDA does not start, and /dev/nvidia-uvm does not exist")
    } else {
        let when = if evidence.has(MessageKind::Suspended) { "after a suspend, " } else { "" };
        let mid_run =
            "; in the middle of a run, look for a driver error (Xid) in the kernel log instead";
        let (confidence, caveat) = if error?.at_start { (Likely, "") } else { (Possible, mid_run) };
        let summary = format!(
            "{when}CUDA fails with its unknown error, which at start-up usually means a missing or stuck nvidia-uvm module{caveat}"
        );
        let causes = [XidError, EccErrors, DriverNotLoaded, DriverLibraryMismatch, DriverTooOld];
        Draft::new(Error, confidence, summary).unless(&causes)
    };
    let draft = draft.quotes(environment::quotes_of(evidence, &MESSAGES)).quotes(error);
    (!evidence.has(MessageKind::AdapterFailed)).then_some(draft)
}
