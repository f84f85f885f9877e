use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::fleet::{Fleet, Group, Outlier, hostlist};
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::OddNode,
    title: "A node is unlike the others with the same GPUs",
    detects: "In `fleet`: another driver, library or setting than most of the group has, a missing GPU, a finding that most are free of, or a figure of `probe` that is at least 10% worse than usual and far outside the group's own spread. Another Linux kernel, and a figure that a busy host could explain, are notes.",
    matters: "A job on many nodes runs at the pace of the slowest, and a job that only sometimes lands on it seems to fail at random.",
    example: Example::Live("One of 200 nodes still has last year's driver."),
    fix: "Make the node like the others, or take it out of service until it is.",
    sources: &[sources::SLOW_MACHINE_CASE],
    causes: &[],
    check: crate::rule::needs_several,
};

/// The rest share one finding.
const MAX_FINDINGS: usize = 30;

fn draft(group: &Group, all: &[&Outlier]) -> Draft {
    let (nodes, gravest) =
        (&all[0].nodes, all.iter().map(|own| own.severity).max().unwrap_or_default());
    let verb =
        if nodes.len() == 1 { "has".to_owned() } else { format!("({} nodes) have", nodes.len()) };
    let mut descriptions: Vec<&str> =
        all.iter().take(4).map(|own| own.description.as_str()).collect();
    let more = format!("and {} more", words::count(all.len() - descriptions.len(), "difference"));
    descriptions.extend((all.len() > descriptions.len()).then_some(more.as_str()));
    let is_tie = all.iter().all(|own| own.is_tie);
    let tie = if is_tie { "; either could be the odd one" } else { "" };
    let summary = format!("{} {verb} {}{tie}", hostlist::brief(nodes), descriptions.join("; "));
    let peers = format!("{} of {}", nodes.len(), group.describe());
    Draft::new(gravest, if is_tie { Possible } else { Likely }, summary)
        .subjects(nodes)
        .quote(&Quote::new("gpuwhy fleet", peers))
        .fix(words::distinct(all.iter().map(|own| &own.advice)).join("\n"))
}

/// One for each set of nodes that are odd in the same ways.
pub(crate) fn check(fleet: &Fleet) -> Vec<Draft> {
    let mut drafts = Vec::new();
    for group in &fleet.groups {
        let mut by_nodes: BTreeMap<&[String], Vec<&Outlier>> = BTreeMap::new();
        group.oddities.iter().for_each(|own| by_nodes.entry(&own.nodes).or_default().push(own));
        for all in by_nodes.values_mut() {
            all.sort_by_key(|own| Reverse(own.severity));
            drafts.push(draft(group, all));
        }
    }
    drafts.sort_by_key(|own| Reverse((own.finding.severity, own.finding.subjects.len())));
    if drafts.len() > MAX_FINDINGS {
        let rest = drafts.split_off(MAX_FINDINGS - 1);
        let nodes = words::distinct(rest.iter().flat_map(|own| &own.finding.subjects));
        let summary =
            format!("{} are odd in other ways, which the JSON lists", hostlist::brief(&nodes));
        drafts.push(Draft::new(rest[0].finding.severity, Likely, summary).subjects(nodes));
    }
    drafts
}
