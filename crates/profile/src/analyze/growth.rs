//! Whether memory grows steadily, as it does when something is kept from every step.

use std::ops::Range;

use gpuwhy_evidence::Growth;
use itertools::Itertools;

use super::timeline::{Host, Timeline};

/// Memory must grow from each of these parts of the steady state to the next, by this share of the
/// mean at least. A cache that fills up does not.
const PARTS: usize = 6;
const MIN_SHARE_OF_MEAN: f64 = 0.4;
const MIN_SECONDS: f64 = 4.0;
const MIN_MIB: f64 = 100.0;
const MIB: f64 = (1 << 20) as f64;

/// `used` and `free` are series of bytes, which are known while `Host::MemorySampled` holds.
pub(super) fn of(
    timeline: &Timeline,
    used: Host,
    free: Option<Host>,
    steady: Range<usize>,
) -> Option<Growth> {
    let sampled = |bins: Range<usize>| timeline.sum(Host::MemorySampled, bins);
    let seconds = Some(sampled(steady.clone())).filter(|seconds| *seconds >= MIN_SECONDS)?;
    // Later bins are wider, so the parts are cut by time.
    let (mut sum, mut parts): (f64, Vec<Range<usize>>) = (0.0, Vec::new());
    for bin in steady {
        if sum >= seconds * parts.len() as f64 / PARTS as f64 && parts.len() < PARTS {
            parts.push(bin..bin + 1);
        }
        parts.last_mut()?.end = bin + 1;
        sum += sampled(bin..bin + 1);
    }
    let mib = |series, bins: &Range<usize>| {
        timeline.sum(series, bins.clone()) / sampled(bins.clone()) / MIB
    };
    let levels = parts.iter().map(|part| mib(used, part)).collect_vec();
    let mean = (levels.last()? - levels[0]) / (PARTS - 1) as f64;
    let is_steady = levels.iter().tuple_windows().all(|(a, b)| b - a >= MIN_SHARE_OF_MEAN * mean);
    // A level is that of its part's middle.
    let free = free.map_or(0.0, |free| mib(free, &parts[parts.len() - 1]));
    (is_steady && parts.len() == PARTS && mean * PARTS as f64 >= MIN_MIB).then(|| Growth {
        mib_per_second: mean * PARTS as f64 / seconds,
        used_mib: (levels[PARTS - 1] + mean / 2.0) as u64,
        free_mib: (free > 0.0).then_some((free - mean / 2.0) as u64),
    })
}
