//! Drops second-best explanations, and puts root causes before their symptoms. Of two equally
//! grave findings, the one that was measured to cost more leads.

use std::cmp::Reverse;

use crate::finding::{Draft, Finding, Severity};
use crate::rule::Rule;

type Ranked = (&'static Rule, Draft);

fn is_alarm((_, draft): &Ranked) -> bool {
    draft.finding.severity > Severity::Note
}

pub(crate) fn rank(mut drafts: Vec<Ranked>) -> Vec<Finding> {
    // One at a time, weakest rule first, so that two that yield to each other do not both go.
    while let Some(position) = drafts.iter().rposition(|(rule, draft)| {
        drafts.iter().any(|other| {
            other.0.id != rule.id
                && is_alarm(other)
                && other.1.finding.severity >= draft.finding.severity
                && draft.unless.contains(&other.0.id)
        })
    }) {
        drafts.remove(position);
    }
    drafts.sort_by_key(|(_, Draft { finding, .. })| {
        let milliseconds = finding.cost_seconds.map(|seconds| (seconds * 1e3) as u64);
        Reverse((finding.severity, milliseconds, finding.confidence))
    });
    let mut findings = Vec::new();
    while !drafts.is_empty() {
        let (rule, draft) = drafts.remove(root_cause(&drafts));
        findings.push(complete(rule, draft.finding));
    }
    findings
}

/// Follows the gravest finding back through whatever may have caused it.
fn root_cause(drafts: &[Ranked]) -> usize {
    let mut position = 0;
    for _ in 0..drafts.len() {
        let id = drafts[position].0.id;
        let is_cause = |other: &Ranked| {
            is_alarm(other) && (other.0.causes.contains(&id) || other.1.causes.contains(&id))
        };
        match drafts.iter().position(is_cause) {
            Some(cause) => position = cause,
            None => break,
        }
    }
    position
}

pub(crate) fn complete(rule: &Rule, mut finding: Finding) -> Finding {
    finding.id = rule.id.to_owned();
    if finding.fix.is_empty() {
        finding.fix = rule.fix.to_owned();
    }
    if finding.references.is_empty() {
        finding.references = rule.sources.to_vec();
    }
    finding
}

/// For a rule whose sources are only examples, which say nothing about the cause at hand.
pub(crate) fn uncited(rule: &Rule, draft: Draft) -> Finding {
    let references = draft.finding.references.clone();
    Finding { references, ..complete(rule, draft.finding) }
}
