use crate::analysis::fleet::{Fleet, hostlist};
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::NodeUnreachable,
    title: "A node gave no report",
    detects: "In `fleet`: a node that Slurm calls down, that could not start gpuwhy, that did not answer before the deadline, or whose answer is not a report. A node that is busy, drained, reserved or powered down is only listed as not checked.",
    matters: "The node that cannot answer is often the most broken one, and would otherwise be missing from the picture.",
    example: Live("slurmd has stopped on one node, and Slurm has not noticed yet."),
    fix: "Log in to it, or look at its console. If it is up, run `gpuwhy check` there.",
    sources: &[sources::SINFO],
    check: Check::Fleet(check),
};

fn check(fleet: &Fleet) -> Vec<Draft> {
    let groups: Vec<_> = fleet.absent.iter().filter(|group| group.absence.is_unreachable).collect();
    let nodes: Vec<String> = groups.iter().flat_map(|group| group.nodes.clone()).collect();
    let reason = match groups.as_slice() {
        [] => return Vec::new(),
        [only] => format!(": {}", only.absence.reason),
        _ => String::new(),
    };
    let count = if nodes.len() > 1 { format!(" ({} nodes)", nodes.len()) } else { String::new() };
    let quotes = groups.iter().filter(|_| groups.len() > 1).map(|group| {
        let text = format!("{}: {}", hostlist::brief(&group.nodes), group.absence.reason);
        Quote::new("gpuwhy fleet", text)
    });
    let summary = format!("{}{count} gave no report{reason}", hostlist::brief(&nodes));
    vec![Draft::new(Error, Certain, summary).quotes(quotes).subjects(nodes)]
}
