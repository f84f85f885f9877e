//! Each figure that a baseline shares with another side, with its change.

use gpuwhy_evidence::{Evidence, Quote};

use super::verdict::{Test, Threshold};
use super::{Change, ComparedFigure, Measured, Side, label, work};
use crate::analysis::metrics::{self, Quantity, Reading, Weight};
use crate::analysis::statistics;

/// A part of a job that changes by less than this share of the whole is not worth a word.
pub(super) const PART_SHARE: f64 = 0.02;
/// Any one run can be held up this long by something else on the machine.
pub(super) const HICCUP_SECONDS: f64 = 0.1;
const MAX_KERNELS: usize = 6;

pub(crate) struct Judged {
    pub quantity: &'static Quantity,
    pub record: ComparedFigure,
    /// The position of each of the record's sides, and where its figure was read.
    pub sides: Vec<usize>,
    pub quotes: Vec<Option<Quote>>,
    /// For GPU time, the sides on which it is no verdict.
    pub doubts: Vec<(usize, work::Doubt)>,
}

impl Judged {
    pub(crate) fn of(&self, side: usize) -> Option<&Measured> {
        self.record.sides.get(self.sides.iter().position(|own| *own == side)?)
    }

    fn leave_unclear(&mut self, side: usize) {
        if let Some(position) = self.sides.iter().position(|own| *own == side) {
            self.record.sides[position].verdict = Some(Change::Unclear);
        }
    }

    pub(crate) fn sides_that_are(&self, wanted: &[Change]) -> Vec<usize> {
        let is_wanted = |own: &Measured| own.verdict.is_some_and(|own| wanted.contains(&own));
        let all = self.sides.iter().zip(&self.record.sides);
        all.filter(|(_, own)| is_wanted(own)).map(|(side, _)| *side).collect()
    }
}

fn measured(side: usize, reading: &Reading) -> Measured {
    Measured {
        side: label(side),
        median: statistics::median(reading.values.clone()).unwrap_or_default(),
        interval: statistics::median_interval(&reading.values),
        runs: reading.values.len(),
        outliers: statistics::outliers(&reading.values),
        place: reading.place.clone(),
        ..Measured::default()
    }
}

/// A kernel that the baseline does not run takes no time there. The others are compared by launch.
fn with_new_kernels(mut baseline: Vec<Reading>, others: &[Vec<Reading>]) -> Vec<Reading> {
    let is_total = |own: &Reading| *own.quantity == metrics::NEW_KERNEL;
    let runs = baseline.iter().filter(|own| is_total(own)).map(|own| own.values.len()).max();
    let mut new: Vec<Reading> = Vec::new();
    for own in others.iter().flatten().filter(|own| is_total(own)) {
        if let Some(runs) =
            runs.filter(|_| !baseline.iter().chain(&new).any(|old| old.is_like(own)))
        {
            let (subject, values) = (own.subject.clone(), vec![0.0; runs]);
            new.push(Reading { quantity: own.quantity, subject, values, place: None, quote: None });
        }
    }
    baseline.retain(|own| !is_total(own));
    baseline.extend(new);
    baseline
}

pub(crate) fn judge(sides: &[Side], group: &[usize], threshold: Threshold) -> Vec<Judged> {
    let evidence = |side: usize| &sides[side].evidence;
    let beside_pastes = group.iter().any(|side| evidence(*side).host.is_none());
    let read = |side: &usize| metrics::of(evidence(*side), beside_pastes);
    let others: Vec<Vec<Reading>> = group[1..].iter().map(read).collect();
    let baseline = with_new_kernels(read(&group[0]), &others);
    let wall = baseline.iter().find(|own| *own.quantity == metrics::WALL);
    let wall = wall.and_then(|own| statistics::median(own.values.clone())).unwrap_or_default();
    let looks = group.iter().filter_map(|side| evidence(*side).repeats.as_ref()?.looks).max();
    let tries = others.len().saturating_mul(looks.unwrap_or(1) as usize);
    let experiment = |side: usize| evidence(side).repeats.as_ref()?.experiment.as_ref();

    let judge = |base: &Reading| {
        let quantity = base.quantity;
        let first = measured(group[0], base);
        let percent = |difference: f64| {
            (first.median > quantity.floor).then(|| 100.0 * difference / first.median)
        };
        let is_part = quantity.unit == crate::Unit::Seconds && quantity.weight != Weight::Decides;
        let floor = quantity.floor.max(if is_part { PART_SHARE * wall } else { 0.0 });
        let untested_floor =
            if wall > 0.0 && quantity.unit == crate::Unit::Seconds { HICCUP_SECONDS } else { 0.0 };
        let mut all = vec![(group[0], (first.clone(), base.quote.clone()))];
        for (side, readings) in group[1..].iter().zip(&others) {
            let Some(own) = readings.iter().find(|own| own.is_like(base)) else { continue };
            let is_paired =
                experiment(*side).is_some() && experiment(*side) == experiment(group[0]);
            let test = Test { quantity, threshold, floor, untested_floor, is_paired, tries };
            let (shift, change) = test.judge(&base.values, &own.values);
            let changed = Measured {
                difference: Some(shift.estimate),
                change_percent: percent(shift.estimate),
                change_interval_percent: (shift.interval)
                    .and_then(|[low, high]| Some([percent(low)?, percent(high)?])),
                verdict: Some(change),
                ..measured(*side, own)
            };
            all.push((*side, (changed, own.quote.clone())));
        }
        let (positions, (records, quotes)): (Vec<_>, (Vec<_>, Vec<_>)) = all.into_iter().unzip();
        let record = ComparedFigure {
            name: quantity.key.to_owned(),
            title: quantity.title.to_owned(),
            unit: quantity.unit,
            subject: base.subject.clone(),
            condition: sides[group[0]].condition(),
            sides: records,
        };
        (positions.len() > 1).then_some(Judged {
            quantity,
            record,
            sides: positions,
            quotes,
            doubts: Vec::new(),
        })
    };
    let mut kernels = 0;
    let is_shown = |own: &Judged| {
        if ![&metrics::KERNEL, &metrics::NEW_KERNEL].contains(&own.quantity) {
            return true;
        }
        let has_changed = !own.sides_that_are(&[Change::Worse, Change::Better]).is_empty();
        kernels += usize::from(has_changed);
        has_changed && kernels <= MAX_KERNELS
    };
    let mut all: Vec<Judged> = baseline.iter().filter_map(judge).collect();
    for side in &group[1..] {
        weigh_work(&mut all, evidence(group[0]), evidence(*side), *side);
    }
    all.into_iter().filter(is_shown).collect()
}

/// Totals of GPU time say nothing unless the sides did the same work. Nor does a new kernel that
/// has replaced slower ones.
fn weigh_work(
    figures: &mut [Judged],
    baseline: &Evidence,
    own: &Evidence,
    side: usize,
) -> Option<()> {
    let gpu_time = figures.iter_mut().find(|own| *own.quantity == metrics::GPU_TIME)?;
    let change = gpu_time.of(side)?.verdict?;
    let doubt = work::doubt(baseline, own, [Change::Worse, Change::Better].contains(&change));
    if let Some(doubt) = doubt {
        gpu_time.doubts.push((side, doubt));
        gpu_time.leave_unclear(side);
    }
    (doubt.is_some() || change == Change::Better).then_some(())?;
    let new_kernels = figures.iter_mut().filter(|own| *own.quantity == metrics::NEW_KERNEL);
    new_kernels.for_each(|figure| figure.leave_unclear(side));
    Some(())
}
