use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::SlowSetting,
    title: "A variable trades speed for something else",
    detects: "Variables meant for debugging or as workarounds: CUDA_LAUNCH_BLOCKING, PYTORCH_NO_CUDA_MEMORY_CACHING, NCCL_P2P_DISABLE, NCCL_SHM_DISABLE, NCCL_IB_DISABLE, CUDA_MODULE_LOADING=EAGER and NVIDIA_TF32_OVERRIDE=0. An error message that suggests one does not count.",
    matters: "They are set to chase one fault and then stay in a script or an image for years.",
    example: Example::Pasted("export CUDA_LAUNCH_BLOCKING=1"),
    fix: "Unset any such variable that you no longer need.",
    sources: &[sources::VARIABLES],
    causes: &[],
    check,
};

fn check(evidence: &Evidence) -> Option<Draft> {
    // Without a fast path to lose, switching it off costs nothing.
    let if_present = |present: bool| if present { Warning } else { Note };
    let has_peers = evidence.gpus.len() > 1 && topology::all_use_nvlink(evidence);
    let has_rdma = topology::has_rdma_adapter(evidence);
    // Beside an error, it was set to find that error.
    let debugging = evidence.host.is_none() && !evidence.errors.is_empty();
    let settings = [
        (
            "CUDA_LAUNCH_BLOCKING",
            "1",
            if_present(!debugging),
            "makes the CPU wait for every kernel, which slows the job",
        ),
        (
            "PYTORCH_NO_CUDA_MEMORY_CACHING",
            "1",
            if_present(!debugging),
            "sends every allocation to the driver, which slows the job",
        ),
        (
            "NCCL_P2P_DISABLE",
            "1",
            if_present(has_peers),
            "sends traffic between GPUs the slower way, through the host",
        ),
        ("NCCL_SHM_DISABLE", "1", Note, "keeps NCCL from using shared memory"),
        (
            "NCCL_IB_DISABLE",
            "1",
            if_present(has_rdma),
            "keeps NCCL off InfiniBand and RoCE, on slower sockets",
        ),
        (
            "CUDA_MODULE_LOADING",
            "EAGER",
            Note,
            "loads every kernel at start-up, which costs time and memory",
        ),
        (
            "NVIDIA_TF32_OVERRIDE",
            "0",
            Note,
            "keeps FP32 matrix products off the faster tensor cores",
        ),
    ];
    let mut set: Vec<_> = settings
        .into_iter()
        .filter_map(|(name, value, severity, effect)| {
            Some((
                name,
                evidence.variable(name).filter(|found| found.value == value)?,
                severity,
                effect,
            ))
        })
        .collect();
    set.sort_by_key(|(_, _, severity, _)| std::cmp::Reverse(*severity));
    let effects: Vec<String> = set
        .iter()
        .map(|(name, found, _, effect)| format!("{name}={} {effect}", found.value))
        .collect();
    let names: Vec<&str> = set.iter().map(|(name, ..)| *name).collect();
    let draft = Draft::new(set.first()?.2, Certain, effects.join("; ")).fix(format!(
        "{}\n$ unset {}",
        RULE.fix,
        names.join(" ")
    ));
    // These two show as gaps between kernels, which is the most that they can have cost.
    let delays_launches = names
        .iter()
        .any(|name| ["CUDA_LAUNCH_BLOCKING", "PYTORCH_NO_CUDA_MEMORY_CACHING"].contains(name));
    let traced = crate::analysis::job::on_gpu(evidence)
        .filter(|job| delays_launches && job.tracing.cupti.is_some());
    let gaps = traced.map(|job| job.start_up.launch_gap_seconds + job.steady.launch_gap_seconds);
    let draft = draft.cost(gaps).charged_to(Account::LaunchGaps).causes(if delays_launches {
        &[FindingId::LaunchBound, FindingId::CpuBound]
    } else {
        &[]
    });
    Some(draft.subjects(names).quotes(set.iter().map(|(_, found, ..)| found.quote.clone())))
}
