use crate::analysis::job::Bottleneck;
use crate::finding::Location;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::TransferBound,
    title: "The job's time goes into copies",
    detects: "A traced job whose copies to and from the GPU take much of its steady state while no kernel runs. That includes copying the data on the host first, as CuPy does. It tells pageable memory from pinned, and many small copies from large ones.",
    matters: "The driver stages pageable memory through a buffer of its own, at a fraction of the link's speed, and the job waits meanwhile.",
    example: Live("A loop that sends a large NumPy array to the GPU for a little arithmetic."),
    fix: "Keep data on the GPU between steps, send it in a smaller type, and copy the next batch on another stream while this one is worked on.",
    sources: &[sources::BEST_PRACTICES],
    check: Check::Single(check),
};

/// Below this size a copy's time is mostly its fixed cost.
const SMALL_COPY_BYTES: u64 = 64 << 10;

const MOSTLY: f64 = 0.75;

const PIN_MEMORY: &str = "Use pinned memory: allocate the host buffer once with cudaMallocHost, and copy with cudaMemcpyAsync.";

fn moves_weights(line: &Line) -> bool {
    line.task == Task::Offload || line.source.mentions(&["weight", "param"])
}

fn check(evidence: &Evidence) -> Option<Draft> {
    let lost = Bottleneck::Transfers.of(evidence)?;
    let (steady, traced) = (&lost.job.steady, &lost.job.steady.traced);
    let stalls = lost.stalls();
    let is_staged = lines::seconds(&stalls) > lost.cost / 2.0;
    let is_pageable = steady.pageable_copy_seconds > steady.time.copy_seconds / 2.0;
    let memory = match () {
        () if is_staged => "host",
        () if is_pageable => "pageable",
        () => "pinned",
    };
    let mean_bytes = traced.copy_bytes / traced.copies.max(1);
    let to_host = traced.copy_to_host_seconds / traced.copy_seconds;
    let direction = match to_host {
        ..0.25 => format!("from {memory} memory to the GPU"),
        MOSTLY.. => format!("from the GPU to {memory} memory"),
        _ => format!("between the GPU and {memory} memory"),
    };
    let on_the_link = steady.time.copy_seconds / lost.cost;
    let speed = on_the_link * traced.copy_bytes as f64 / traced.copy_seconds.max(1e-9) / 1e9;
    let job = lost.job;
    let on_the_host = |line: &Line| {
        let at_line = stalls.iter().filter(|stall| stall.source.as_ref() == Some(&line.source));
        lines::seconds(&at_line.copied().collect_vec())
    };
    let cost = |line: &Line| line.copy_seconds + on_the_host(line);
    let first = job.lines.iter().max_by(|a, b| cost(a).total_cmp(&cost(b)));
    let first = first.filter(|line| cost(line) > lost.cost / 4.0);
    let at = words::optional(", most of all at ", first.map(|line| &line.source), "");
    let summary = format!("copies {direction} took {}, at {speed:.1} GB/s{at}", lost.how_long());
    let fix = if first.is_some_and(moves_weights) {
        "That line streams the model's weights from the host in every step. Keep them on the GPU; if they do not fit, quantise them, or offload fewer layers.".to_owned()
    } else if is_staged {
        "That line also copies or converts the data on the host. Keep the data on the GPU between steps, or else in pinned memory and in the type that is sent.".to_owned()
    } else if mean_bytes < SMALL_COPY_BYTES {
        "Gather the small copies into a few large ones, and keep results on the GPU until the end."
            .to_owned()
    } else if is_pageable && to_host >= MOSTLY {
        "Copy less back to the host, or less often. What must come back is faster into one buffer of pinned memory that is reused.".to_owned()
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
    let copying = job.lines.iter().map(|line| Location {
        source: line.source.clone(),
        call: line.call.clone(),
        seconds: cost(line),
        ranks: line.ranks.clone(),
    });
    let saved = lost.cost + first.map_or(0.0, |line| line.idle_seconds - on_the_host(line));
    let draft = lost.draft(confidence, summary).locations(lines::costliest(copying));
    Some(draft.observed("CUPTI", counted).fix(fix).speedup(lines::speedup(job, saved)))
}
