//! How each metric changed between a baseline and the other sides of its group.

use gpuwhy_evidence::{Evidence, Quote};

use super::verdict::Test;
use super::work::{self, JITTER_SECONDS, PART_SHARE, WorkMismatch};
use super::{Change, ComparedMetric, Measured, Side, label};
use crate::analysis::Unit;
use crate::analysis::metrics::{self, MetricSpec, Role, Samples};
use crate::analysis::statistics;

const MAX_KERNELS: usize = 6;

/// One metric, on the sides that have it.
pub(crate) struct MetricResult {
    pub metric: &'static MetricSpec,
    pub report: ComparedMetric,
    /// The position of each of `report.sides`, the baseline first.
    pub sides: Vec<usize>,
    /// Where each side's value was read, if in a paste.
    pub quotes: Vec<Option<Quote>>,
    /// For GPU time, the sides that may have done a different amount of work.
    pub mismatches: Vec<(usize, WorkMismatch)>,
}

impl MetricResult {
    pub(crate) fn of(&self, side: usize) -> Option<&Measured> {
        self.report.sides.get(self.sides.iter().position(|known| *known == side)?)
    }

    fn mark_unclear(&mut self, side: usize) {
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

pub(super) fn of(sides: &[Side], group: &[usize], threshold: Option<f64>) -> Vec<MetricResult> {
    let evidence = |side: usize| &sides[side].evidence;
    let beside_pastes = group.iter().any(|side| !evidence(*side).is_live());
    let read = |side: &usize| metrics::of(evidence(*side), beside_pastes);
    let others: Vec<Vec<Samples>> = group[1..].iter().map(read).collect();
    let baseline = with_new_kernels(read(&group[0]), &others);
    let wall = baseline.iter().find(|samples| *samples.metric == metrics::WALL);
    let wall = wall.and_then(|wall| statistics::median(wall.values.clone())).unwrap_or_default();
    let interim_checks =
        group.iter().filter_map(|side| evidence(*side).repeats.as_ref()?.interim_checks).max();
    let tests = others.len().saturating_mul(interim_checks.unwrap_or(1) as usize);
    let experiment = |side: usize| evidence(side).repeats.as_ref()?.experiment.as_ref();

    let mut results = Vec::new();
    for base in &baseline {
        let (metric, first) = (base.metric, measured(group[0], base));
        let percent =
            |change: f64| (first.median > metric.floor).then(|| 100.0 * change / first.median);
        let is_time = metric.unit == Unit::Seconds;
        let is_part = is_time && metric.role != Role::Primary;
        let floor = metric.floor.max(if is_part { PART_SHARE * wall } else { 0.0 });
        let untested_floor = if is_time && wall > 0.0 { JITTER_SECONDS } else { 0.0 };
        let (mut positions, mut quotes) = (vec![group[0]], vec![base.quote.clone()]);
        let mut report = ComparedMetric {
            name: metric.key.to_owned(),
            title: metric.title.to_owned(),
            unit: metric.unit,
            subject: base.subject.clone(),
            condition: sides[group[0]].condition(),
            sides: vec![first.clone()],
        };
        for (&side, all) in group[1..].iter().zip(&others) {
            let Some(samples) = all.iter().find(|samples| samples.is_same_metric(base)) else {
                continue;
            };
            let is_paired = experiment(side).is_some() && experiment(side) == experiment(group[0]);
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
        let result = MetricResult { metric, report, sides: positions, quotes, mismatches: vec![] };
        results.extend((result.sides.len() > 1).then_some(result));
    }
    for side in &group[1..] {
        check_work(&mut results, evidence(group[0]), evidence(*side), *side);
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

/// Marks total GPU time and new kernels as unclear if the sides did different amounts of work. New
/// kernels are also unclear when GPU time fell, since they may have replaced slower ones.
fn check_work(results: &mut [MetricResult], baseline: &Evidence, other: &Evidence, side: usize) {
    let gpu_time = results.iter_mut().find(|result| *result.metric == metrics::GPU_TIME);
    let Some(gpu_time) = gpu_time else { return };
    let Some(change) = gpu_time.of(side).and_then(|measured| measured.verdict) else { return };
    let has_changed = [Change::Worse, Change::Better].contains(&change);
    if let Some(mismatch) = work::mismatch([baseline, other], has_changed) {
        gpu_time.mismatches.push((side, mismatch));
        gpu_time.mark_unclear(side);
    } else if change != Change::Better {
        return;
    }
    let new_kernels = results.iter_mut().filter(|result| *result.metric == metrics::NEW_KERNEL);
    new_kernels.for_each(|result| result.mark_unclear(side));
}
