use crate::finding::Location;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::SlowingDown,
    title: "The job's steps get longer",
    detects: "A traced job whose steps take longer in each quarter of the steady state than in the one before, and a third longer in the last than in the first. It names the lines that grew.",
    matters: "Work that grows with every step makes the whole job's time grow with the square of its length.",
    example: Live(
        "A loop that appends to an array, and computes a statistic of all of it in every step.",
    ),
    fix: "Find what that line is given more of in every step, such as a list, a concatenated array or a graph. Bound it, or update the result step by step.",
    sources: &[sources::GROWING_WORK_CASE],
    check: Check::Single(check),
};

/// From each quarter to the next, and from the first to the last.
const MIN_RISE: f64 = 1.05;
const MIN_GROWTH: f64 = 4.0 / 3.0;
/// Steps that are only estimated must grow more.
const MIN_ESTIMATED_GROWTH: f64 = 1.6;
/// A line is called the cause if it has this share of the growth.
const MIN_LINE_SHARE: f64 = 0.4;
const MIN_SECONDS: f64 = 4.0;

fn check(evidence: &Evidence) -> Option<Draft> {
    // A server's steps depend on its requests.
    let job =
        job::on_gpu(evidence).filter(|job| job.steady.seconds >= MIN_SECONDS && !job.is_server)?;
    let steps = job.steps.as_ref()?;
    let &[first, _, _, last] = steps.quarter_seconds.as_slice() else { return None };
    let keeps_rising =
        steps.quarter_seconds.iter().tuple_windows().all(|(a, b)| *b >= a * MIN_RISE);
    let least = if steps.is_estimate { MIN_ESTIMATED_GROWTH } else { MIN_GROWTH };
    if !keeps_rising || last < least * first || first <= 0.0 {
        return None;
    }
    let cost = (job.steady.seconds * (1.0 - steps.per_second * first)).max(0.0);
    let grown = job.lines.iter().filter_map(|line| {
        let seconds = cost * (line.step_growth_seconds? / (last - first)).min(1.0);
        Some(Location {
            source: line.source.clone(),
            call: line.call.clone(),
            seconds,
            ranks: line.ranks.clone(),
        })
    });
    let locations = lines::costliest(grown);
    let main = locations.first().filter(|line| line.seconds >= MIN_LINE_SHARE * cost);
    // A fix may leave nothing of the line that grows.
    let whole = main.and_then(|main| job.lines.iter().find(|line| line.source == main.source));
    let saved = whole.map_or(cost, |line| cost.max(line.seconds()));
    let [from, to] = [first, last].map(|seconds| words::microseconds(seconds * 1e6));
    let summary = format!(
        "a step took {from} in the first quarter of the steady state and {to} in the last{}",
        words::optional(", mostly because of ", main.map(|line| &line.source), "")
    );
    let draft =
        Draft::new(Warning, if main.is_some() { Likely } else { Possible }, summary).cost(cost);
    let draft = draft.locations(locations).speedup(lines::speedup(job, saved));
    Some(draft.unless(&[GpuShared, GpuThrottled]))
}
