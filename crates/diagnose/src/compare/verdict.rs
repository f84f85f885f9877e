//! Whether one side's values are worse than another's.

use super::{Change, DEFAULT_THRESHOLD_PERCENT};
use crate::analysis::metrics::{HOST_NOISE, Quantity, WALL, Weight};
use crate::analysis::statistics::{self, Shift};

#[derive(Clone, Copy)]
pub(crate) struct Threshold {
    pub share: f64,
    pub is_given: bool,
}

impl Threshold {
    pub(crate) fn new(percent: Option<f64>) -> Self {
        Self {
            share: percent.unwrap_or(DEFAULT_THRESHOLD_PERCENT) / 100.0,
            is_given: percent.is_some(),
        }
    }
}

/// Whether more runs in turns are needed to judge these wall times.
pub fn is_unclear(
    before: &[f64],
    after: &[f64],
    tries: usize,
    threshold_percent: Option<f64>,
) -> bool {
    wall_time(tries, threshold_percent).judge(before, after).1 == Change::Unclear
}

fn wall_time(tries: usize, threshold_percent: Option<f64>) -> Test {
    let (threshold, floor) = (Threshold::new(threshold_percent), WALL.floor);
    Test { quantity: &WALL, threshold, floor, untested_floor: floor, is_paired: true, tries }
}

pub(crate) struct Test {
    pub quantity: &'static Quantity,
    pub threshold: Threshold,
    /// A smaller difference never counts.
    pub floor: f64,
    /// The same without a test of significance.
    pub untested_floor: f64,
    /// Whether the runs took turns.
    pub is_paired: bool,
    /// The sides that are held against this baseline, times the looks at their runs.
    pub tries: usize,
}

impl Test {
    pub(crate) fn judge(&self, before: &[f64], after: &[f64]) -> (Shift, Change) {
        let took_turns = self.is_paired && before.len() == after.len();
        let test = if took_turns { statistics::in_turns } else { statistics::unpaired };
        let shift = test(before, after, self.tries);
        let base = statistics::median(before.to_vec()).unwrap_or_default();
        let floor =
            if shift.interval.is_some() { self.floor } else { self.floor.max(self.untested_floor) };
        let limit = (self.threshold.share * base).max(floor);
        let sign = self.quantity.unit.harm();
        let harm = sign * shift.estimate;
        let steps = after.iter().flat_map(|new| before.iter().map(move |old| new - old));
        let extremes = shift.interval.map_or_else(|| steps.collect(), Vec::from);
        let [least, most] =
            extremes.into_iter().fold([f64::MAX, f64::MIN], |[least, most], own| {
                [least.min(sign * own), most.max(sign * own)]
            });
        let (needed, needed_of_all) = match shift.interval {
            Some(_) if self.quantity.weight == Weight::Decides => (limit, 0.0),
            Some(_) => (limit, limit),
            None => (limit.max(self.noise() * base), 0.0),
        };
        let change = if harm > needed && least > needed_of_all {
            Change::Worse
        } else if -harm > needed && -most > needed_of_all {
            Change::Better
        } else if most > limit {
            Change::Unclear
        } else {
            Change::Same
        };
        (shift, change)
    }

    fn noise(&self) -> f64 {
        let noise = self.quantity.noise;
        if self.threshold.is_given && noise < HOST_NOISE { 0.0 } else { noise }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::Rng;
    use proptest::test_runner::{RngAlgorithm, TestRng};

    /// Of 100 experiments that go on while they are unclear, on a machine with two speeds.
    fn called_worse(factor: f64, slow_share: f64) -> usize {
        let mut rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
        let mut chance = || f64::from(rng.next_u32()) / f64::from(u32::MAX);
        let mut time = || if chance() < slow_share { 1.9 } else { 1.0 } * (0.93 + 0.14 * chance());
        let experiment = |_: &u32| {
            let (before, after): (Vec<f64>, Vec<f64>) =
                (0..160).map(|_| (time(), factor * time())).unzip();
            let mut verdicts = [10, 20, 40, 80, 160]
                .into_iter()
                .map(|runs| wall_time(5, None).judge(&before[..runs], &after[..runs]).1);
            verdicts.find(|own| *own != Change::Unclear) == Some(Change::Worse)
        };
        (0..100).filter(experiment).count()
    }

    #[test]
    fn looking_five_times_keeps_false_alarms_rare_and_finds_15_per_cent() {
        for slow_share in [0.0, 0.5] {
            let found = [1.0, 1.15].map(|factor| called_worse(factor, slow_share));
            assert!(found[0] <= 5 && found[1] >= 95, "{slow_share}: {found:?}");
        }
    }
}
