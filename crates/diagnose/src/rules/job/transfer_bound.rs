use crate::analysis::job::Bottleneck;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::TransferBound,
    title: "The job's time goes into copies",
    detects: "A traced job whose copies to and from the GPU take much of its steady state while no kernel runs. It tells pageable memory from pinned, and many small copies from large ones.",
    matters: "The driver stages pageable memory through a buffer of its own, at a fraction of the link's speed, and the job waits meanwhile.",
    example: Example::Live(
        "A loop that sends a large NumPy array to the GPU for a little arithmetic.",
    ),
    fix: "Keep data on the GPU between steps, send it in a smaller type, and copy the next batch on another stream while this one is worked on.",
    sources: &[sources::BEST_PRACTICES],
    causes: &[],
    check: Check::Single(check),
};

/// Below this size a copy's time is mostly its fixed cost.
const SMALL_COPY_BYTES: u64 = 64 << 10;

/// How to stop copying from pageable memory.
fn avoid_pageable(job: &Job) -> String {
    let how = if job.uses("torch") {
        "DataLoader(..., pin_memory=True), or one buffer from torch.empty(..., pin_memory=True) that is reused, with non_blocking=True in the copy"
    } else if job.uses("cupy") {
        "make the host array once with cupyx.empty_pinned(), and reuse it"
    } else if job.uses("jax") {
        return "Call jax.device_put once, or ahead of the step that needs it, and do not pass NumPy arrays to each step.".to_owned();
    } else if job.uses("numba") {
        "make the host array once with cuda.pinned_array(), and reuse it"
    } else {
        "allocate the host buffer once with cudaMallocHost, and copy with cudaMemcpyAsync"
    };
    format!("Use pinned memory: {how}.")
}

fn check(evidence: &Evidence) -> Option<Draft> {
    let lost = Bottleneck::Transfers.of(evidence)?;
    let (steady, traced) = (&lost.job.steady, &lost.job.steady.traced);
    let is_pageable = steady.pageable_copy_seconds > lost.cost / 2.0;
    let (memory, mean_bytes) =
        (if is_pageable { "pageable" } else { "pinned" }, traced.copy_bytes / traced.copies.max(1));
    let direction = match traced.copy_to_host_seconds / traced.copy_seconds {
        ..0.25 => format!("from {memory} memory to the GPU"),
        0.75.. => format!("from the GPU to {memory} memory"),
        _ => format!("between the GPU and {memory} memory"),
    };
    let speed = traced.copy_bytes as f64 / traced.copy_seconds.max(1e-9) / 1e9;
    let summary = format!("copies {direction} took {}, at {speed:.1} GB/s", lost.how_long());
    let fix = if mean_bytes < SMALL_COPY_BYTES {
        "Gather the small copies into a few large ones, and keep results on the GPU until the end."
            .to_owned()
    } else if is_pageable {
        avoid_pageable(lost.job) + " Better still, keep the data on the GPU between steps."
    } else {
        RULE.fix.to_owned()
    };
    let counted = format!(
        "{} of {} on average in {} of tracing",
        words::count(traced.copies, "copy"),
        words::bytes(mean_bytes),
        words::seconds(traced.seconds)
    );
    let confidence = if lost.job.tracing.is_estimate { Likely } else { Certain };
    Some(lost.draft(confidence, summary).observed("CUPTI", counted).fix(fix))
}
