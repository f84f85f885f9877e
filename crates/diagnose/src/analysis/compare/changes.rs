//! How each metric changed between a baseline and the other sides of its group.

use gpuwhy_evidence::{Quote, Run, SourceLine};

use super::lines::{self, LineTimes};
use super::throughput::Throughput;
use super::verdict::Test;
use super::work::{JITTER_SECONDS, PART_SHARE, WorkMismatch};
use super::{Change, ComparedMetric, Measured, Side, comparable, label};
use crate::analysis::Unit;
use crate::analysis::metrics::{self, MetricSpec, Role, Samples};
use crate::analysis::statistics;

const MAX_KERNELS: usize = 6;
const MAX_LINES: usize = 5;
/// Lines are sampled, so with too few runs for a test one must grow by this share of all the time.
const UNTESTED_LINE_SHARE: f64 = 0.05;

/// One metric, on the sides that have it.
pub(crate) struct MetricResult {
    pub metric: &'static MetricSpec,
    pub report: ComparedMetric,
    /// The position of each of `report.sides`, the baseline first.
    pub sides: Vec<usize>,
    /// Where each side's value was read, if in a paste.
    pub quotes: Vec<Option<Quote>>,
    /// The sides whose change may only show that they did other work.
    mismatches: Vec<(usize, WorkMismatch)>,
    /// For a line of code: that line, and the seconds that its slowdown cost the side.
    pub line: Option<(SourceLine, f64)>,
}

impl MetricResult {
    pub(crate) fn of(&self, side: usize) -> Option<&Measured> {
        self.report.sides.get(self.sides.iter().position(|known| *known == side)?)
    }

    pub(crate) fn verdict(&self, side: usize) -> Option<Change> {
        self.of(side)?.verdict
    }

    pub(crate) fn mismatch(&self, side: usize) -> Option<WorkMismatch> {
        self.mismatches.iter().find(|(other, _)| *other == side).map(|(_, mismatch)| *mismatch)
    }

    pub(super) fn set_aside(&mut self, side: usize, mismatch: WorkMismatch) {
        self.mismatches.push((side, mismatch));
        self.mark_unclear(side);
    }

    pub(super) fn mark_unclear(&mut self, side: usize) {
        if let Some(position) = self.sides.iter().position(|known| *known == side) {
            self.report.sides[position].verdict = Some(Change::Unclear);
        }
    }

    pub(crate) fn sides_that_are(&self, wanted: &[Change]) -> Vec<usize> {
        let verdict = |side: &usize| self.of(*side)?.verdict.filter(|found| wanted.contains(found));
        self.sides.iter().copied().filter(|side| verdict(side).is_some()).collect()
    }

    pub(crate) fn is_same_metric(&self, other: &Self) -> bool {
        self.metric == other.metric && self.report.subject == other.report.subject
    }
}

fn measured(side: usize, samples: &Samples) -> Measured {
    Measured {
        side: label(side),
        median: statistics::median(samples.values.clone()).unwrap_or_default(),
        interval: statistics::median_interval(&samples.values),
        runs: samples.values.len(),
        outliers: statistics::outliers(&samples.values),
        place: samples.place.clone(),
        ..Measured::default()
    }
}

/// Kernels that both sides run are compared by time per launch. One that the baseline lacks is
/// compared by total time, so this gives the baseline a total of zero for it, and no other totals.
fn with_new_kernels(mut baseline: Vec<Samples>, others: &[Vec<Samples>]) -> Vec<Samples> {
    let is_total = |samples: &Samples| *samples.metric == metrics::NEW_KERNEL;
    let totals: Vec<Samples> = baseline.extract_if(.., |samples| is_total(samples)).collect();
    let Some(runs) = totals.iter().map(|total| total.values.len()).max() else { return baseline };
    for total in others.iter().flatten().filter(|samples| is_total(samples)) {
        if !totals.iter().chain(&baseline).any(|known| known.is_same_metric(total)) {
            baseline.push(Samples { values: vec![0.0; runs], ..total.clone() });
        }
    }
    baseline
}

/// What the tests against one baseline share.
struct Judge<'a> {
    sides: &'a [Side],
    baseline: usize,
    threshold: Option<f64>,
    tests: usize,
}

