//! Findings that one side has and another lacks.

use super::{Change, SharedFinding, Side, Study, label};
use crate::analysis::known_bugs;
use crate::{Finding, Severity, words};

pub(crate) fn find<'a>(side: &'a Side, id: &str) -> Option<&'a Finding> {
    side.findings.iter().find(|finding| finding.id == id)
}

/// Whether the absence of this finding says nothing about the side.
fn is_unchecked(side: &Side, id: &str) -> bool {
    !side.evidence.is_informative() || side.skipped.iter().any(|own| own.check == id)
}

pub(crate) fn table(sides: &[Side]) -> Vec<SharedFinding> {
    let all = || sides.iter().flat_map(|side| &side.findings);
    let those = |test: &dyn Fn(&Side) -> bool| {
        (0..sides.len()).filter(|position| test(&sides[*position])).map(label).collect()
    };
    let shared = |id: String| SharedFinding {
        severity: all()
            .filter(|own| own.id == id)
            .map(|own| own.severity)
            .max()
            .unwrap_or_default(),
        sides: those(&|side| find(side, &id).is_some()),
        unchecked: those(&|side| find(side, &id).is_none() && is_unchecked(side, &id)),
        id,
    };
    words::distinct(all().map(|own| &own.id)).into_iter().map(shared).collect()
}

/// What `side` has, and `other` lacks or has more mildly.
pub(crate) fn beyond(side: &Side, other: &Side) -> Vec<Finding> {
    let is_new = |own: &&Finding| {
        !own.is_known_bug() && find(other, &own.id).is_none_or(|old| old.severity < own.severity)
    };
    let mut all = known_bugs::findings(known_bugs::gained(&other.evidence, &side.evidence));
    all.extend(side.findings.iter().filter(is_new).cloned());
    all
}

/// Each id once for what is new, and once, as a note, for what only a baseline has.
pub(crate) fn unshared(study: &Study) -> Vec<Finding> {
    let mut all: Vec<(bool, Finding, Vec<usize>)> = Vec::new();
    let mut add = |is_new: bool, finding: Finding, side: usize| {
        let is_same = |(kind, known, _): &&mut (bool, Finding, _)| {
            *kind == is_new
                && known.id == finding.id
                && known.severity == finding.severity
                && (!finding.is_known_bug() || known.subjects == finding.subjects)
        };
        match all.iter_mut().find(is_same) {
            Some((.., sides)) => sides.push(side),
            None => all.push((is_new, finding, vec![side])),
        }
    };
    for group in &study.groups {
        let baseline = &study.sides[group[0]];
        for position in group[1..].iter().copied().filter(|_| baseline.evidence.is_informative()) {
            let side = &study.sides[position];
            let wall = study.wall_time(position).and_then(|own| own.verdict);
            for mut finding in beyond(side, baseline) {
                // These come and go near their limits, and count only as news about a slower job.
                let is_about_time =
                    finding.cost_seconds.is_some() && finding.severity < Severity::Error;
                let is_unchecked = is_unchecked(baseline, &finding.id);
                if is_about_time && wall.is_some_and(|own| own != Change::Worse || is_unchecked) {
                    finding.severity = Severity::Note;
                }
                add(true, finding, position);
            }
            for finding in beyond(baseline, side)
                .into_iter()
                .filter(|own| own.severity > Severity::Note && side.evidence.is_informative())
            {
                add(false, Finding { severity: Severity::Note, ..finding }, group[0]);
            }
        }
    }
    all.sort_by_key(|(is_new, ..)| !is_new);
    let placed = |(is_new, finding, sides): (bool, Finding, Vec<usize>)| {
        let whose = words::list(sides.iter().copied().map(label));
        let is_unchecked = study
            .baseline_of(sides[0])
            .is_some_and(|baseline| is_unchecked(&study.sides[baseline], &finding.id));
        let summary = match (is_new, is_unchecked) {
            (true, true) => {
                format!("in {whose}, and not checked in the baseline: {}", finding.summary)
            }
            (true, false) => format!("new in {whose}: {}", finding.summary),
            (false, _) => {
                format!("in the baseline {whose}, and not in every other side: {}", finding.summary)
            }
        };
        Finding { summary, snapshot: Some(sides[0] + 1), saved_in: None, ..finding }
    };
    all.into_iter().map(placed).collect()
}
