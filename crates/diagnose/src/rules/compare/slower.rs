use crate::analysis::metrics;
use crate::compare::{Study, Suspects, regression};
use crate::knowledge::bugs::Harm;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::Slower,
    title: "A job or a test is slower than on the baseline",
    detects: "In `compare`: wall time, start-up, JIT compilation, GPU time or a figure of `probe` that is worse by more than the threshold. With repeated runs the difference must be significant. With single ones it must be beyond their usual noise, and is otherwise a note. So is a slower kernel in a job that is no slower.",
    matters: "An upgrade changes several things at once, and a slowdown is easily blamed on the wrong one, or on noise.",
    example: Example::Live(
        "A job takes 41 s on one machine and 10 s on another, with an older driver.",
    ),
    fix: "Undo the change that the finding names. If several came together, run the experiment that the finding proposes.",
    sources: &[sources::SLOW_MACHINE_CASE],
    causes: &[],
    check: crate::rule::needs_several,
};

pub(crate) fn check(study: &Study, suspects: &mut Vec<Suspects>) -> Option<Draft> {
    let all = regression::all(study, false);
    let lead = all.first()?;
    let cost = lead.own.difference.filter(|_| *lead.figure.quantity == metrics::WALL);
    let draft = lead.draft(study, &lead.beside(all.iter().copied())).cost(cost);
    Some(lead.attribute(study).complete(RULE.id.as_str(), Harm::Speed, draft, suspects))
}
