//! Drops second-best explanations, and puts root causes before their symptoms. Of two equally
//! grave findings, the one that was measured to cost more leads.

use std::cmp::Reverse;

use crate::finding::{Account, Draft, Finding, Severity};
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
    let mut ranked = Vec::new();
    while !drafts.is_empty() {
        ranked.push(drafts.remove(root_cause(&drafts)));
    }
    charge_once(&mut ranked);
    let finding = |(rule, draft): Ranked| match draft.takes_sources {
        true => complete(rule, draft.finding),
        false => uncited(rule, draft),
    };
    ranked.into_iter().map(finding).collect()
}

/// Of the findings that claim the same time the first keeps it, so that costs can be added up.
fn charge_once(ranked: &mut [Ranked]) {
    let costly = ranked
        .iter_mut()
        .map(|(_, draft)| draft)
        .filter(|draft| draft.finding.cost_seconds.is_some());
    let mut drafts: Vec<&mut Draft> = costly.collect();
    drafts.sort_by_key(|draft| draft.account != Some(Account::WholeJob));
    let mut charged = Vec::new();
    for draft in drafts {
        if charged
            .iter()
            .any(|account| *account == Account::WholeJob || Some(*account) == draft.account)
        {
            draft.finding.cost_seconds = None;
        }
        charged.extend(draft.account);
    }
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
    finding.id = rule.id.into();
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
