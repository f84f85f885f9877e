use crate::fleet::{Fleet, hostlist};
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::NodeUnreachable,
    title: "A node gave no report",
    detects: "In `fleet`: a node that Slurm calls down, that could not start gpuwhy, that did not answer before the deadline, or whose answer is no report. One that is busy, drained, reserved or powered down is only listed as not checked.",
    matters: "The node that cannot answer is often the sickest, and would otherwise be missing from the picture.",
    example: Example::Live("slurmd has stopped on one node, and Slurm has not noticed yet."),
    fix: "Log in to it, or look at its console. If it is up, run `gpuwhy check` there.",
    sources: &[sources::SINFO],
    causes: &[],
    check: crate::rule::needs_several,
};

pub(crate) fn check(fleet: &Fleet) -> Option<Draft> {
    let all: Vec<_> = fleet.absent.iter().filter(|own| own.absence.is_unreachable).collect();
    let nodes: Vec<String> = all.iter().flat_map(|own| own.nodes.clone()).collect();
    let reason = match all.as_slice() {
        [] => return None,
        [only] => format!(": {}", only.absence.reason),
        _ => String::new(),
    };
    let count = if nodes.len() > 1 { format!(" ({} nodes)", nodes.len()) } else { String::new() };
    let quotes = all.iter().filter(|_| all.len() > 1).map(|own| {
        Quote::new(
            "gpuwhy fleet",
            format!("{}: {}", hostlist::brief(&own.nodes), own.absence.reason),
        )
    });
    let summary = format!("{}{count} gave no report{reason}", hostlist::brief(&nodes));
    Some(Draft::new(Error, Certain, summary).quotes(quotes).subjects(nodes))
}
