//! Findings that one side has and another lacks.

use super::{Context, SharedFinding, Side, label};
use crate::analysis::known_bugs;
use crate::finding::{Finding, Severity};
use crate::words;

/// The highest severity at which a side has this finding.
fn severity(side: &Side, id: &str) -> Option<Severity> {
    side.findings.iter().filter(|finding| finding.id == id).map(|finding| finding.severity).max()
}

pub(super) fn has(side: &Side, id: &str) -> bool {
    severity(side, id).is_some()
}

/// Whether the absence of this finding says nothing about the side.
fn is_unchecked(side: &Side, id: &str) -> bool {
    !side.evidence.is_informative() || side.skipped.iter().any(|skipped| skipped.check == id)
}

pub(super) fn table(sides: &[Side]) -> Vec<SharedFinding> {
    let labels = |test: &dyn Fn(&Side) -> bool| {
        (0..sides.len()).filter(|position| test(&sides[*position])).map(label).collect()
    };
    let row = |id: String| SharedFinding {
        severity: sides.iter().filter_map(|side| severity(side, &id)).max().unwrap_or_default(),
        sides: labels(&|side| has(side, &id)),
        unchecked: labels(&|side| !has(side, &id) && is_unchecked(side, &id)),
        id,
    };
    let ids = sides.iter().flat_map(|side| &side.findings).map(|finding| &finding.id);
    words::distinct(ids).into_iter().map(row).collect()
}

/// The findings of `side` that `other` lacks, or has at a lower severity.
pub(super) fn only_in(side: &Side, other: &Side) -> Vec<Finding> {
    let is_new = |finding: &&Finding| {
        !finding.is_known_bug() && severity(other, &finding.id) < Some(finding.severity)
    };
    let mut all = known_bugs::findings(known_bugs::gained(&other.evidence, &side.evidence));
    all.extend(side.findings.iter().filter(is_new).cloned());
    all
}

/// Adds a side to an equivalent finding in the list, or else adds the finding. Two findings of one
/// side stay apart even if they have one id.
fn merge(all: &mut Vec<(Finding, Vec<usize>)>, finding: Finding, side: usize) {
    let equivalent = all.iter_mut().find(|(known, sides)| {
        (&known.id, known.severity) == (&finding.id, finding.severity)
            && (!finding.is_known_bug() || known.subjects == finding.subjects)
            && (known.summary == finding.summary || !sides.contains(&side))
    });
    match equivalent {
        Some((_, sides)) => sides.push(side),
        None => all.push((finding, vec![side])),
    }
}

impl Context<'_> {
    /// The findings that are new on some side, and then, as notes, those that only a baseline has.
    pub(crate) fn unshared_findings(&self) -> Vec<Finding> {
        let (mut new, mut gone) = (Vec::new(), Vec::new());
        let pairs = self.groups.iter().flat_map(|all| all[1..].iter().map(|side| (all[0], *side)));
        for (first, position) in pairs.filter(|pair| self.sides[pair.0].evidence.is_informative()) {
            let (baseline, side) = (&self.sides[first], &self.sides[position]);
            let is_slower = self.is_slower(position);
            for mut finding in only_in(side, baseline) {
                // A finding about time comes and goes near its threshold. It stays a warning only
                // if the job got slower and the baseline was checked for it.
                let is_marginal =
                    finding.cost_seconds.is_some() && finding.severity < Severity::Error;
                let is_regression = is_slower == Some(true) && !is_unchecked(baseline, &finding.id);
                if is_marginal && is_slower.is_some() && !is_regression {
                    finding.severity = Severity::Note;
                }
                merge(&mut new, finding, position);
            }
            for finding in only_in(baseline, side) {
                if finding.severity > Severity::Note && side.evidence.is_informative() {
                    merge(&mut gone, Finding { severity: Severity::Note, ..finding }, first);
                }
            }
        }
        let with_sides = |(finding, sides): (Finding, Vec<usize>)| {
            let labels = words::list(sides.iter().copied().map(label));
            let place = match self.baseline_of(sides[0]) {
                None => format!("in the baseline {labels}, and not in every other side"),
                Some(baseline) if is_unchecked(&self.sides[baseline], &finding.id) => {
                    format!("in {labels}, and not checked in the baseline")
                }
                Some(_) => format!("new in {labels}"),
            };
            let summary = format!("{place}: {}", finding.summary);
            Finding { summary, snapshot: Some(sides[0] + 1), saved_in: None, ..finding }
        };
        new.into_iter().chain(gone).map(with_sides).collect()
    }
}
