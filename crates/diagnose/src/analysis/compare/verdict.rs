//! Whether one side's values are worse than another's.

use gpuwhy_evidence::Run;

use super::throughput::Throughput;
use super::{Change, DEFAULT_THRESHOLD_PERCENT};
use crate::analysis::metrics::{HOST_NOISE, MetricSpec, Role, WALL};
use crate::analysis::statistics::{self, Shift};

/// Whether more interleaved runs are needed to judge their throughput, or without one their wall
/// time. `threshold` is in percent.
pub fn is_unclear(before: &[Run], after: &[Run], tests: usize, threshold: Option<f64>) -> bool {
    let sides = [before, after];
    let throughput = Throughput::shared(&sides).filter(|shared| shared.is_comparable(sides));
    let [before, after] = sides.map(|runs| match throughput {
        Some(throughput) => throughput.values(runs).unwrap_or_default(),
        None => runs.iter().map(|run| run.wall_seconds).collect(),
    });
    let metric = throughput.map_or(&WALL, |throughput| throughput.metric);
    interleaved(metric, tests, threshold).judge(&before, &after).1 == Change::Unclear
}

fn interleaved(metric: &'static MetricSpec, tests: usize, threshold: Option<f64>) -> Test {
    let floor = metric.floor;
    Test { metric, threshold, floor, untested_floor: floor, is_paired: true, tests }
}

pub(crate) struct Test {
    pub metric: &'static MetricSpec,
    /// In percent, if the user gave one.
    pub threshold: Option<f64>,
    /// A smaller difference never counts.
    pub floor: f64,
    /// The floor when there are too few runs for a significance test.
    pub untested_floor: f64,
    /// Whether the two sides' runs were interleaved.
    pub is_paired: bool,
    /// How many tests share the 5% error rate: the sides that are compared with this baseline,
    /// times the points at which the runs could have stopped.
    pub tests: usize,
}

impl Test {
    pub(crate) fn judge(&self, before: &[f64], after: &[f64]) -> (Shift, Change) {
        let is_interleaved = self.is_paired && before.len() == after.len();
        let test = if is_interleaved { statistics::interleaved } else { statistics::unpaired };
        let shift = test(before, after, self.tests);
        let base = statistics::median(before.to_vec()).unwrap_or_default();
        let floor =
            if shift.interval.is_some() { self.floor } else { self.floor.max(self.untested_floor) };
        let limit = (self.threshold.unwrap_or(DEFAULT_THRESHOLD_PERCENT) / 100.0 * base).max(floor);
        // From here on, positive means worse.
        let sign = self.metric.unit.worse_sign();
        let estimate = sign * shift.estimate;
        // Without a confidence interval, the bounds are the extremes of all pairwise differences.
        let steps = after.iter().flat_map(|new| before.iter().map(move |old| new - old));
        let extremes = shift.interval.map_or_else(|| steps.collect(), Vec::from);
        let least = extremes.iter().fold(f64::MAX, |least, value| least.min(sign * value));
        let most = extremes.iter().fold(f64::MIN, |most, value| most.max(sign * value));
        let (needed, needed_of_bound) = match shift.interval {
            Some(_) if self.metric.role == Role::Primary => (limit, 0.0),
            Some(_) => (limit, limit),
            None => (limit.max(self.noise() * base), 0.0),
        };
        let change = if estimate > needed && least > needed_of_bound {
            Change::Worse
        } else if -estimate > needed && -most > needed_of_bound {
            Change::Better
        } else if most > limit {
            Change::Unclear
        } else {
            Change::Same
        };
        (shift, change)
    }

    /// A threshold from the user replaces the noise allowance, except for the noisiest metrics.
    fn noise(&self) -> f64 {
        let noise = self.metric.noise;
        if self.threshold.is_some() && noise < HOST_NOISE { 0.0 } else { noise }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuwhy_evidence::{Rate, RateUnit};
    use proptest::prelude::Rng;
    use proptest::test_runner::{RngAlgorithm, TestRng};

    /// How many of 100 experiments are called worse, on a machine that jumps between two speeds.
    /// Each adds runs while its verdict is unclear.
    fn called_worse(factor: f64, slow_share: f64) -> usize {
        let mut rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
        let mut chance = || f64::from(rng.next_u32()) / f64::from(u32::MAX);
        let mut time = || if chance() < slow_share { 1.9 } else { 1.0 } * (0.93 + 0.14 * chance());
        let experiment = |_: &u32| {
            let (before, after): (Vec<f64>, Vec<f64>) =
                (0..160).map(|_| (time(), factor * time())).unzip();
            let mut verdicts = [10, 20, 40, 80, 160]
                .into_iter()
                .map(|runs| interleaved(&WALL, 5, None).judge(&before[..runs], &after[..runs]).1);
            verdicts.find(|verdict| *verdict != Change::Unclear) == Some(Change::Worse)
        };
        (0..100).filter(experiment).count()
    }

    #[test]
    fn runs_are_added_while_the_deciding_metric_is_unclear() {
        let runs = |wall_swing: f64, rate_swing: Option<f64>, phase: u32| -> Vec<Run> {
            let run = |at: u32| {
                let swung = |swing: f64| 10.0 + swing * f64::from((at + phase) % 3);
                let rate = |swing| Rate { per_second: swung(swing), unit: RateUnit::Samples };
                let printed_rates = rate_swing.map(rate).into_iter().collect();
                Run { wall_seconds: swung(wall_swing), printed_rates, ..Run::default() }
            };
            (0..10).map(run).collect()
        };
        let found = [(3.0, None), (3.0, Some(0.01)), (0.01, Some(3.0)), (0.01, None)]
            .map(|(wall, rate)| is_unclear(&runs(wall, rate, 0), &runs(wall, rate, 1), 5, None));
        assert_eq!(found, [true, false, true, false]);
    }

    #[test]
    fn looking_five_times_keeps_false_alarms_rare_and_finds_15_per_cent() {
        for slow_share in [0.0, 0.5] {
            let found = [1.0, 1.15].map(|factor| called_worse(factor, slow_share));
            assert!(found[0] <= 5 && found[1] >= 95, "{slow_share}: {found:?}");
        }
    }
}
