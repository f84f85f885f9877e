//! The work done a second, which decides whether a job got slower wherever the sides show it.

use gpuwhy_evidence::{RateUnit, Run};

use super::work::{self, StepWork};
use crate::analysis::metrics::{self, MetricSpec};
use crate::analysis::statistics::median;

/// One way to count a job's work.
#[derive(Clone, Copy)]
pub(super) struct Throughput {
    pub metric: &'static MetricSpec,
    /// `None` for the steps that gpuwhy counted.
    printed: Option<RateUnit>,
}

impl Throughput {
    /// The best one that the baseline, which comes first, shares with the most sides.
    pub(super) fn shared(sides: &[&[Run]]) -> Option<Self> {
        let mut steps = sides.iter().copied().flatten().filter_map(|run| run.steps.as_ref());
        let is_estimate = steps.any(|steps| steps.is_estimate);
        let metric = if is_estimate { &metrics::ESTIMATED_STEPS } else { &metrics::STEPS };
        let printed =
            metrics::PRINTED.iter().map(|(unit, metric)| Self { metric, printed: Some(*unit) });
        let sharing = |one: &Self| sides.iter().filter(|runs| one.values(runs).is_some()).count();
        let all = printed.chain([Self { metric, printed: None }]);
        // Of equals, `max_by_key` takes the last.
        all.filter(|one| one.values(sides[0]).is_some() && sharing(one) > 1)
            .rev()
            .max_by_key(sharing)
    }

    pub(super) fn of(self, run: &Run) -> Option<f64> {
        let per_second = match self.printed {
            Some(unit) => run.printed_rates.iter().find(|rate| rate.unit == unit)?.per_second,
            None => run.steps.as_ref()?.per_second,
        };
        (1e-9..1e15).contains(&per_second).then_some(per_second)
    }

    /// It counts only if most runs show it.
    pub(super) fn values(self, runs: &[Run]) -> Option<Vec<f64>> {
        let values: Vec<f64> = runs.iter().filter_map(|run| self.of(run)).collect();
        (2 * values.len() > runs.len()).then_some(values)
    }

    /// The unit of work, as in "time per sample".
    pub(super) fn noun(self) -> &'static str {
        let plural = self.metric.title.rsplit(' ').next().unwrap_or_default();
        plural.trim_end_matches('s')
    }

    /// Whether its unit is the same work on both sides. Without any kernels to check them by, a
    /// job's own iterations are trusted, and steps that gpuwhy inferred are not.
    pub(super) fn is_comparable(self, sides: [&[Run]; 2]) -> bool {
        match self.printed {
            Some(RateUnit::Iterations) => work::of_a_step(sides) != StepWork::MayDiffer,
            Some(_) => true,
            None => work::of_a_step(sides) == StepWork::Same,
        }
    }

    /// The side's amount of work over the baseline's. Counting comes first, because rate times time
    /// takes any time outside the job's own stopwatch for work.
    pub(super) fn work_factor(self, sides: [&[Run]; 2]) -> Option<f64> {
        let amount = |run: &Run| Some(self.of(run)? * work::seconds(run));
        work::counted_factor(sides).or_else(|| {
            let [before, after] = sides.map(|runs| median(runs.iter().filter_map(amount)));
            Some(after? / before?).filter(|factor| factor.is_normal())
        })
    }
}