impl Judge<'_> {
    /// `None` without other sides. The floors are those of [`Test`].
    fn compare<'s>(
        &self,
        base: &Samples,
        others: impl IntoIterator<Item = (usize, &'s Samples)>,
        [floor, untested_floor]: [f64; 2],
    ) -> Option<MetricResult> {
        let Self { sides, baseline, threshold, tests } = *self;
        let experiment = |side: usize| sides[side].evidence.repeats.as_ref()?.experiment.as_ref();
        let (metric, first) = (base.metric, measured(baseline, base));
        let percent =
            |change: f64| (first.median > metric.floor).then(|| 100.0 * change / first.median);
        let (mut positions, mut quotes) = (vec![baseline], vec![base.quote.clone()]);
        let mut report = ComparedMetric {
            name: metric.key.to_owned(),
            title: metric.title.to_owned(),
            unit: metric.unit,
            subject: base.subject.clone(),
            condition: sides[baseline].condition(),
            sides: vec![first.clone()],
        };
        for (side, samples) in others {
            let is_paired = experiment(side).is_some() && experiment(side) == experiment(baseline);
            let test = Test { metric, threshold, floor, untested_floor, is_paired, tests };
            let (shift, change) = test.judge(&base.values, &samples.values);
            let interval =
                shift.interval.and_then(|[low, high]| Some([percent(low)?, percent(high)?]));
            report.sides.push(Measured {
                difference: Some(shift.estimate),
                change_percent: percent(shift.estimate),
                change_interval_percent: interval,
                verdict: Some(change),
                ..measured(side, samples)
            });
            positions.push(side);
            quotes.push(samples.quote.clone());
        }
        let (sides, mismatches) = (positions, Vec::new());
        (sides.len() > 1).then_some(MetricResult {
            metric,
            report,
            sides,
            quotes,
            mismatches,
            line: None,
        })
    }

    /// The lines that take longer per unit of work on a side, the costliest first.
    fn slower_lines(
        &self,
        runs: [&[Run]; 2],
        side: usize,
        throughput: Throughput,
    ) -> Vec<MetricResult> {
        let result = |LineTimes { source, before, after }| {
            let unit_microseconds = 1e6 / statistics::median(throughput.values(runs[0])?)?;
            let floors = [PART_SHARE, UNTESTED_LINE_SHARE].map(|share| share * unit_microseconds);
            let before = Samples::new(&metrics::LINE, before)?.of(&source.to_string());
            let after = Samples::new(&metrics::LINE, after)?;
            let mut result = self.compare(&before, [(side, &after)], floors)?;
            let units = |run: &Run| Some(throughput.of(run)? * run.steady_seconds?);
            let units = statistics::median(runs[1].iter().filter_map(units))?;
            result.line = Some((source, units * result.of(side)?.difference? / 1e6));
            result.report.title = format!("time per {} at", throughput.noun());
            (result.verdict(side)? == Change::Worse).then_some(result)
        };
        let cost =
            |result: &MetricResult| result.line.as_ref().map_or(0.0, |(_, seconds)| *seconds);
        let mut all: Vec<_> =
            lines::matched(runs, throughput).into_iter().filter_map(result).collect();
        all.sort_by(|a, b| cost(b).total_cmp(&cost(a)));
        all.truncate(MAX_LINES);
        all
    }
}

pub(super) fn of(sides: &[Side], group: &[usize], threshold: Option<f64>) -> Vec<MetricResult> {
    let evidence = |side: usize| &sides[side].evidence;
    let runs: Vec<Vec<Run>> = group.iter().map(|side| metrics::runs(evidence(*side))).collect();
    let runs: Vec<&[Run]> = runs.iter().map(Vec::as_slice).collect();
    let throughput = Throughput::shared(&runs);
    let beside_pastes = group.iter().any(|side| !evidence(*side).is_live());
    let read = |at: usize| {
        let rate =
            throughput.and_then(|shared| Samples::new(shared.metric, shared.values(runs[at])?));
        Vec::from_iter(rate.into_iter().chain(metrics::of(evidence(group[at]), beside_pastes)))
    };
    let others: Vec<Vec<Samples>> = (1..group.len()).map(read).collect();
    let baseline = with_new_kernels(read(0), &others);
    let wall = baseline.iter().find(|samples| *samples.metric == metrics::WALL);
    let wall = wall.and_then(|wall| statistics::median(wall.values.clone())).unwrap_or_default();
    let interim_checks =
        group.iter().filter_map(|side| evidence(*side).repeats.as_ref()?.interim_checks).max();
    let tests = others.len().saturating_mul(interim_checks.unwrap_or(1) as usize);
    let judge = Judge { sides, baseline: group[0], threshold, tests };

    let compare = |base: &Samples| {
        let is_time = base.metric.unit == Unit::Seconds;
        let is_part = is_time && base.metric.role != Role::Primary;
        let floor = base.metric.floor.max(if is_part { PART_SHARE * wall } else { 0.0 });
        let untested_floor = if is_time && wall > 0.0 { JITTER_SECONDS } else { 0.0 };
        let alike = group[1..].iter().zip(&others).filter_map(|(side, all)| {
            Some((*side, all.iter().find(|samples| samples.is_same_metric(base))?))
        });
        judge.compare(base, alike, [floor, untested_floor])
    };
    let mut results: Vec<MetricResult> = baseline.iter().filter_map(compare).collect();
    for (&side, own) in group.iter().zip(&runs).skip(1) {
        let pair = [runs[0], own];
        comparable::check(&mut results, pair, side, throughput);
        // In a job that is no slower, time has only moved from one line to another.
        let has_fallen = |shared: &Throughput| {
            let mut rates = results.iter().filter(|result| result.metric == shared.metric);
            rates.any(|rate| rate.verdict(side) == Some(Change::Worse))
        };
        if let Some(throughput) = throughput.filter(has_fallen) {
            results.extend(judge.slower_lines(pair, side, throughput));
        }
    }
    // Of the kernels, only the first few that changed are shown.
    let mut kernels = 0;
    results.retain(|result| {
        let is_kernel = [&metrics::KERNEL, &metrics::NEW_KERNEL].contains(&result.metric);
        let has_changed = !result.sides_that_are(&[Change::Worse, Change::Better]).is_empty();
        kernels += usize::from(is_kernel && has_changed);
        !is_kernel || has_changed && kernels <= MAX_KERNELS
    });
    results
}
