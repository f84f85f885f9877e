//! Finds the nodes that differ from others with the same hardware. docs/fleet.md has the method.

use gpuwhy_evidence::Absence;

pub use crate::analysis::fleet::report::*;
pub use crate::analysis::fleet::{Node, hostlist};
use crate::analysis::fleet::{group, merge, newest, skipped};
use crate::engine::Diagnosis;
use crate::finding::Severity;
use crate::rule::Check;
use crate::rules::RULES;

/// Both lists are by node name. `silent` has the nodes that gave no report.
pub fn judge(reports: Vec<(String, Node)>, silent: Vec<(String, Absence)>) -> (Fleet, Diagnosis) {
    let (nodes, outdated) = newest(reports);
    let mut members = Vec::from_iter(&nodes);
    members.sort_by_key(|(name, _)| hostlist::order(name));
    let fleet = group(&members, silent.into_iter().filter(|(name, _)| !nodes.contains_key(name)));

    let order = |id: &str| RULES.iter().take_while(|rule| rule.id.as_str() != id).count();
    let mut findings = merge::findings(&members, order);
    for rule in RULES {
        if let Check::Fleet(check) = rule.check {
            findings.extend(check(&fleet).into_iter().map(|draft| rule.complete(draft)));
        }
    }
    findings.sort_by_key(|finding| finding.severity == Severity::Note);
    let skipped = skipped(&fleet, &members, outdated);
    (fleet, Diagnosis { findings, skipped })
}
