//! Decides whether a large call goes to the GPU, and runs it there. Once CUDA has started, the
//! decision depends only on the call: concurrent callers queue, and earlier timings are ignored.

use std::hint::black_box;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpuwhy_blas_core::protocol::{Gpu, Reply, Request, Results};
use gpuwhy_blas_core::record::{Event, Outcome};
use gpuwhy_blas_core::{A, B, C, Call, Family, fortran};
use once_cell::race::OnceBox;

use crate::arguments::Arguments;
use crate::binding::Binding;
use crate::connection::{self, Connection};
use crate::log;
use crate::settings::{Mode, Settings};
use crate::transfer::Transfer;

/// No GPU is slower than this, so a call that takes longer has hung.
const SLOWEST_FLOPS: f64 = 20e9;

static CONNECTION: Mutex<Option<Connection>> = Mutex::new(None);
/// Set once CUDA has started.
static GPU: OnceBox<Gpu> = OnceBox::new();
/// Set once the GPU has failed. It is then never tried again.
static GIVEN_UP: OnceBox<Outcome> = OnceBox::new();
/// The time that the GPU would have saved so far. CUDA is started when this reaches the cost of
/// starting it, which wastes at most twice what the best choice in hindsight would.
static MISSED_SAVING_NANOSECONDS: AtomicU64 = AtomicU64::new(0);
static HAS_ADVISED: AtomicBool = AtomicBool::new(false);

/// Why a call has to run on the CPU, and what must be done around it.
pub(crate) enum Fallback {
    Untouched(Outcome),
    /// The GPU would take this many seconds, but CUDA is not yet worth starting.
    TooEarly(f64),
    /// Part of the result may have been written.
    Abandoned(Outcome, Arc<Transfer>),
}

impl From<Outcome> for Fallback {
    fn from(outcome: Outcome) -> Self {
        Self::Untouched(outcome)
    }
}

impl Fallback {
    pub(crate) fn run(self, on_cpu: impl Fn()) -> Outcome {
        let started = Instant::now();
        match self {
            Self::Untouched(outcome) => {
                on_cpu();
                outcome
            }
            Self::TooEarly(gpu_seconds) => {
                on_cpu();
                let saving = (started.elapsed().as_secs_f64() - gpu_seconds).max(0.0);
                MISSED_SAVING_NANOSECONDS.fetch_add((saving * 1e9) as u64, Relaxed);
                Outcome::StartUp
            }
            Self::Abandoned(outcome, transfer) => {
                transfer.finish_on_cpu(on_cpu);
                outcome
            }
        }
    }
}

fn refuse_if(condition: bool, outcome: Outcome) -> Result<(), Outcome> {
    if condition { Err(outcome) } else { Ok(()) }
}

