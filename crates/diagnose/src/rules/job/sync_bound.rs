use crate::analysis::job::Bottleneck;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::SyncBound,
    title: "The job keeps waiting for the GPU",
    detects: "A profiled job whose GPU is idle because the host waits for it, as .item(), .cpu(), a boolean mask, a blocking copy and an explicit synchronisation do. That is the time in the waits and just after them, and as much of the other launches as the waits kept from running ahead. Without a trace it goes by the code of the line.",
    matters: "The host normally queues work far ahead of the GPU. Each wait empties the queue, and the GPU then stands still until the host has caught up.",
    example: Live("A loop that calls .item() for each sample, to count the right answers."),
    fix: "Keep the results on the GPU, and read them back together and seldom.",
    sources: &[sources::BEST_PRACTICES],
    check: Check::Single(check),
};

const READING_BACK: [&str; 10] = [
    ".item()",
    ".cpu()",
    ".tolist()",
    ".numpy()",
    ".get()",
    "asnumpy(",
    "asarray(",
    "float(",
    "int(",
    "print(",
];
const SHAPE_FROM_DATA: [&str; 5] =
    ["nonzero(", "masked_select(", "unique(", "repeat_interleave(", "["];

fn fix(job: &Job, stall: &Stall, line: &SourceLine) -> &'static str {
    let starts_with = |word| line.code.as_ref().is_some_and(|code| code.starts_with(word));
    // A shape that depends on the data is counted by a kernel.
    let only_copies = |costs: &Line| costs.copy_seconds > job::NEARLY_ALL * costs.gpu_seconds;
    let has_anomaly_detection = job.stalls.iter().any(|stall| stall.task == Task::AnomalyDetection);
    if let Some((_, fix)) = lines::of_task(Task::AnomalyDetection).filter(|_| has_anomaly_detection)
    {
        fix
    } else if line.mentions(&["ynchronize(", "block_until_ready"]) {
        "Remove that wait: work on one stream runs in order without it. For timing, use CUDA events."
    } else if !line.is_python() {
        "Keep the result on the GPU and read it back every few hundred iterations, or copy with cudaMemcpyAsync and pinned memory."
    } else if stall.task == Task::Upload && job.uses("torch") {
        "Each copy from the host also waits. Make the tensor once, before the loop, or copy whole batches from pinned memory with non_blocking=True."
    } else if line.mentions(&READING_BACK)
        || ["if ", "while ", "assert "].into_iter().any(starts_with)
        || job.lines.iter().any(|costs| costs.source == *line && only_copies(costs))
    {
        "Keep those values on the GPU: work on the whole batch at once, add results up there, and read them once in many steps."
    } else if line.mentions(&SHAPE_FROM_DATA) {
        "A result whose shape depends on the data, as with a boolean mask, makes the host wait. Keep the shape fixed: multiply by the mask, or use where() or masked_fill()."
    } else {
        RULE.fix
    }
}

fn check(evidence: &Evidence) -> Option<Draft> {
    let lost = Bottleneck::Synchronization.of(evidence)?;
    let (job, stalls) = (lost.job, lost.stalls());
    let named = stalls.iter().find_map(|stall| Some((*stall, stall.source.as_ref()?)));
    let host = if job.uses("python") { "Python" } else { "the host" };
    let often = named.and_then(|(stall, _)| stall.calls).map(|calls| lines::how_often(job, calls));
    let who = named.map_or("the job".to_owned(), |(_, line)| line.to_string());
    let summary = format!(
        "{who} {} for the GPU{}, and the GPU then waits for {host}",
        if often.is_some() { "waits" } else { "seems to wait" },
        words::optional(" ", often.as_ref(), "")
    );
    let saved = lost.cost + lines::fetching_seconds(job, &stalls);
    let draft = lost.draft(if often.is_some() { Certain } else { Possible }, summary);
    let draft = draft.when(often.is_none(), |draft| {
        draft.observed("stacks", "its calls were not traced, but that line reads a result or waits")
    });
    let draft = draft.fix(named.map_or(RULE.fix, |(stall, line)| fix(job, stall, line)));
    let source = if job.uses("torch") { sources::PYTORCH_TUNING } else { sources::BEST_PRACTICES };
    Some(draft.speedup(lines::speedup(job, saved)).cite(source))
}
