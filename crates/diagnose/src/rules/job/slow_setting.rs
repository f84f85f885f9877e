use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::SlowSetting,
    title: "A variable trades speed for something else",
    detects: "Variables meant for debugging or as workarounds: CUDA_LAUNCH_BLOCKING, PYTORCH_NO_CUDA_MEMORY_CACHING, NCCL_P2P_DISABLE, NCCL_SHM_DISABLE, NCCL_IB_DISABLE, CUDA_MODULE_LOADING=EAGER and NVIDIA_TF32_OVERRIDE=0. An error message that suggests one does not count.",
    matters: "They are set to chase one fault and then stay in a script or an image for years.",
    example: Pasted("export CUDA_LAUNCH_BLOCKING=1"),
    fix: "Unset any such variable that you no longer need.",
    sources: &[sources::VARIABLES],
    check: Check::Single(check),
};

/// Each variable with its slow value, and its effect.
const SETTINGS: [(&str, &str); 7] = [
    ("CUDA_LAUNCH_BLOCKING=1", "makes the CPU wait for every kernel, which slows the job"),
    (
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "sends every allocation to the driver, which slows the job",
    ),
    ("NCCL_P2P_DISABLE=1", "sends traffic between GPUs the slower way, through the host"),
    ("NCCL_SHM_DISABLE=1", "keeps NCCL from using shared memory"),
    ("NCCL_IB_DISABLE=1", "keeps NCCL off InfiniBand and RoCE, on slower sockets"),
    ("CUDA_MODULE_LOADING=EAGER", "loads every kernel at start-up, which costs time and memory"),
    ("NVIDIA_TF32_OVERRIDE=0", "keeps FP32 matrix products off the faster tensor cores"),
];
const DELAY_LAUNCHES: [&str; 2] = ["CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING"];

fn is_costly(evidence: &Evidence, name: &str) -> bool {
    match name {
        // In a paste with an error, it was set to debug that error.
        _ if DELAY_LAUNCHES.contains(&name) => evidence.is_live() || evidence.errors.is_empty(),
        // Switching off a fast path that the machine lacks costs nothing.
        "NCCL_P2P_DISABLE" => evidence.gpus.len() > 1 && topology::all_use_nvlink(evidence),
        "NCCL_IB_DISABLE" => topology::has_rdma_adapter(evidence),
        _ => false,
    }
}

fn check(evidence: &Evidence) -> Option<Draft> {
    let set = SETTINGS.iter().filter_map(|(setting, effect)| {
        let (name, value) = setting.split_once('=')?;
        (evidence.variable(name)?.value == value).then(|| (name, format!("{setting} {effect}")))
    });
    let set = set.sorted_by_key(|(name, _)| !is_costly(evidence, name));
    let (names, effects): (Vec<_>, Vec<_>) = set.unzip();
    let severity = if is_costly(evidence, names.first()?) { Warning } else { Note };
    let draft = Draft::new(severity, Certain, effects.join("; "))
        .fix(format!("{}\n$ unset {}", RULE.fix, names.join(" ")))
        .quotes(names.iter().filter_map(|name| evidence.variable(name)))
        .subjects(&names);
    if !names.iter().any(|name| DELAY_LAUNCHES.contains(name)) {
        return Some(draft);
    }
    // The delays show as gaps between kernels, so those are the most that they can have cost.
    let traced = job::on_gpu(evidence).filter(|job| job.tracing.cupti.is_some());
    let gaps = traced.map(|job| job.start_up.launch_gap_seconds + job.steady.launch_gap_seconds);
    let draft = draft.cost(gaps).charged_to(TimeBucket::LaunchGaps);
    Some(draft.causes(&[LaunchBound, CpuBound]))
}
