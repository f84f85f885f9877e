//! Which threads feed the GPU. Its idle time is charged to where they were.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::WHOLE_JOB;
use crate::analyze::samples::Samples;
use crate::analyze::sites::Sites;
use crate::analyze::tally::{State, What};

/// A thread feeds the GPU if it makes this share of the launches and copies of its process's busiest.
const FEEDING_SHARE: f64 = 0.1;
/// Without calls to go by it is the main thread, unless another is active this many times as long.
const MAIN_PREFERENCE: f64 = 30.0;

/// Each is a pid and a thread.
pub(super) fn find(samples: &Samples, sites: &mut Sites) -> BTreeSet<(u32, u64)> {
    let by_process = samples.threads.iter().into_group_map_by(|((pid, _), _)| *pid);
    let by_calls = by_process.values().flat_map(|threads| {
        let most = threads.iter().map(|(_, thread)| thread.work_calls).fold(0.0, f64::max);
        threads.iter().filter(move |(_, thread)| thread.work_calls > FEEDING_SHARE * most)
    });
    let feeders: BTreeSet<_> = by_calls.map(|(id, _)| **id).collect();
    if !feeders.is_empty() {
        return feeders;
    }
    let mut activity: BTreeMap<(u32, u64), f64> = BTreeMap::new();
    for entry in samples.tally.within(&WHOLE_JOB) {
        let What::Sampled(state) = entry.key.what else { continue };
        let id = (entry.key.pid, entry.key.thread);
        let is_main = samples.threads.get(&id).is_some_and(|thread| thread.is_main);
        let weight = match state {
            State::Running | State::Io if is_main => MAIN_PREFERENCE,
            State::Running | State::Io => 1.0,
            // A main thread that only sleeps is still the one to look at, if no other works.
            _ if is_main && !sites.of(entry.key.stack).awaits_worker => 0.5,
            _ => 0.0,
        };
        *activity.entry(id).or_default() += weight * entry.amount.seconds;
    }
    let uses_cuda =
        |id: &(u32, u64)| samples.threads.get(id).is_some_and(|thread| thread.uses_cuda);
    let has_cuda = samples.threads.values().any(|thread| thread.uses_cuda);
    let candidates = activity.into_iter().filter(|(id, _)| uses_cuda(id) || !has_cuda);
    // Each process that uses CUDA has a feeder, and a job without any has one in all.
    let groups = candidates.into_group_map_by(|((pid, _), _)| has_cuda.then_some(*pid));
    let most_active = |all: Vec<(_, f64)>| all.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
    groups.into_values().filter_map(most_active).map(|(id, _)| id).collect()
}