/// Interval arithmetic sets another rounding mode, which the GPU would ignore.
fn rounds_to_nearest() -> bool {
    let [one, tiny] = black_box([1.0, f64::EPSILON / 8.0]);
    black_box(one + tiny) == 1.0 && black_box(one - tiny) == 1.0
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

pub(crate) fn try_gpu(
    binding: &Binding,
    arguments: &Arguments,
    call: &Call,
) -> Result<(), Fallback> {
    let _no_cancel = NoCancel::begin();
    let (settings, family) = (binding.settings, call.routine.family);
    let is_forced = settings.mode == Mode::Always;
    let is_off = settings.mode == Mode::Never || settings.disabled.contains(&call.routine);
    refuse_if(is_off, Outcome::Disabled)?;
    refuse_if(call.dimensions().contains(&0) || call.alpha == Call::ZERO, Outcome::TooSmall)?;
    // The GPU is known only once CUDA has started, so this is asked before and after connecting.
    let loses = || !is_forced && GPU.get().is_some_and(|gpu| !binding.model().wins_on(gpu, call));
    let estimate = if is_forced { None } else { binding.model().winning_estimate(call) };
    refuse_if(!is_forced && estimate.is_none() || loses(), Outcome::TooSmall)?;
    refuse_if(!rounds_to_nearest(), Outcome::Precision)?;
    refuse_if(crate::is_forked(), Outcome::Forked)?;
    GIVEN_UP.get().map_or(Ok(()), |outcome| Err(*outcome))?;
    if let Some(estimate) = estimate.filter(|_| GPU.get().is_none() && !settings.is_reproducible) {
        let missed = MISSED_SAVING_NANOSECONDS.load(Relaxed) as f64 / 1e9;
        if missed + estimate.cpu_seconds - estimate.gpu_seconds < binding.model().start_seconds {
            return Err(Fallback::TooEarly(estimate.gpu_seconds));
        }
    }

    // SAFETY: the target is the call's routine.
    let detect_width = || unsafe { fortran::integer_bytes(call.routine, binding.target) };
    let integer_bytes =
        if family.is_lapack() { detect_width().ok_or(Outcome::Invalid)? } else { 0 };
    let pivots = arguments.pivots(call, integer_bytes).ok_or(Outcome::Invalid)?;
    refuse_if(family == Family::Potri && arguments.has_zero_on_diagonal(call), Outcome::Singular)?;

    let mut connection = CONNECTION.lock().unwrap_or_else(PoisonError::into_inner);
    connect(&mut connection)?;
    if !is_forced {
        advise_calibrating(binding);
    }
    refuse_if(loses(), Outcome::TooSmall)?;
    let matrices = [A, B, C].map(|matrix| arguments.matrix(matrix));
    let transfer = Arc::new(Transfer::new(call, matrices).ok_or(Outcome::NoRoom)?);
    let request =
        Request { call: *call, pivots, is_forced, frees_memory: crate::program_uses_cuda() };
    // From here on the result may be half written, so even a panic must end in `Abandoned`.
    let results = catch_unwind(AssertUnwindSafe(|| run(&mut connection, &request, &transfer)))
        .unwrap_or_else(|_| Err(give_up(&mut connection, Outcome::Failed, "an internal error")))
        .map_err(|outcome| Fallback::Abandoned(outcome, transfer.clone()))?;
    arguments.write_results(call, &results, integer_bytes);
    Ok(())
}

/// Starts the GPU process, unless it is connected already.
fn connect(connection: &mut Option<Connection>) -> Result<&mut Connection, Outcome> {
    GIVEN_UP.get().map_or(Ok(()), |outcome| Err(*outcome))?;
    if connection.is_none() || !connection::is_socket_open() {
        *connection = None;
        let started = Instant::now();
        let (new, gpu) = Connection::start(Settings::get(), GPU.get().map(|gpu| gpu.device))
            .map_err(|reason| give_up(connection, Outcome::NoGpu, &reason))?;
        let seconds = started.elapsed().as_secs_f64();
        crate::record_event(|| Event::Started { gpu: gpu.clone(), seconds });
        drop(GPU.set(Box::new(gpu)));
        *connection = Some(new);
    }
    connection.as_mut().ok_or(Outcome::NoGpu)
}

fn run(
    connection: &mut Option<Connection>,
    request: &Request,
    transfer: &Arc<Transfer>,
) -> Result<Results, Outcome> {
    let work = Duration::try_from_secs_f64(request.call.flops() / SLOWEST_FLOPS);
    let timeout = Settings::get().timeout.saturating_add(work.unwrap_or(Duration::MAX));
    let mut reply = connect(connection)?.run(request, transfer, timeout);
    // The GPU process exits when idle, and may have done so just now.
    if matches!(reply, Err(connection::CLOSED)) && transfer.is_untouched() {
        *connection = None;
        reply = connect(connection)?.run(request, transfer, timeout);
    }
    match reply.unwrap_or_else(|reason| Reply::Failed(reason.to_owned())) {
        Reply::Done(_) if transfer.has_non_finite() => Err(Outcome::Singular),
        Reply::Done(results) => Ok(results),
        Reply::Declined(outcome, reason) => {
            reason.inspect(|reason| log::problem(reason));
            Err(outcome)
        }
        Reply::Failed(reason) => Err(give_up(connection, Outcome::Failed, &reason)),
    }
}

fn give_up(connection: &mut Option<Connection>, outcome: Outcome, reason: &str) -> Outcome {
    *connection = None;
    drop(GIVEN_UP.set(Box::new(outcome)));
    log::problem(&format!("the BLAS stays on the CPU: {reason}"));
    outcome
}

fn advise_calibrating(binding: &Binding) {
    let model = binding.model();
    let is_calibrated = GPU.get().is_some_and(|gpu| model.curves_for(gpu).is_some());
    if !is_calibrated && !HAS_ADVISED.swap(true, Relaxed) {
        log::advise(&format!(
            "using cautious defaults; `gpuwhy blas calibrate --library FILE` measures this machine, for the file {}",
            model.library_path
        ));
    }
}
