use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::ComputeModeExclusive,
    title: "The GPU allows only one process, or none",
    detects: "A compute mode other than Default, or CUDA error 46. Exclusive mode without an error is a note.",
    matters: "A second process cannot use the GPU, and that includes a job's own workers.",
    example: Pasted("CUDA error: all CUDA-capable devices are busy or unavailable"),
    fix: "`nvidia-smi` shows the mode, and which process holds the GPU. Give each process a GPU of its own, or ask the administrator for the default mode. Risk: jobs can then share the GPU, and slow each other.\n$ sudo nvidia-smi --compute-mode=DEFAULT",
    sources: &[sources::NVIDIA_SMI],
    check: Check::Single(check),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let error = evidence.error(&["cudaErrorDevicesUnavailable"]);
    let in_mode = |mode| {
        evidence.gpus.iter().filter(|gpu| gpu.compute_mode == Some(mode)).collect::<Vec<_>>()
    };
    let [prohibited, exclusive] = [ComputeMode::Prohibited, ComputeMode::Exclusive].map(in_mode);
    let (gpus, severity, mode, effect) = match (prohibited.len(), exclusive.is_empty(), error) {
        (0, true, error) => {
            let summary = "the GPU refused the program; the usual cause is an exclusive compute mode with another process on it";
            let draft = Draft::new(Error, Possible, summary).quote(error?);
            let draft = draft.unless(&[XidError, EccErrors]);
            return in_mode(ComputeMode::Default).is_empty().then_some(draft);
        }
        (0, false, None) => {
            (exclusive, Note, "exclusive", "so only one process at a time can use each")
        }
        (0, false, Some(_)) => (exclusive, Error, "exclusive", "and a second process was refused"),
        // A card that only drives a display is often set to Prohibited on purpose.
        (count, _, None) if count < evidence.gpus.len() => {
            (prohibited, Note, "Prohibited", "so CUDA programs must use the others")
        }
        _ => (prohibited, Error, "Prohibited", "so no CUDA program can start"),
    };
    let gpus = || gpus.iter().copied();
    let summary = format!("the compute mode of {} is {mode}, {effect}", words::gpus(gpus()));
    let quotes =
        gpus().map(|gpu| gpu.quote.with_text(format!("{}: compute mode {mode}", gpu.label())));
    let draft = Draft::new(severity, Certain, summary).quotes(error).quotes(quotes);
    Some(draft.gpus(gpus()).fix(RULE.fix.to_owned() + &words::smi_selection(gpus())))
}
