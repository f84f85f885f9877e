use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::CommunicationBound,
    title: "The GPUs spend their time exchanging data",
    detects: "A traced job in which every GPU runs nothing but NCCL's kernels for much of the steady state.",
    matters: "Those kernels run while they wait, so the GPUs look fully used. The cause is a slow path between them, a slow rank on another machine, or too little work for each exchange.",
    example: Live("Data-parallel training across a PCIe switch with ACS on."),
    fix: "Look for a slow path between the GPUs, on each machine of the job. The first command finds faults of PCIe, and the second a slow network.\n$ sudo \"$(command -v gpuwhy)\" check\n$ NCCL_DEBUG=INFO NCCL_DEBUG_FILE=/dev/stderr gpuwhy run --capture-stderr -- COMMAND\nIf all is well, exchange less often, with larger batches or gradient accumulation.",
    sources: &[sources::NCCL_TROUBLESHOOTING],
    check: Check::Single(check),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let job = job::on_gpu(evidence)?;
    let steady = job::working_seconds(&job.steady);
    // Take the GPU that waits least. The others also wait for it, which is gpu-imbalance.
    let least = job.gpus.iter().map(|gpu| gpu.collective_seconds).reduce(f64::min)?;
    if least < job::MIN_SECONDS.max(job::BOUND_SHARE * steady) {
        return None;
    }
    let (time, steady_time) = (words::seconds(least), words::seconds(steady));
    let summary = format!(
        "the GPU did nothing but exchange data, or wait to, for about {time} of the {steady_time} after start-up"
    );
    let quotes = job.gpus.iter().map(|gpu| {
        let time = words::seconds(gpu.collective_seconds);
        Quote::new("CUPTI", format!("{}: only NCCL's kernels for {time}", job::label(gpu)))
    });
    Some(Draft::new(Warning, Likely, summary).cost(least).quotes(quotes))
}
