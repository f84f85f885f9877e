use crate::analysis::compare::{Change, Context, Suspects, regression};
use crate::analysis::metrics;
use crate::finding::Location;
use crate::knowledge::bugs::Impact;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::Slower,
    title: "A job or a test is slower than on the baseline",
    detects: "In `compare`: throughput (a rate that the job prints, or its steps a second), wall time, start-up, JIT compilation, GPU time or a metric of `probe` that is worse by more than the threshold. With repeated runs the difference must be significant. With single runs it must exceed their usual noise, or it is only a note. A slower kernel in a job that is no slower is a note too. Time that went into more work does not count. Where throughput fell, it names the lines that got slower.",
    matters: "An upgrade changes several things at once, and a slowdown is easily blamed on the wrong one, or on noise.",
    example: Live("A job takes 41 s on one machine and 10 s on another, with an older driver."),
    fix: "Undo the change that the finding names. If several came together, run the experiment that the finding proposes.",
    sources: &[sources::SLOW_MACHINE_CASE],
    check: Check::Comparison(check),
};

/// How many of the slower lines the summary names.
const MAX_NAMED_LINES: usize = 3;

/// The growth of the wall time, or else what the lower throughput lost of the steady state.
fn cost(context: &Context, side: usize) -> Option<f64> {
    let wall = context.wall_time(side)?;
    match context.throughput(side).filter(|_| wall.verdict != Some(Change::Worse)) {
        Some(rate) => {
            let steady = context.sides[side].evidence.job.as_ref()?.steady.seconds;
            Some(-steady * rate.change_percent? / 100.0).filter(|seconds| *seconds > 0.0)
        }
        None => wall.difference,
    }
}

fn check(context: &Context, suspects: &mut Vec<Suspects>) -> Option<Draft> {
    let all = regression::all(context, false);
    let worst = all.first()?;
    let lines = context.slower_lines(worst.side).take(MAX_NAMED_LINES).map(|(line, _)| line);
    let details = words::optional("; it got slower at ", Some(words::list(lines)), "")
        + &worst.mention(all.iter().filter(|other| *other.metric != metrics::LINE));
    let cost = cost(context, worst.side).filter(|_| worst.is_of_whole_job());
    let draft = worst.draft(context, &details).cost(cost);
    let location = |(source, seconds)| Location { source, seconds, ..Location::default() };
    let draft = draft.locations(context.slower_lines(worst.side).map(location));
    Some(worst.suspects(context).complete(RULE.id, Impact::Speed, draft, suspects))
}
