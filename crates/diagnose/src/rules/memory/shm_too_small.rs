use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::ShmTooSmall,
    title: "Shared memory is too small",
    detects: "NCCL or a data loader running out of /dev/shm. Docker's default of 64 MB is a note, and a warning where there are several GPUs.",
    matters: "NCCL and PyTorch's workers pass data through /dev/shm. When it fills, they die with a bus error or a vague system error.",
    example: Example::Pasted(
        "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).",
    ),
    fix: "Start the container with --shm-size=8g, or with --ipc=host, which gives it access to all of the host's shared memory. In Kubernetes, mount an emptyDir with medium: Memory at /dev/shm.",
    sources: &[sources::SHM_CASE],
    causes: &[],
    check,
};

const DOCKER_DEFAULT_BYTES: u64 = 64 << 20;

fn check(evidence: &Evidence) -> Option<Draft> {
    let listed = evidence
        .message(MessageKind::ShmSize)
        .and_then(|message| Some((words::size_in(message, "size")?, message.quote.clone())));
    let measured =
        evidence.host.as_ref().and_then(|host| host.shm_bytes).map(|bytes| {
            (bytes, Quote::new("/dev/shm", format!("{} in all", words::bytes(bytes))))
        });
    let size = measured.or(listed);
    if let Some(message) = evidence.message(MessageKind::ShmExhausted) {
        let of = size
            .as_ref()
            .map(|(bytes, _)| format!(", which holds {}", words::bytes(*bytes)))
            .unwrap_or_default();
        let draft =
            Draft::new(Error, Likely, format!("the job ran out of shared memory in /dev/shm{of}"));
        return Some(
            draft.subjects(["/dev/shm"]).quote(&message.quote).quotes(size.map(|(_, quote)| quote)),
        );
    }
    // df without -h counts in KiB, and prints no unit.
    let (bytes, quote) = size.filter(|(bytes, _)| {
        (1 << 20..=DOCKER_DEFAULT_BYTES).contains(bytes) && !environment::has_no_gpu(evidence)
    })?;
    let summary = format!(
        "/dev/shm holds only {}, too little for NCCL and for data loaders with workers, which crash when it fills",
        words::bytes(bytes)
    );
    Some(
        Draft::new(if evidence.gpus.len() > 1 { Warning } else { Note }, Possible, summary)
            .subjects(["/dev/shm"])
            .quote(&quote),
    )
}
