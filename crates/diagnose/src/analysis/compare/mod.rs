//! What the rules of `compare` see: each side's attributes, metrics and outputs against its
//! baseline's. A side is one job or machine, and is referred to by its position.

mod changes;
mod comparable;
mod differences;
mod lines;
pub(crate) mod outputs;
pub(crate) mod regression;
pub(crate) mod report;
mod side_findings;
mod skipped;
pub(crate) mod suspects;
mod throughput;
mod verdict;
mod work;

use gpuwhy_evidence::{Evidence, Skipped, SourceLine};

use crate::analysis::attributes::{self, Attribute};
use crate::analysis::{Unit, grouped};
use crate::finding::Finding;
use changes::MetricResult;
use differences::Row;
use outputs::OutputResult;
pub(crate) use report::*;
pub use verdict::is_unclear;

const DEFAULT_THRESHOLD_PERCENT: f64 = 5.0;

/// One job or machine, with what was found on it alone.
#[derive(Default)]
pub struct Side {
    pub name: String,
    pub node: Option<String>,
    pub evidence: Evidence,
    pub findings: Vec<Finding>,
    pub skipped: Vec<Skipped>,
}

pub(crate) struct Context<'a> {
    pub sides: &'a [Side],
    threshold_percent: Option<f64>,
    /// The sides that share their `--vary` values and so can be compared, each baseline first.
    pub groups: Vec<Vec<usize>>,
    /// One for each attribute, such as the driver's version.
    pub rows: Vec<Row>,
    pub metrics: Vec<MetricResult>,
    pub outputs: Vec<OutputResult>,
}

/// The names and values of each run's attributes. Runs with equal lists are repeats of one job.
pub fn environments_of(runs: &[&Evidence]) -> Vec<Vec<(String, String)>> {
    let pairs = |attributes: Vec<Attribute>| {
        let pairs = attributes.into_iter().map(|attribute| (attribute.name, attribute.value));
        // A scheduler gives each run different GPUs.
        pairs.filter(|(name, _)| !name.ends_with("VISIBLE_DEVICES")).collect()
    };
    attributes::of_each(runs).into_iter().map(pairs).collect()
}

/// A, B, and after Z, AA.
pub fn label(position: usize) -> String {
    let letter = char::from(b'A' + (position % 26) as u8);
    format!("{}{letter}", (position / 26).checked_sub(1).map(label).unwrap_or_default())
}

impl Side {
    /// The values of `--vary` that it ran with.
    pub(crate) fn condition(&self) -> Option<String> {
        self.evidence.repeats.as_ref()?.condition()
    }
}

impl<'a> Context<'a> {
    pub(crate) fn new(sides: &'a [Side], threshold_percent: Option<f64>) -> Self {
        let groups = grouped(0..sides.len(), |side| sides[*side].condition());
        let metrics =
            groups.iter().flat_map(|group| changes::of(sides, group, threshold_percent)).collect();
        let outputs = groups.iter().flat_map(|group| outputs::compare(sides, group)).collect();
        Self { sides, threshold_percent, groups, rows: differences::rows(sides), metrics, outputs }
    }

    /// Everything but the suspects, which the rules add.
    pub(crate) fn report(&self) -> Comparison {
        let sides = || 0..self.sides.len();
        let is_partial = |side| {
            self.baseline_of(side).is_some() && !self.shares_anything(side)
                || !skipped::missing(self, side).is_empty()
        };
        Comparison {
            threshold_percent: self.threshold_percent.unwrap_or(DEFAULT_THRESHOLD_PERCENT),
            sides: sides().map(|side| self.named(side)).collect(),
            metrics: self.metrics.iter().map(|result| result.report.clone()).collect(),
            outputs: self.outputs.iter().map(|result| result.report.clone()).collect(),
            differences: self.rows.iter().filter_map(Row::difference).collect(),
            findings: side_findings::table(self.sides),
            suspects: Vec::new(),
            has_common_ground: sides().any(|side| self.shares_anything(side)),
            is_partial: sides().any(is_partial),
        }
    }

    /// `None` for a baseline.
    pub(crate) fn baseline_of(&self, side: usize) -> Option<usize> {
        self.groups.iter().find(|group| group[1..].contains(&side)).map(|group| group[0])
    }

    pub(crate) fn wall_time(&self, side: usize) -> Option<&Measured> {
        let mut walls = self.metrics.iter().filter(|result| result.report.is_wall_time());
        walls.find_map(|result| result.of(side))
    }

    /// A side's work done a second, if that can be compared with its baseline's.
    pub(crate) fn throughput(&self, side: usize) -> Option<&Measured> {
        let rates = self.metrics.iter().filter(|result| result.metric.unit == Unit::PerSecond);
        rates.filter(|result| result.mismatch(side).is_none()).find_map(|result| result.of(side))
    }

    /// Whether a side's throughput or wall time is worse; `None` if it has neither.
    pub(crate) fn is_slower(&self, side: usize) -> Option<bool> {
        let both = [self.throughput(side), self.wall_time(side)].into_iter().flatten();
        both.filter_map(|measured| Some(measured.verdict? == Change::Worse)).max()
    }

    /// The lines that got slower on a side, each with the seconds that this cost; the costliest first.
    pub(crate) fn slower_lines(&self, side: usize) -> impl Iterator<Item = (SourceLine, f64)> {
        let worse = move |result: &&MetricResult| result.verdict(side) == Some(Change::Worse);
        self.metrics.iter().filter(worse).filter_map(|result| result.line.clone())
    }

    pub(crate) fn row(&self, name: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.name == name)
    }

    /// The source of a quote about a side. Commands are long, and the report lists them anyway.
    pub(crate) fn source(&self, side: usize) -> &str {
        let Side { name, evidence, .. } = &self.sides[side];
        let was_run = evidence.repeats.as_ref().is_some_and(|repeats| repeats.template.is_some());
        if was_run { "gpuwhy compare --run" } else { name }
    }

    /// Whether a side shows any metric, attribute or finding that its baseline shows too.
    fn shares_anything(&self, side: usize) -> bool {
        let Some(baseline) = self.baseline_of(side) else { return false };
        let is_shared = |finding: &Finding| side_findings::has(&self.sides[baseline], &finding.id);
        self.metrics.iter().any(|result| result.sides.contains(&side))
            || self.rows.iter().any(|row| row.both(baseline, side).is_some())
            || self.sides[side].findings.iter().any(is_shared)
    }

    fn named(&self, position: usize) -> NamedSide {
        let side = &self.sides[position];
        NamedSide {
            label: label(position),
            name: side.name.clone(),
            node: side.node.clone(),
            baseline: self.baseline_of(position).map(label),
            untimed: skipped::untimed(&side.evidence),
        }
    }
}
