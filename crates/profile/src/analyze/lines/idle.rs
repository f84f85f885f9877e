//! Shares the GPU's idle time out among the lines at which its feeding threads were.

use std::collections::BTreeMap;

use gpuwhy_profile_protocol::CallKind::*;

use super::usage::{Place, Usage};

/// The guess from a line's calls counts as much as this many seconds of samples in tracing windows.
const GUESS_SECONDS: f64 = 0.03;
/// In a longer wait the GPU is at work. A shorter one is mostly the round trip.
const LONG_WAIT_SECONDS: f64 = 100e-6;
/// How likely the GPU is to be idle during a long wait and during launches, against other code.
const IDLE_IN_WAITS: f64 = 0.02;
const IDLE_IN_LAUNCHES: f64 = 0.3;

/// The time that the line spent waiting for the GPU to finish its work.
pub(super) fn waiting_seconds(usage: &Usage) -> f64 {
    // A copy to pageable memory and a cudaFree also wait for the work before them.
    let waits = usage.calls(&[Wait, Copy, Upload, Free]);
    let long = (waits.seconds - waits.count * LONG_WAIT_SECONDS).max(0.0);
    let untraced = if waits.count > 0.0 && usage.calls(&[Wait]).count > 0.0 {
        0.0
    } else {
        usage.awaiting_gpu
    };
    long.max(untraced).min(usage.seconds())
}

/// The share of the line's time in which the GPU was idle: as seen in the tracing windows, and
/// otherwise as guessed from its calls and from how idle the GPU was around then.
fn idle_share(usage: &Usage) -> f64 {
    let waiting = waiting_seconds(usage) / usage.seconds();
    let launches = usage.calls(&[Launch, GraphLaunch]).count > 0.0;
    let likelihood =
        waiting * IDLE_IN_WAITS + (1.0 - waiting) * if launches { IDLE_IN_LAUNCHES } else { 1.0 };
    let around = if usage.sampled() > 0.0 { usage.in_idle_slices / usage.sampled() } else { 1.0 };
    let seen = usage.in_windows;
    ((seen.part + GUESS_SECONDS * likelihood * around) / (seen.seconds + GUESS_SECONDS)).max(1e-4)
}

/// The shares are scaled together until the lines have `total` seconds, each its own time at most.
/// What tracing added to a line is then taken off.
pub(super) fn share_out<'a>(
    usages: &'a BTreeMap<Place, Usage>,
    total: f64,
) -> BTreeMap<&'a Place, f64> {
    let with_time = usages.iter().filter(|(_, usage)| usage.seconds() > 0.0);
    let mut all: Vec<_> =
        with_time.map(|(place, usage)| (place, usage.seconds(), idle_share(usage))).collect();
    // Time that is known only from calls is also in the samples that have no stack.
    let unsampled: f64 =
        usages.values().filter(|usage| usage.sampled() == 0.0).map(Usage::seconds).sum();
    for (_, seconds, _) in all.iter_mut().filter(|((source, _), ..)| source.is_none()) {
        *seconds = (*seconds - unsampled).max(0.0);
    }
    // Those that reach their own time first come first, and leave the rest to the others.
    all.sort_by(|a, b| b.2.total_cmp(&a.2));
    let mut weight: f64 = all.iter().map(|(_, seconds, share)| seconds * share).sum();
    let mut left = total;
    let take = |(place, seconds, share): (&'a Place, f64, f64)| {
        let idle = (seconds * share * left / weight.max(1e-12)).clamp(0.0, seconds);
        (left, weight) = (left - idle, weight - seconds * share);
        (place, (idle - usages[place].overhead).max(0.0))
    };
    all.into_iter().map(take).collect()
}
