//! Whether one side's values are worse than another's.

use super::Change;
use crate::quantities::{HOST_NOISE, Quantity, Weight};
use crate::statistics::{self, Shift};

#[derive(Clone, Copy)]
pub struct Threshold {
    pub share: f64,
    pub is_given: bool,
}

pub struct Test {
    pub quantity: &'static Quantity,
    pub threshold: Threshold,
    /// A smaller difference never counts.
    pub floor: f64,
    /// The same without a test of significance.
    pub untested_floor: f64,
    /// Whether the runs took turns.
    pub is_paired: bool,
    /// How many sides are held against this baseline.
    pub rivals: usize,
}

impl Test {
    pub fn judge(&self, before: &[f64], after: &[f64]) -> (Shift, Change) {
        let paired = (self.is_paired && before.len() == after.len())
            .then(|| statistics::paired(before, after, self.rivals))
            .filter(|shift| shift.interval.is_some());
        let shift = paired.unwrap_or_else(|| statistics::unpaired(before, after, self.rivals));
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
