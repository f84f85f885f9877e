//! Whether two jobs did the same amount of work, which a job that runs for a fixed time does not.

use std::collections::HashMap;

use gpuwhy_evidence::Evidence;

use crate::{quantities, statistics};

/// Launches are estimated from windows, so a smaller factor may be noise.
const MIN_FACTOR: f64 = 1.25;
/// Kernels that both sides run must take this much of each one's GPU time to stand for its work.
const MIN_SHARED: f64 = 0.5;
/// Less work than this, or than this share of the job, is not worth a word.
const MIN_SECONDS: f64 = 0.1;
const MIN_WALL_SHARE: f64 = 0.02;

/// By name, a kernel's seconds and launches in the usual run.
fn kernels(evidence: &Evidence) -> HashMap<String, (f64, f64)> {
    let mut all: HashMap<String, (Vec<f64>, Vec<f64>)> = HashMap::new();
    let timed = quantities::runs(evidence).into_iter().flat_map(|run| run.kernels);
    for kernel in timed.filter(|kernel| kernel.mean_microseconds > 0.0 && kernel.seconds > 0.0) {
        let (seconds, launches) = all.entry(kernel.name).or_default();
        seconds.push(kernel.seconds);
        launches.push(kernel.seconds / kernel.mean_microseconds * 1e6);
    }
    let medians = |(name, (seconds, launches))| {
        Some((name, (statistics::median(seconds)?, statistics::median(launches)?)))
    };
    all.into_iter().filter_map(medians).collect()
}

/// How many times the baseline's work a side did, if that plainly differs. Each launch counts with
/// the time that it takes on the baseline.
pub(crate) fn factor(baseline: &Evidence, side: &Evidence) -> Option<f64> {
    let (before, after) = (kernels(baseline), kernels(side));
    let (mut seconds_before, mut seconds_after, mut work) = (0.0, 0.0, 0.0);
    for (name, (seconds, launches)) in &before {
        let Some((new_seconds, new_launches)) = after.get(name) else { continue };
        seconds_before += seconds;
        seconds_after += new_seconds;
        work += seconds * new_launches / launches;
    }
    let is_most = |shared: f64, all: &HashMap<String, (f64, f64)>| {
        shared > MIN_SHARED * all.values().map(|(seconds, _)| seconds).sum::<f64>()
    };
    let (factor, wall_seconds) = (work / seconds_before, baseline.job.as_ref()?.wall_seconds);
    let differs = factor.max(1.0 / factor) >= MIN_FACTOR
        && (work - seconds_before).abs() >= MIN_SECONDS.max(MIN_WALL_SHARE * wall_seconds);
    (differs && is_most(seconds_before, &before) && is_most(seconds_after, &after))
        .then_some(factor)
}
