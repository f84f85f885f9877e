//! Routes every call that the assembly stubs of entry.rs intercept. A call is small, and stays on the
//! CPU, if its volume (m × n × k) is below `SMALLEST_VOLUME`. We may add 50 ns to such a call at most.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use gpuwhy_blas_core::cost::SMALLEST_VOLUME;
use gpuwhy_blas_core::record::Counters;
use gpuwhy_blas_core::{Call, Outcome, ROUTINES};

use crate::arguments::Arguments;
use crate::binding::Binding;
use crate::entry::Frame;
use crate::settings::Mode;
use crate::{device_memory, log, offload};

/// Tells the stub that the call is done, so that it returns to the caller.
const FINISHED: usize = 0;
/// Below this volume, reading the clock would be a large cost, so only a sample of calls is timed.
const ALWAYS_TIMED_VOLUME: u64 = 96 * 96 * 96;
/// A prime, so that the sampling does not synchronise with a loop in the program.
const TIMED_ONE_IN: u64 = 61;

struct Thread {
    /// The stack address of the call in progress, or 0. A call from deeper in the stack is nested,
    /// as when LAPACK calls BLAS. A plain flag would stay set when R's errors longjmp out.
    outer_frame: Cell<usize>,
    was_reentered: Cell<bool>,
    /// This thread's counters, claimed at its first call if `gpuwhy blas run` is watching.
    shard: Cell<Option<&'static [Counters; ROUTINES]>>,
}

impl Thread {
    fn counters(&self, binding: &Binding) -> Option<&'static Counters> {
        if self.shard.get().is_none() {
            self.shard.set(crate::record().map(|record| record.claim_shard()));
        }
        self.shard.get().map(|shard| &shard[binding.routine_index])
    }
}

thread_local! {
    static THREAD: Thread = const {
        Thread { outer_frame: Cell::new(0), was_reentered: Cell::new(false), shard: Cell::new(None) }
    };
}

/// Returns the function for the stub to jump to, or `FINISHED`.
///
/// # Safety
/// The frame must be the stub's, for a call to that symbol.
pub(crate) unsafe extern "C-unwind" fn dispatch(symbol: usize, frame: Frame) -> usize {
    let binding = Binding::of(symbol, frame.return_address());
    // A function that only shares a BLAS routine's name has no known layout of arguments.
    let Some(layout) = &binding.layout else { return binding.target };
    // SAFETY: the caller's promise.
    let arguments = unsafe { Arguments::new(layout, frame) };
    let volume = arguments.volume();
    if binding.accepts_device_memory
        && (binding.expects_device_memory
            || volume >= SMALLEST_VOLUME
            || device_memory::has_seen_driver())
        && run_in_device_memory(binding, &arguments)
    {
        return FINISHED;
    }
    if binding.ignores_small_calls && volume < SMALLEST_VOLUME || arguments.is_workspace_query() {
        return binding.target;
    }
    THREAD.with(|thread| {
        if frame.address() < thread.outer_frame.get() {
            thread.was_reentered.set(true);
            return binding.target;
        }
        // The fast path only counts. It needs a routine that is known to make no nested calls, and a
        // call that is not due for timing, and is neither the smallest nor the largest so far.
        if let Some(counters) = thread.shard.get().map(|shard| &shard[binding.routine_index])
            && binding.has_run_small.load(Relaxed)
            && !binding.makes_nested_calls.load(Relaxed)
            && volume < ALWAYS_TIMED_VOLUME
            && weight(counters.calls(Outcome::TooSmall)) == 0
            && counters.is_within_seen_volumes(volume)
        {
            counters.count(Outcome::TooSmall, None);
            return binding.target;
        }
        run_call(binding, &arguments, thread)
    })
}

