//! Whether two jobs did the same amount of work. Jobs that run for a fixed time do not, and then
//! their total GPU times cannot be compared.

use std::collections::HashMap;

use gpuwhy_evidence::{Evidence, Kernel, Run};
use itertools::Itertools;

use crate::analysis::statistics::median;
use crate::analysis::{grouped, metrics};

/// A change in a part of a job counts only from this share of the wall time.
pub(super) const PART_SHARE: f64 = 0.02;
/// Something else on the machine can delay any one run by this much.
pub(super) const JITTER_SECONDS: f64 = 0.1;
/// Launch counts are estimated from short traced windows, so a smaller factor may be noise.
const MIN_FACTOR: f64 = 1.25;
/// The factor when the sides run different kernels, since an upgrade may split or fuse them.
const MIN_FACTOR_OF_OTHER_KERNELS: f64 = 2.0;
const SAME_TIME_SHARE: f64 = 0.1;
/// Kernels that both sides run must take this much of each one's GPU time to stand for its work.
const MIN_SHARED: f64 = 0.5;

#[derive(Clone, Copy)]
pub(crate) enum WorkMismatch {
    /// The side launched the same kernels this many times as often as the baseline.
    Measured(f64),
    /// Its GPU time or its launches changed, the job's time did not, and no kernels show that the
    /// work is the same.
    Suspected,
}

/// Each kernel's median seconds and launches over the runs, by name.
type Kernels = HashMap<String, (f64, f64)>;

fn kernels(runs: &[Run]) -> Kernels {
    let all = runs.iter().flat_map(|run| &run.kernels);
    let timed = all.filter(|kernel| kernel.mean_microseconds > 0.0 && kernel.seconds > 0.0);
    let medians = |alike: Vec<&Kernel>| {
        let seconds = alike.iter().map(|kernel| kernel.seconds);
        let launches = alike.iter().map(|kernel| kernel.seconds / kernel.mean_microseconds * 1e6);
        Some((alike[0].name.clone(), (median(seconds)?, median(launches)?)))
    };
    grouped(timed, |kernel| &kernel.name).into_iter().filter_map(medians).collect()
}

/// The side's number of steps over the baseline's. More steps launch every kernel more often, but a
/// regression only some, so this is the time-weighted median of the kernels' factors.
fn factor(before: &Kernels, after: &Kernels) -> Option<f64> {
    let is_most = |kernels: &Kernels, other: &Kernels| {
        let shared = kernels.iter().filter(|(name, _)| other.contains_key(*name));
        shared.map(|(_, (seconds, _))| seconds).sum::<f64>()
            > MIN_SHARED * kernels.values().map(|(seconds, _)| seconds).sum::<f64>()
    };
    if !is_most(before, after) || !is_most(after, before) {
        return None;
    }
    let of_kernel = |(name, (seconds, launches)): (&String, &(f64, f64))| {
        let (new_seconds, new_launches) = after.get(name)?;
        Some((new_launches / launches, seconds.min(*new_seconds)))
    };
    let mut all = before.iter().filter_map(of_kernel).sorted_by(|a, b| a.0.total_cmp(&b.0));
    let mut half = all.clone().map(|(_, weight)| weight).sum::<f64>() / 2.0;
    all.find_map(|(factor, weight)| {
        half -= weight;
        (half <= 0.0).then_some(factor)
    })
}

/// The baseline comes first. `has_changed` says whether GPU time would be called worse or better.
pub(super) fn mismatch(sides: [&Evidence; 2], has_changed: bool) -> Option<WorkMismatch> {
    let runs = sides.map(metrics::runs);
    let medians = |get: fn(&Run) -> Option<f64>| {
        let [before, after] = runs.each_ref().map(|runs| median(runs.iter().filter_map(get)));
        before.zip(after)
    };
    let (gpu_before, gpu_after) = medians(|run| run.gpu_seconds)?;
    // Whether this factor in launches accounts for over half of the change in GPU time.
    let explains_it =
        |factor: f64| has_changed && factor.ln() / (gpu_after / gpu_before).ln() > 0.5;
    let [before, after] = runs.each_ref().map(|runs| kernels(runs));
    let floor = JITTER_SECONDS.max(PART_SHARE * medians(|run| Some(run.wall_seconds))?.0);
    let is_beyond = |factor: f64, least: f64| {
        factor.max(1.0 / factor) >= least && (factor - 1.0).abs() * gpu_before >= floor
    };
    if let Some(factor) = factor(&before, &after) {
        let differs = is_beyond(factor, MIN_FACTOR) || explains_it(factor);
        return differs.then_some(WorkMismatch::Measured(factor));
    }
    let launches = |kernels: &Kernels| kernels.values().map(|(_, launches)| launches).sum::<f64>();
    let factor = launches(&after) / launches(&before);
    let may_differ = match before.is_empty() || after.is_empty() {
        true => has_changed,
        false => is_beyond(factor, MIN_FACTOR_OF_OTHER_KERNELS) || explains_it(factor),
    };
    let (steady_before, steady_after) =
        medians(|run| Some(run.wall_seconds - run.start_up_seconds?))?;
    let shows_in_the_job = match has_changed {
        true => (steady_after - steady_before) / (gpu_after - gpu_before) > 0.5,
        false => (steady_after - steady_before).abs() > SAME_TIME_SHARE * steady_before,
    };
    (may_differ && !shows_in_the_job).then_some(WorkMismatch::Suspected)
}
