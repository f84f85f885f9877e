//! Merges the nodes' findings and skipped checks, so that each appears only once.

use std::cmp::Reverse;

use gpuwhy_evidence::{FindingId, Skipped};

use super::{Member, Node, grouped, hostlist};
use crate::finding::Finding;
use crate::words;

/// The most distinct findings, or skipped checks, that a report lists.
const MAX_KINDS: usize = 100;

/// The items of one list from every node, each with its node's name.
pub(super) fn with_names<'a, T: 'a>(
    members: &[Member<'a>],
    list: fn(&Node) -> &Vec<T>,
) -> impl Iterator<Item = (&'a String, &'a T)> {
    members.iter().flat_map(move |&(name, node)| list(node).iter().map(move |item| (name, item)))
}

/// What is left of a text without the addresses, counts and process ids of one node.
pub(crate) fn without_numbers(text: &str) -> String {
    text.split([' ', '\n']).filter(|word| !word.contains(|c: char| c.is_ascii_digit())).collect()
}

/// What tells findings with one id apart. Two Xid codes or two buggy versions are different faults,
/// but the same fault at two PCI addresses is not.
fn kind(finding: &Finding) -> String {
    match finding.id.parse() {
        Ok(FindingId::XidError) => {
            finding.summary.split(" (").next().unwrap_or_default().to_owned()
        }
        _ if finding.is_known_bug() => finding.subjects.concat(),
        _ => without_numbers(finding.fix.lines().next().unwrap_or_default()),
    }
}

/// `order` gives an id's position among the rules, where deeper causes come first.
pub(crate) fn findings(members: &[Member], order: impl Fn(&str) -> usize) -> Vec<Finding> {
    let all = with_names(members, |node| &node.findings);
    let mut alike = grouped(all, |(_, finding)| (&finding.id, finding.severity, kind(finding)));
    alike.sort_by_key(|all| (Reverse(all[0].1.severity), order(&all[0].1.id), Reverse(all.len())));
    // Past the limit, merge by id alone, so that no node is lost.
    let rest = alike.split_off(alike.len().min(MAX_KINDS));
    alike.extend(grouped(rest.into_iter().flatten(), |(_, found)| (&found.id, found.severity)));
    let merged = |all: Vec<(&String, &Finding)>| {
        let (first, mut finding) = (all[0].0, all[0].1.clone());
        let nodes = words::distinct(all.iter().map(|(name, _)| name));
        let differs =
            |other: &Finding| other.summary != finding.summary || other.fix != finding.fix;
        let example = all.iter().any(|(_, other)| differs(other)).then_some(first);
        let place = hostlist::brief(&nodes) + &words::optional(", for example on ", example, "");
        for quote in &mut finding.evidence {
            quote.source += &format!(" on {first}");
            quote.line = None;
        }
        let summary = format!("on {place}: {}", finding.summary);
        Finding { summary, subjects: nodes, snapshot: None, saved_in: None, ..finding }
    };
    alike.into_iter().map(merged).collect()
}

pub(super) fn skipped(members: &[Member]) -> Vec<Skipped> {
    let all = with_names(members, |node| &node.skipped);
    let mut alike = grouped(all, |(_, skipped)| (&skipped.check, without_numbers(&skipped.reason)));
    alike.sort_by_key(|all| Reverse(all.len()));
    let merged = |all: &Vec<(&String, &Skipped)>| {
        let Skipped { check, reason } = all[0].1;
        let nodes = words::distinct(all.iter().map(|(name, _)| name));
        let is_everywhere = nodes.len() == members.len();
        let place = if is_everywhere { "every node".to_owned() } else { hostlist::brief(&nodes) };
        let is_same = all.iter().all(|(_, other)| other.reason == *reason);
        let example = if is_same { "" } else { "for example " };
        Skipped::new(check, format!("on {place}, {example}{reason}"))
    };
    let mut skipped: Vec<Skipped> = alike.iter().take(MAX_KINDS).map(merged).collect();
    if let more @ 1.. = alike.len().saturating_sub(MAX_KINDS) {
        let reason = format!("{more} more skipped checks are in the nodes' own reports");
        skipped.push(Skipped::new("others", reason));
    }
    skipped
}
