//! Whether two jobs did the same amount of work, which jobs that run for a fixed time do not.

use std::collections::HashMap;

use gpuwhy_evidence::{Evidence, Run};

use super::figures::{HICCUP_SECONDS, PART_SHARE};
use crate::analysis::{metrics, statistics};

/// Launches are estimated from windows, so a smaller factor may be noise.
const MIN_FACTOR: f64 = 1.25;
/// An upgrade may split or fuse kernels.
const MIN_FACTOR_OF_OTHER_KERNELS: f64 = 2.0;
const SAME_TIME_SHARE: f64 = 0.1;
/// Kernels that both sides run must take this much of each one's GPU time to stand for its work.
const MIN_SHARED: f64 = 0.5;

/// Why a side's GPU time is no verdict.
#[derive(Clone, Copy)]
pub(crate) enum Doubt {
    /// It launched the same kernels this many times as often.
    OtherWork(f64),
    /// Its GPU time or its launches changed, the job's time did not, and no kernels show that the
    /// work is the same.
    UnknownWork,
}

/// By name, a kernel's seconds and launches in the usual run.
type Kernels = HashMap<String, (f64, f64)>;

fn kernels(runs: &[Run]) -> Kernels {
    let mut all: HashMap<String, (Vec<f64>, Vec<f64>)> = HashMap::new();
    let timed = runs.iter().flat_map(|run| &run.kernels);
    for kernel in timed.filter(|kernel| kernel.mean_microseconds > 0.0 && kernel.seconds > 0.0) {
        let (seconds, launches) = all.entry(kernel.name.clone()).or_default();
        seconds.push(kernel.seconds);
        launches.push(kernel.seconds / kernel.mean_microseconds * 1e6);
    }
    let medians = |(name, (seconds, launches))| {
        Some((name, (statistics::median(seconds)?, statistics::median(launches)?)))
    };
    all.into_iter().filter_map(medians).collect()
}

/// How many times the baseline's steps a side did. More steps launch every kernel more often, and a
/// regression only some, so this is a median, weighted by time.
fn factor(before: &Kernels, after: &Kernels) -> Option<f64> {
    let is_most = |own: &Kernels, other: &Kernels| {
        let shared = own.iter().filter(|(name, _)| other.contains_key(*name));
        shared.map(|(_, (seconds, _))| seconds).sum::<f64>()
            > MIN_SHARED * own.values().map(|(seconds, _)| seconds).sum::<f64>()
    };
    (is_most(before, after) && is_most(after, before)).then_some(())?;
    let of_kernel = |(name, (seconds, launches)): (&String, &(f64, f64))| {
        let (new_seconds, new_launches) = after.get(name)?;
        Some((new_launches / launches, seconds.min(*new_seconds)))
    };
    let mut all: Vec<(f64, f64)> = before.iter().filter_map(of_kernel).collect();
    all.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut half = all.iter().map(|(_, weight)| weight).sum::<f64>() / 2.0;
    all.into_iter().find_map(|(factor, weight)| {
        half -= weight;
        (half <= 0.0).then_some(factor)
    })
}

/// `has_changed` says whether the side's GPU time would be called worse or better.
pub(crate) fn doubt(baseline: &Evidence, side: &Evidence, has_changed: bool) -> Option<Doubt> {
    let runs = [baseline, side].map(metrics::runs);
    let medians = |figure: fn(&Run) -> Option<f64>| {
        let [before, after] =
            runs.each_ref().map(|own| statistics::median(own.iter().filter_map(figure)));
        before.zip(after)
    };
    let (gpu_before, gpu_after) = medians(|run| run.gpu_seconds)?;
    let explains_it =
        |factor: f64| has_changed && factor.ln() / (gpu_after / gpu_before).ln() > 0.5;
    let [before, after] = runs.each_ref().map(|own| kernels(own));
    let floor = HICCUP_SECONDS.max(PART_SHARE * medians(|run| Some(run.wall_seconds))?.0);
    let is_beyond = |factor: f64, least: f64| {
        factor.max(1.0 / factor) >= least && (factor - 1.0).abs() * gpu_before >= floor
    };
    if let Some(factor) = factor(&before, &after) {
        let differs = is_beyond(factor, MIN_FACTOR) || explains_it(factor);
        return differs.then_some(Doubt::OtherWork(factor));
    }
    let launches = |own: &Kernels| own.values().map(|(_, launches)| launches).sum::<f64>();
    let factor = launches(&after) / launches(&before);
    let may_differ = match before.is_empty() || after.is_empty() {
        true => has_changed,
        false => is_beyond(factor, MIN_FACTOR_OF_OTHER_KERNELS) || explains_it(factor),
    };
    let (took, takes) = medians(|run| Some(run.wall_seconds - run.start_up_seconds?))?;
    let shows_in_the_job = match has_changed {
        true => (takes - took) / (gpu_after - gpu_before) > 0.5,
        false => (takes - took).abs() > SAME_TIME_SHARE * took,
    };
    (may_differ && !shows_in_the_job).then_some(Doubt::UnknownWork)
}
