//! The way of every call. A small one must cost only nanoseconds.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use gpuwhy_blas_core::cost::SMALLEST_VOLUME;
use gpuwhy_blas_core::record::{Outcome, Row};
use gpuwhy_blas_core::{Call, ROUTINES};

use crate::arguments::Arguments;
use crate::binding::Binding;
use crate::choice::{self, Refusal};
use crate::entry::Frame;
use crate::settings::Mode;

/// The stub then returns to the caller.
const FINISHED: usize = 0;
/// Reading the clock would slow smaller calls, so after the first few only some of them are timed.
const ALWAYS_TIMED_VOLUME: u64 = 64 * 64 * 64;
/// A prime, so that it does not fall in step with a loop.
const TIMED_ONE_IN: u64 = 61;

struct Thread {
    /// The reference CBLAS and LAPACK call back into this library, from deeper in the stack than
    /// this frame. A flag would stay set when an error in R jumps out of the call.
    outer_frame: Cell<usize>,
    was_reentered: Cell<bool>,
    rows: Cell<Option<&'static [Row; ROUTINES]>>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread { outer_frame: Cell::new(0), was_reentered: Cell::new(false), rows: Cell::new(None) }
    };
}

/// Returns the function for the stub to jump to, or `FINISHED`.
///
/// # Safety
/// The frame must be the stub's, for a call to that symbol.
pub(crate) unsafe extern "C-unwind" fn dispatch(symbol: usize, frame: Frame) -> usize {
    let binding = Binding::of(symbol, frame.return_address());
    let Some(layout) = &binding.layout else { return binding.target };
    // SAFETY: the caller's promise.
    let arguments = unsafe { Arguments::new(layout, frame) };
    let volume = arguments.volume();
    if binding.ignores_small_calls && volume < SMALLEST_VOLUME {
        return binding.target;
    }
    THREAD.with(|thread| {
        if frame.address() < thread.outer_frame.get() {
            thread.was_reentered.set(true);
            return binding.target;
        }
        // A tiny call like earlier ones only needs counting.
        if let Some(row) = thread.rows.get().map(|rows| &rows[binding.routine_index])
            && binding.has_run_small.load(Relaxed)
            && !binding.calls_back.load(Relaxed)
            && volume < ALWAYS_TIMED_VOLUME
            && weight(row.calls(Outcome::TooSmall)) == 0
            && row.has_seen(volume)
        {
            row.count(Outcome::TooSmall, None);
            return binding.target;
        }
        examine(binding, &arguments, thread)
    })
}

/// How many tiny calls this one's time stands for, given how many came before.
#[inline]
fn weight(before: u64) -> u32 {
    match before {
        ..TIMED_ONE_IN => 1,
        _ if before % TIMED_ONE_IN == TIMED_ONE_IN - 1 => TIMED_ONE_IN as u32,
        _ => 0,
    }
}

#[inline(never)]
fn examine(binding: &Binding, arguments: &Arguments, thread: &Thread) -> usize {
    if thread.rows.get().is_none() {
        thread.rows.set(crate::record().map(|record| record.claim_rows()));
    }
    let row = thread.rows.get().map(|rows| &rows[binding.routine_index]);
    let Some(call) = arguments.call() else {
        // R's xerbla never returns, so nothing of ours may be on the stack.
        row.map(|row| row.count(Outcome::Invalid, None));
        return binding.target;
    };
    let is_small = call.volume() < SMALLEST_VOLUME && binding.settings.mode != Mode::Always;
    let traced_from = binding.settings.traces.then(Instant::now);
    thread.outer_frame.set(arguments.frame.address());
    thread.was_reentered.set(false);
    // SAFETY: the target is the routine that the caller named.
    let on_cpu = || unsafe { arguments.frame.pass_to(binding.target) };
    let outcome = match is_small {
        true => run_small(&call, row, on_cpu),
        false => run_large(binding, arguments, &call, row, on_cpu),
    };
    thread.outer_frame.set(0);
    match traced_from {
        Some(started) => crate::log::trace(&call, outcome, started.elapsed()),
        None if thread.was_reentered.get() => binding.calls_back.store(true, Relaxed),
        None if is_small => binding.has_run_small.store(true, Relaxed),
        None => {}
    }
    FINISHED
}

fn run_small(call: &Call, row: Option<&Row>, on_cpu: impl Fn()) -> Outcome {
    let weight = row.map_or(0, |row| {
        row.see(call.volume());
        let before = row.count(Outcome::TooSmall, Some(call));
        if call.volume() < ALWAYS_TIMED_VOLUME { weight(before) } else { 1 }
    });
    let started = (weight > 0).then(Instant::now);
    on_cpu();
    if let Some((row, started)) = row.zip(started) {
        row.add_time(Outcome::TooSmall, started.elapsed() * weight);
    }
    Outcome::TooSmall
}

#[inline(never)]
fn run_large(
    binding: &Binding,
    arguments: &Arguments,
    call: &Call,
    row: Option<&Row>,
    on_cpu: impl Fn(),
) -> Outcome {
    let started = Instant::now();
    let call = arguments.with_factors(*call);
    let attempt = catch_unwind(AssertUnwindSafe(|| choice::offload(binding, arguments, &call)));
    let outcome = match attempt.unwrap_or(Err(Refusal::Untouched(Outcome::Failed))) {
        Ok(()) => Outcome::Gpu,
        Err(refusal) => refusal.finish(on_cpu),
    };
    if let Some(row) = row {
        row.count(outcome, Some(&call));
        row.add_time(outcome, started.elapsed());
    }
    outcome
}
