//! Sets sides against a baseline: what got worse, and what changed with it. docs/compare.md has
//! the method.

mod differences;
mod figures;
mod gaps;
pub(crate) mod outputs;
mod record;
pub(crate) mod regression;
mod side_findings;
pub(crate) mod suspects;
mod verdict;
mod work;

use gpuwhy_evidence::{Evidence, Skipped};

use crate::rules::{compare::more_memory, compare::output_differs, compare::slower};
use crate::{Diagnosis, Finding, Severity, engine::ranking};
use differences::Row;
pub(crate) use figures::Judged;
pub use record::*;
pub use verdict::is_unclear;

pub(crate) const DEFAULT_THRESHOLD_PERCENT: f64 = 5.0;

/// One job or machine, with what was found on it alone.
#[derive(Default)]
pub struct Side {
    pub name: String,
    pub node: Option<String>,
    pub evidence: Evidence,
    pub findings: Vec<Finding>,
    pub skipped: Vec<Skipped>,
}

/// All that the rules of a comparison see. Sides are referred to by position.
pub(crate) struct Study<'a> {
    pub sides: &'a [Side],
    /// The sides that share a condition, each baseline first.
    pub groups: Vec<Vec<usize>>,
    pub rows: Vec<Row>,
    pub figures: Vec<Judged>,
    pub outputs: Vec<outputs::Judged>,
}

/// Runs are repeats of one another if theirs are equal.
pub fn stacks_of(all: &[&Evidence]) -> Vec<Vec<(String, String)>> {
    let pairs = |stack: Vec<crate::analysis::attributes::Attribute>| {
        // A scheduler gives each run other GPUs.
        let lasting = stack.into_iter().filter(|own| !own.name.ends_with("VISIBLE_DEVICES"));
        lasting.map(|own| (own.name, own.value)).collect()
    };
    crate::analysis::attributes::of_each(all).into_iter().map(pairs).collect()
}

/// A, B, and after Z, AA.
pub fn label(position: usize) -> String {
    let letter = char::from(b'A' + (position % 26) as u8);
    format!("{}{letter}", (position / 26).checked_sub(1).map(label).unwrap_or_default())
}

impl Side {
    fn condition(&self) -> Option<String> {
        self.evidence.repeats.as_ref()?.condition()
    }
}

fn groups(sides: &[Side]) -> Vec<Vec<usize>> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (position, side) in sides.iter().enumerate() {
        match groups.iter_mut().find(|group| sides[group[0]].condition() == side.condition()) {
            Some(group) => group.push(position),
            None => groups.push(vec![position]),
        }
    }
    groups
}

/// A threshold that was given also replaces the allowance for the noise of single runs.
pub fn compare(sides: &[Side], threshold_percent: Option<f64>) -> (Comparison, Diagnosis) {
    let groups = groups(sides);
    let threshold = verdict::Threshold::new(threshold_percent);
    let study = Study {
        sides,
        rows: differences::rows(sides),
        figures: groups.iter().flat_map(|group| figures::judge(sides, group, threshold)).collect(),
        outputs: groups.iter().flat_map(|group| outputs::judge(sides, group)).collect(),
        groups,
    };
    let mut suspects = Vec::new();
    let drafts = [
        (&slower::RULE, slower::check(&study, &mut suspects)),
        (&more_memory::RULE, more_memory::check(&study, &mut suspects)),
        (&output_differs::RULE, output_differs::check(&study, &mut suspects)),
    ];
    let mut findings = side_findings::unshared(&study);
    findings.extend(
        drafts.into_iter().filter_map(|(rule, draft)| Some(ranking::uncited(rule, draft?))),
    );
    findings.sort_by_key(|finding| finding.severity == Severity::Note);
    let comparison = Comparison {
        threshold_percent: threshold_percent.unwrap_or(DEFAULT_THRESHOLD_PERCENT),
        sides: (0..sides.len()).map(|position| study.named(position)).collect(),
        figures: study.figures.iter().map(|own| own.record.clone()).collect(),
        outputs: study.outputs.iter().map(|own| own.record.clone()).collect(),
        differences: study.rows.iter().filter_map(Row::difference).collect(),
        findings: side_findings::table(sides),
        suspects,
        has_common_ground: (0..sides.len()).any(|position| study.has_common_ground(position)),
        is_partial: (0..sides.len()).any(|side| {
            study.baseline_of(side).is_some() && !study.has_common_ground(side)
                || !gaps::lacking(&study, side).is_empty()
        }),
    };
    (comparison, Diagnosis { findings, skipped: gaps::skipped(&study) })
}

impl Study<'_> {
    /// `None` for a baseline.
    pub(crate) fn baseline_of(&self, side: usize) -> Option<usize> {
        self.groups.iter().find(|group| group[1..].contains(&side)).map(|group| group[0])
    }

    pub(crate) fn wall_time(&self, side: usize) -> Option<&Measured> {
        self.figures.iter().filter(|own| own.record.is_wall_time()).find_map(|own| own.of(side))
    }

    pub(crate) fn row(&self, name: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.name == name)
    }

    /// For a quotation. The report lists the commands once.
    pub(crate) fn source(&self, side: usize) -> &str {
        let Side { name, evidence, .. } = &self.sides[side];
        if evidence.repeats.as_ref().is_some_and(|own| own.template.is_some()) {
            "gpuwhy compare --run"
        } else {
            name
        }
    }

    fn has_common_ground(&self, side: usize) -> bool {
        self.baseline_of(side).is_some_and(|baseline| {
            self.figures.iter().any(|figure| figure.sides.contains(&side))
                || self.rows.iter().any(|row| row.both(baseline, side).is_some())
                || (self.sides[side].findings.iter())
                    .any(|own| side_findings::find(&self.sides[baseline], &own.id).is_some())
        })
    }

    fn named(&self, position: usize) -> NamedSide {
        let side = &self.sides[position];
        NamedSide {
            label: label(position),
            name: side.name.clone(),
            node: side.node.clone(),
            baseline: self.baseline_of(position).map(label),
            untimed: gaps::untimed(&side.evidence),
        }
    }
}
