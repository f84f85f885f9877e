use crate::analysis::job::Bottleneck;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::TransferBound,
    title: "The job's time goes into copies",
    detects: "A traced job whose copies to and from the GPU take much of its steady state while no kernel runs. It tells pageable memory from pinned, and many small copies from large ones.",
    matters: "The driver stages pageable memory through a buffer of its own, at a fraction of the link's speed, and the job waits meanwhile.",
    example: Live("A loop that sends a large NumPy array to the GPU for a little arithmetic."),
    fix: "Keep data on the GPU between steps, send it in a smaller type, and copy the next batch on another stream while this one is worked on.",
    sources: &[sources::BEST_PRACTICES],
    check: Check::Single(check),
};

/// Below this size a copy's time is mostly its fixed cost.
const SMALL_COPY_BYTES: u64 = 64 << 10;

const PIN_MEMORY: &str = "Use pinned memory: allocate the host buffer once with cudaMallocHost, and copy with cudaMemcpyAsync.";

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
        let how = fixes::for_framework(TransferBound, lost.job).map_or(PIN_MEMORY, |(fix, _)| fix);
        format!("{how} Better still, keep the data on the GPU between steps.")
    } else {
        RULE.fix.to_owned()
    };
    let (copies, mean) = (words::count(traced.copies, "copy"), words::bytes(mean_bytes));
    let window = words::seconds(traced.seconds);
    let counted = format!("{copies} of {mean} on average in {window} of tracing");
    let confidence = if lost.job.tracing.is_estimate { Likely } else { Certain };
    Some(lost.draft(confidence, summary).observed("CUPTI", counted).fix(fix))
}
