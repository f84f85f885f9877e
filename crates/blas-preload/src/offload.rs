//! Decides whether a large call goes to the GPU, and runs it there or on the CPU.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpuwhy_blas_core::gpu::{Results, Stop};
use gpuwhy_blas_core::history::Processor;
use gpuwhy_blas_core::protocol::Request;
use gpuwhy_blas_core::{Call, Outcome, fortran};

use crate::arguments::Arguments;
use crate::binding::Binding;
use crate::process::{self, Process, Queued, Urgency};
use crate::settings::{Mode, Settings};
use crate::transfer::Transfer;
use crate::{allocations, connection, floating_point, log};

/// No GPU is slower than this, so a call that takes longer has hung.
const SLOWEST_FLOPS: f64 = 20e9;

/// Why a call has to run on the CPU, and what must be done around it.
enum Fallback {
    Untouched(Outcome),
    /// The GPU would take this many seconds, but CUDA has not started.
    TooEarly(f64),
    /// Part of the result may have been written.
    Abandoned(Outcome, Arc<Transfer>),
}

impl From<Outcome> for Fallback {
    fn from(outcome: Outcome) -> Self {
        Self::Untouched(outcome)
    }
}

pub(crate) fn run(
    binding: &Binding,
    arguments: &Arguments,
    call: &Call,
    on_cpu: impl Fn(),
) -> Outcome {
    let attempt = catch_unwind(AssertUnwindSafe(|| try_gpu(binding, arguments, call)));
    let started = Instant::now();
    let (outcome, processor, seconds) = match attempt.unwrap_or(Err(Outcome::Failed.into())) {
        Ok(seconds) => (Outcome::Gpu, Processor::Gpu, seconds),
        Err(Fallback::Untouched(outcome)) => {
            on_cpu();
            (outcome, Processor::Cpu, started.elapsed().as_secs_f64())
        }
        Err(Fallback::TooEarly(gpu_seconds)) => {
            on_cpu();
            process::add_missed_saving(started.elapsed().as_secs_f64() - gpu_seconds);
            (Outcome::StartUp, Processor::Cpu, started.elapsed().as_secs_f64())
        }
        Err(Fallback::Abandoned(outcome, transfer)) => {
            transfer.finish_on_cpu(on_cpu);
            (outcome, Processor::Cpu, started.elapsed().as_secs_f64())
        }
    };
    if let Some(model) = binding.loaded_model().filter(|_| !binding.settings.is_reproducible) {
        match outcome {
            Outcome::Gpu | Outcome::TooSmall | Outcome::StartUp | Outcome::Busy
                if has_work(call) =>
            {
                model.learn(call, processor, seconds);
            }
            Outcome::Singular => model.learn_singular(),
            _ => {}
        }
    }
    outcome
}

fn has_work(call: &Call) -> bool {
    !call.dimensions().contains(&0) && (call.routine.family.is_lapack() || call.alpha != Call::ZERO)
}

fn refuse_if(condition: bool, outcome: Outcome) -> Result<(), Outcome> {
    if condition { Err(outcome) } else { Ok(()) }
}

/// Disables `pthread_cancel` until dropped. A BLAS call is not a cancellation point, but the
/// blocking calls made here would turn it into one.
struct NoCancel(libc::c_int);

// SAFETY: the signature is pthread.h's.
unsafe extern "C" {
    safe fn pthread_setcancelstate(state: libc::c_int, old: &mut libc::c_int) -> libc::c_int;
}

impl NoCancel {
    fn begin() -> Self {
        const PTHREAD_CANCEL_DISABLE: libc::c_int = 1;
        let mut old = 0;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old);
        Self(old)
    }
}

impl Drop for NoCancel {
    fn drop(&mut self) {
        pthread_setcancelstate(self.0, &mut self.0);
    }
}

