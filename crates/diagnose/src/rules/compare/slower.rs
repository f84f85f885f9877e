use crate::analysis::compare::{Context, Suspects, regression};
use crate::analysis::metrics;
use crate::knowledge::bugs::Impact;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::Slower,
    title: "A job or a test is slower than on the baseline",
    detects: "In `compare`: wall time, start-up, JIT compilation, GPU time or a metric of `probe` that is worse by more than the threshold. With repeated runs the difference must be significant. With single runs it must exceed their usual noise, or it is only a note. A slower kernel in a job that is no slower is a note too.",
    matters: "An upgrade changes several things at once, and a slowdown is easily blamed on the wrong one, or on noise.",
    example: Live("A job takes 41 s on one machine and 10 s on another, with an older driver."),
    fix: "Undo the change that the finding names. If several came together, run the experiment that the finding proposes.",
    sources: &[sources::SLOW_MACHINE_CASE],
    check: Check::Comparison(check),
};

fn check(context: &Context, suspects: &mut Vec<Suspects>) -> Option<Draft> {
    let all = regression::all(context, false);
    let worst = all.first()?;
    let cost = worst.measured.difference.filter(|_| *worst.metric == metrics::WALL);
    let draft = worst.draft(context, &worst.mention(&all)).cost(cost);
    Some(worst.suspects(context).complete(RULE.id, Impact::Speed, draft, suspects))
}
