//! Counts a job's steps. Each call of its loop is made a whole number of times in a step, so the
//! lowest count that many calls share is the number of steps. One such call is then counted.

use std::collections::{BTreeMap, BTreeSet};

use gpuwhy_profile_protocol::CallKind;
use itertools::Itertools;

use super::WHOLE_JOB;
use crate::analyze::stacks::Stack;
use crate::analyze::tally::{Entry, Tally, Watch, What};
use crate::analyze::timeline::{Span, length};

const MIN_STEPS: f64 = 3.0;
/// The share of the loop's calls that must be made once in a step. Rarer ones, as for logging, are fewer.
const ONCE_SHARE: f64 = 0.1;
/// Windows begin and end inside steps, so the counts of two calls of a step differ by this factor.
const TOLERANCE: f64 = 1.25;
/// A call is part of the loop if it is in this share of the quarters in which calls were seen.
const PRESENCE: f64 = 0.6;
const MAX_CALLS_PER_STEP: f64 = 3.0;
const NEARLY_ALL: f64 = 0.95;

type Call = (u32, Stack, CallKind, u32);

fn call_of(entry: &Entry) -> Option<(Call, Watch)> {
    let What::Calls(kind, variant, watch) = entry.key.what else { return None };
    Some(((entry.key.pid, entry.key.stack, kind, variant), watch))
}

pub(super) fn quarters(span: &Span) -> [Span; 4] {
    let at = |quarter: u8| span.start + length(span) * f64::from(quarter) / 4.0;
    [0, 1, 2, 3].map(|quarter| at(quarter)..at(quarter + 1))
}

/// The call by which steps are counted.
#[derive(Clone, Copy)]
pub(super) struct Counter {
    call: Call,
    per_step: f64,
}

pub(super) struct Count {
    pub steps: f64,
    pub is_estimate: bool,
}

impl Counter {
    pub(super) fn find(
        tally: &Tally,
        span: &Span,
        mut is_ignored: impl FnMut(&Entry) -> bool,
    ) -> Option<Self> {
        // Only while launches are watched too can the counts of all calls be compared.
        let mut calls: BTreeMap<Call, (f64, BTreeSet<usize>)> = BTreeMap::new();
        for (number, quarter) in quarters(span).iter().enumerate() {
            for entry in tally.within(quarter).filter(|entry| !is_ignored(entry)) {
                // A pool allocates now and then, whatever the steps do.
                let is_regular = |(call, watch): &(Call, Watch)| {
                    *watch > Watch::AllButLaunches && call.2 <= CallKind::Wait
                };
                if let Some((call, _)) = call_of(&entry).filter(is_regular) {
                    let (count, seen) = calls.entry(call).or_default();
                    *count += entry.amount.count;
                    seen.insert(number);
                }
            }
        }
        let ((pid, ..), _) = calls.iter().max_by(|a, b| a.1.0.total_cmp(&b.1.0))?;
        let of_process = calls.iter().filter(|(call, _)| call.0 == *pid);
        let watched = of_process.clone().flat_map(|(_, (_, seen))| seen).unique().count();
        let of_loop = of_process
            .filter(|(_, (count, seen))| {
                *count >= MIN_STEPS && seen.len() as f64 >= PRESENCE * watched as f64
            })
            .map(|(call, (count, _))| (*call, *count))
            .sorted_by(|a, b| a.1.total_cmp(&b.1))
            .collect_vec();
        let alike_from = |first: usize| {
            &of_loop[first
                ..of_loop
                    .partition_point(|(_, count)| *count <= of_loop[first].1 * TOLERANCE + 1.0)]
        };
        let mut groups = (0..of_loop.len()).map(alike_from);
        let once = groups.find(|alike| alike.len() as f64 >= ONCE_SHARE * of_loop.len() as f64)?;
        let (middle, steps) = once[once.len() / 2];
        // Calls other than launches are also counted between windows.
        let always_counted = of_loop
            .iter()
            .filter(|(call, _)| call.2 != CallKind::Launch)
            .find_map(|&(call, count)| {
                let per_step = (count / steps).round().clamp(1.0, MAX_CALLS_PER_STEP);
                let ratio = count / steps / per_step;
                (ratio.max(1.0 / ratio) <= TOLERANCE).then_some(Self { call, per_step })
            });
        Some(always_counted.unwrap_or(Self { call: middle, per_step: 1.0 }))
    }

    pub(super) fn stack(&self) -> Stack {
        self.call.1
    }

    /// `busy_seconds` is how long the GPU worked in that span.
    pub(super) fn count(&self, tally: &Tally, span: &Span, busy_seconds: f64) -> Option<Count> {
        let least =
            if self.call.2 == CallKind::Launch { Watch::AllCalls } else { Watch::AllButLaunches };
        let [mut calls, mut traced_calls, mut watched, mut traced_gpu] = [0.0; 4];
        for entry in tally.within(span).filter(|entry| entry.key.pid == self.call.0) {
            match (entry.key.what, call_of(&entry)) {
                (_, Some((call, watch))) if call == self.call => {
                    calls += entry.amount.count;
                    traced_calls += if watch == Watch::Traced { entry.amount.count } else { 0.0 };
                }
                (What::Watched(watch), _) if watch >= least => watched += entry.amount.seconds,
                (What::Gpu, _) => traced_gpu += entry.amount.seconds,
                _ => {}
            }
        }
        let is_estimate = watched < NEARLY_ALL * length(span);
        // A window stays open while the GPU is idle, so its share of the work is the fairer measure.
        let by_work = is_estimate
            && least == Watch::AllCalls
            && traced_calls >= MIN_STEPS
            && traced_gpu > 0.0;
        let all_calls = if by_work {
            traced_calls * busy_seconds / traced_gpu
        } else {
            calls * length(span) / watched
        };
        let is_enough = calls >= MIN_STEPS * self.per_step && all_calls.is_normal();
        is_enough.then_some(Count { steps: all_calls / self.per_step, is_estimate })
    }

    /// For each slice with this call: when it starts, and how many steps were counted before.
    pub(super) fn progress(&self, tally: &Tally) -> Vec<(f64, f64)> {
        let calls = tally
            .within(&WHOLE_JOB)
            .filter(|entry| call_of(entry).is_some_and(|(call, _)| call == self.call));
        let mut steps = 0.0;
        let advance = |entry: Entry| {
            let before = steps;
            steps += entry.amount.count / self.per_step;
            (entry.span.start, before)
        };
        calls.map(advance).collect()
    }
}
