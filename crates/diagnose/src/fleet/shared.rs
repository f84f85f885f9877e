//! The nodes' own findings and gaps, each once however many nodes have it.

use std::cmp::Reverse;

use gpuwhy_evidence::{FindingId, Quote, Skipped};

use super::{Member, grouped, hostlist};
use crate::{Finding, RULES, words};

/// Texts that are still different beyond this many are left out.
const MAX_KINDS: usize = 100;

/// What is left of a text without the addresses, counts and process ids of one node.
pub(crate) fn without_numbers(text: &str) -> String {
    text.split([' ', '\n']).filter(|word| !word.contains(|c: char| c.is_ascii_digit())).collect()
}

/// Two Xids or two buggy versions are two faults; two addresses are one.
fn kind(finding: &Finding) -> String {
    match finding.id.parse() {
        Ok(FindingId::XidError) => {
            finding.summary.split(" (").next().unwrap_or_default().to_owned()
        }
        _ if finding.is_known_bug() => finding.subjects.concat(),
        _ => without_numbers(finding.fix.lines().next().unwrap_or_default()),
    }
}

pub(crate) fn findings(members: &[Member]) -> Vec<Finding> {
    let all =
        members.iter().flat_map(|(name, node)| node.findings.iter().map(move |own| (*name, own)));
    let mut alike = grouped(all, |(_, own)| (&own.id, own.severity, kind(own)));
    let depth =
        |id: &str| RULES.iter().position(|rule| rule.id.as_str() == id).unwrap_or(usize::MAX);
    alike.sort_by_key(|all| (Reverse(all[0].1.severity), depth(&all[0].1.id), Reverse(all.len())));
    // Past the limit, the rest of each id become one, so that no node is lost.
    let rest = alike.split_off(alike.len().min(MAX_KINDS));
    alike.extend(grouped(rest.into_iter().flatten(), |(_, own)| (&own.id, own.severity)));
    let joined = |all: Vec<(&String, &Finding)>| {
        let (first, example) = all[0];
        let nodes = words::distinct(all.iter().map(|(name, _)| name));
        let is_same =
            all.iter().all(|(_, own)| own.summary == example.summary && own.fix == example.fix);
        let whose = if is_same { String::new() } else { format!(", for example on {first}") };
        let quote = |own: &Quote| Quote {
            source: format!("{} on {first}", own.source),
            line: None,
            text: own.text.clone(),
        };
        Finding {
            summary: format!("on {}{whose}: {}", hostlist::brief(&nodes), example.summary),
            evidence: example.evidence.iter().map(quote).collect(),
            subjects: nodes,
            snapshot: None,
            saved_in: None,
            ..example.clone()
        }
    };
    alike.into_iter().map(joined).collect()
}

pub(crate) fn skipped(members: &[Member]) -> Vec<Skipped> {
    let all =
        members.iter().flat_map(|(name, node)| node.skipped.iter().map(move |own| (*name, own)));
    let mut alike = grouped(all, |(_, own)| (&own.check, without_numbers(&own.reason)));
    alike.sort_by_key(|all| Reverse(all.len()));
    let joined = |all: &Vec<(&String, &Skipped)>| {
        let nodes = words::distinct(all.iter().map(|(name, _)| name));
        let whose = if nodes.len() == members.len() {
            "every node".to_owned()
        } else {
            hostlist::brief(&nodes)
        };
        let example = if all.iter().all(|(_, own)| own.reason == all[0].1.reason) {
            ""
        } else {
            "for example "
        };
        Skipped::new(&all[0].1.check, format!("on {whose}, {example}{}", all[0].1.reason))
    };
    let more = alike.len().checked_sub(MAX_KINDS).filter(|more| *more > 0);
    let more = more.map(|more| {
        Skipped::new("others", format!("{more} more gaps are in the nodes' own reports"))
    });
    alike.iter().take(MAX_KINDS).map(joined).chain(more).collect()
}