/// Returns false, and does nothing, unless the call is valid and has a matrix on a GPU.
#[inline(never)]
fn run_in_device_memory(binding: &Binding, arguments: &Arguments) -> bool {
    let Some(owner) = device_memory::owner(arguments) else { return false };
    let Some(call) = arguments.call().map(|call| arguments.with_scalars(call)) else {
        return false;
    };
    let started = Instant::now();
    if let Err(reason) = device_memory::run(owner, &call, &arguments.matrices(&call)) {
        log::fatal(&format!("{} was given a matrix on the GPU, but {reason}", call.routine));
    }
    if let Some(counters) = THREAD.with(|thread| thread.counters(binding)) {
        counters.count(Outcome::Gpu, Some(&call));
        counters.add_time(Outcome::Gpu, started.elapsed());
    }
    if binding.settings.traces {
        log::trace(&call, Outcome::Gpu, started.elapsed());
    }
    true
}

/// How many calls this one's time stands for, given how many came before; 0 if it is untimed.
#[inline]
fn weight(before: u64) -> u32 {
    match before {
        ..TIMED_ONE_IN => 1,
        _ if before % TIMED_ONE_IN == TIMED_ONE_IN - 1 => TIMED_ONE_IN as u32,
        _ => 0,
    }
}

/// The slow path: validates the call, and runs it from here so that it can be timed.
#[inline(never)]
fn run_call(binding: &Binding, arguments: &Arguments, thread: &Thread) -> usize {
    let counters = thread.counters(binding);
    let Some(call) = arguments.call() else {
        // The real routine reports it, and R's handler then longjmps, so no Rust frame may remain.
        counters.map(|counters| counters.count(Outcome::Invalid, None));
        return binding.target;
    };
    let is_small = call.volume() < SMALLEST_VOLUME && binding.settings.mode != Mode::Always;
    let traced_from = binding.settings.traces.then(Instant::now);
    thread.outer_frame.set(arguments.frame.address());
    thread.was_reentered.set(false);
    // SAFETY: the target is the routine that the caller named.
    let on_cpu = || unsafe { arguments.frame.forward_to(binding.target) };
    let outcome = match is_small {
        true => run_small(&call, counters, on_cpu),
        false => run_large(binding, arguments, &call, counters, on_cpu),
    };
    thread.outer_frame.set(0);
    // While tracing, these flags stay unset, so that no call takes the fast path.
    match traced_from {
        Some(started) => log::trace(&call, outcome, started.elapsed()),
        None if thread.was_reentered.get() => binding.makes_nested_calls.store(true, Relaxed),
        None if is_small => binding.has_run_small.store(true, Relaxed),
        None => {}
    }
    FINISHED
}

fn run_small(call: &Call, counters: Option<&Counters>, on_cpu: impl Fn()) -> Outcome {
    let weight = counters.map_or(0, |counters| {
        counters.add_volume(call.volume());
        let before = counters.count(Outcome::TooSmall, Some(call));
        if call.volume() < ALWAYS_TIMED_VOLUME { weight(before) } else { 1 }
    });
    let started = (weight > 0).then(Instant::now);
    on_cpu();
    if let Some((counters, started)) = counters.zip(started) {
        counters.add_time(Outcome::TooSmall, started.elapsed() * weight);
    }
    Outcome::TooSmall
}

#[inline(never)]
fn run_large(
    binding: &Binding,
    arguments: &Arguments,
    call: &Call,
    counters: Option<&Counters>,
    on_cpu: impl Fn(),
) -> Outcome {
    let started = Instant::now();
    let call = arguments.with_scalars(*call);
    let outcome = offload::run(binding, arguments, &call, on_cpu);
    if let Some(counters) = counters {
        counters.count(outcome, Some(&call));
        counters.add_time(outcome, started.elapsed());
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_weights_of_the_timed_calls_add_up_to_all_calls() {
        let calls = 100 * TIMED_ONE_IN;
        assert_eq!((0..calls).map(|before| u64::from(weight(before))).sum::<u64>(), calls);
    }
}