/// Returns the seconds that it took, without those of waiting.
fn try_gpu(binding: &Binding, arguments: &Arguments, call: &Call) -> Result<f64, Fallback> {
    let _no_cancel = NoCancel::begin();
    let (settings, is_lapack) = (binding.settings, call.routine.family.is_lapack());
    let is_forced = settings.mode == Mode::Always;
    let is_off = settings.mode == Mode::Never || settings.disabled.contains(&call.routine);
    refuse_if(is_off, Outcome::Disabled)?;
    refuse_if(!has_work(call), Outcome::TooSmall)?;
    refuse_if(!(call.routine.description().is_supported)(call), Outcome::Unsupported)?;
    // The GPU is known only once CUDA has started, so this is asked before and after connecting.
    let winning_estimate = || match is_forced {
        true => Ok(None),
        false => binding
            .model()
            .winning_estimate(call, process::gpu())
            .map(Some)
            .ok_or(Outcome::TooSmall),
    };
    let estimate = winning_estimate()?.filter(|_| !settings.is_reproducible);
    refuse_if(!floating_point::rounds_to_nearest(), Outcome::Precision)?;
    refuse_if(crate::is_forked(), Outcome::Forked)?;
    process::check_not_given_up()?;
    refuse_if(estimate.is_some() && binding.model().expects_singular(), Outcome::Singular)?;

    // SAFETY: the target is the call's routine.
    let detect_width = || unsafe { fortran::integer_bytes(call.routine, binding.target) };
    let integer_bytes = if is_lapack { detect_width().ok_or(Outcome::Invalid)? } else { 0 };
    let pivots = arguments.pivots(call, integer_bytes).ok_or(Outcome::Invalid)?;
    // SAFETY: the same.
    let has_workspace = unsafe { arguments.query_workspace(call, binding.target, integer_bytes) };
    refuse_if(!has_workspace, Outcome::Invalid)?;

    let _queued = estimate.map(|times| Queued::join(times).ok_or(Outcome::Busy)).transpose()?;
    let mut process = Process::lock();
    let urgency = estimate.map_or(Urgency::Wait, |times| {
        Urgency::of(binding.model().least_saving(call, times), binding.model().start_seconds)
    });
    process.connect(urgency).map_err(|outcome| match estimate {
        Some(times) if outcome == Outcome::StartUp => Fallback::TooEarly(times.gpu_seconds),
        _ => outcome.into(),
    })?;
    winning_estimate()?;
    let started = Instant::now();
    allocations::speed_up();
    let transfer = Arc::new(Transfer::new(call, arguments.matrices(call)).ok_or(Outcome::NoRoom)?);
    let request =
        Request { call: *call, pivots, is_forced, frees_memory: crate::program_uses_cuda() };
    // From here on the result may be half written, so even a panic must end in `Abandoned`.
    let results = catch_unwind(AssertUnwindSafe(|| send(&mut process, &request, &transfer)))
        .unwrap_or_else(|_| Err(process.give_up(Outcome::Failed, "an internal error")))
        .map_err(|outcome| Fallback::Abandoned(outcome, transfer.clone()))?;
    arguments.write_results(call, &results, integer_bytes);
    floating_point::raise(transfer.ranges());
    Ok(started.elapsed().as_secs_f64())
}

fn send(
    process: &mut Process,
    request: &Request,
    transfer: &Arc<Transfer>,
) -> Result<Results, Outcome> {
    let work = Duration::try_from_secs_f64(request.call.flops() / SLOWEST_FLOPS);
    let timeout = Settings::get().timeout.saturating_add(work.unwrap_or(Duration::MAX));
    let mut reply = process.connect(Urgency::Wait)?.run(request, transfer, timeout);
    // The GPU process exits when idle, and may have done so just now.
    if matches!(reply, Err(connection::CLOSED)) && transfer.is_untouched() {
        process.disconnect();
        reply = process.connect(Urgency::Wait)?.run(request, transfer, timeout);
    }
    // LAPACK has its own ways around an overflow, and raises the flags itself.
    let has_overflowed = request.call.routine.family.is_lapack() && !transfer.ranges().is_finite();
    match reply.unwrap_or_else(|reason| Err(Stop::Failed(reason.to_owned()))) {
        Ok(_) if has_overflowed => Err(Outcome::Singular),
        Ok(results) => Ok(results),
        Err(Stop::Declined(outcome, reason)) => {
            reason.inspect(|reason| log::problem(reason));
            Err(outcome)
        }
        Err(Stop::Failed(reason)) => Err(process.give_up(Outcome::Failed, &reason)),
    }
}
