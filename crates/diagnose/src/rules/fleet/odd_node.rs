use std::cmp::Reverse;

use crate::analysis::fleet::{Fleet, Group, Outlier, hostlist};
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::OddNode,
    title: "A node is unlike the others with the same GPUs",
    detects: "In `fleet`: another driver, library or setting than most of the group has, a missing GPU, a finding that most do not have, or a metric of `probe` that is at least 10% worse than usual and far outside the group's own spread. Another Linux kernel, and a metric that a busy host could explain, are notes.",
    matters: "A job on many nodes runs at the pace of the slowest, and a job that only sometimes lands on it seems to fail at random.",
    example: Live("One of 200 nodes still has last year's driver."),
    fix: "Make the node like the others, or take it out of service until it is.",
    sources: &[sources::SLOW_MACHINE_CASE],
    check: Check::Fleet(check),
};

/// Any more are merged into the last.
const MAX_FINDINGS: usize = 30;

/// `all` are the ways in which one set of nodes differs, the most severe first.
fn draft(group: &Group, all: &[&Outlier]) -> Draft {
    let (nodes, severity) = (&all[0].nodes, all[0].severity);
    let verb =
        if nodes.len() == 1 { "has".to_owned() } else { format!("({} nodes) have", nodes.len()) };
    let mut descriptions: Vec<&str> =
        all.iter().take(4).map(|outlier| outlier.description.as_str()).collect();
    let more = format!("and {} more", words::count(all.len() - descriptions.len(), "difference"));
    descriptions.extend((all.len() > descriptions.len()).then_some(more.as_str()));
    let is_tie = all.iter().all(|outlier| outlier.is_tie);
    let tie = if is_tie { "; either could be the odd one" } else { "" };
    let summary = format!("{} {verb} {}{tie}", hostlist::brief(nodes), descriptions.join("; "));
    let peers = format!("{} of {}", nodes.len(), group.describe());
    Draft::new(severity, if is_tie { Possible } else { Likely }, summary)
        .subjects(nodes)
        .observed("gpuwhy fleet", peers)
        .fix(words::distinct(all.iter().map(|outlier| &outlier.advice)).join("\n"))
}

/// One finding for each set of nodes that differ in the same ways.
fn check(fleet: &Fleet) -> Vec<Draft> {
    let mut drafts = Vec::new();
    for group in &fleet.groups {
        let mut outliers = group.outliers.iter().collect_vec();
        outliers.sort_by_key(|outlier| (&outlier.nodes, Reverse(outlier.severity)));
        drafts.extend(outliers.chunk_by(|a, b| a.nodes == b.nodes).map(|all| draft(group, all)));
    }
    drafts.sort_by_key(|draft| Reverse((draft.finding.severity, draft.finding.subjects.len())));
    if drafts.len() > MAX_FINDINGS {
        let rest = drafts.split_off(MAX_FINDINGS - 1);
        let nodes = words::distinct(rest.iter().flat_map(|draft| &draft.finding.subjects));
        let summary =
            format!("{} are odd in other ways, which the JSON lists", hostlist::brief(&nodes));
        drafts.push(Draft::new(rest[0].finding.severity, Likely, summary).subjects(nodes));
    }
    drafts
}
