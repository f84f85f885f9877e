//! Where a large call runs. Once the GPU is up, that depends on the call alone: concurrent callers
//! wait their turn, and nothing is learnt from earlier timings.

use std::hint::black_box;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpuwhy_blas_core::protocol::{Gpu, Reply, Request, Results};
use gpuwhy_blas_core::record::{Event, Outcome};
use gpuwhy_blas_core::{Call, Family};
use once_cell::race::OnceBox;

use crate::arguments::Arguments;
use crate::binding::Binding;
use crate::link::{Broken, Link};
use crate::log;
use crate::settings::{Mode, Settings};
use crate::transfer::Transfer;

static LINK: Mutex<Option<Link>> = Mutex::new(None);
static GPU: OnceBox<Gpu> = OnceBox::new();
/// Why the GPU is not tried again.
static GIVEN_UP: OnceBox<Outcome> = OnceBox::new();
/// What the GPU would have saved so far. It is started when that reaches the cost of starting,
/// which at worst doubles the loss of the best choice in hindsight.
static FORGONE_NANOSECONDS: AtomicU64 = AtomicU64::new(0);
static HAS_ADVISED: AtomicBool = AtomicBool::new(false);

pub(crate) enum Refusal {
    Untouched(Outcome),
    /// The GPU would have taken that long, but is not yet worth starting.
    TooEarly(f64),
    /// Part of the result may have been written.
    Abandoned(Outcome, Arc<Transfer>),
}

impl From<Outcome> for Refusal {
    fn from(outcome: Outcome) -> Self {
        Self::Untouched(outcome)
    }
}

impl Refusal {
    pub(crate) fn finish(self, on_cpu: impl Fn()) -> Outcome {
        let started = Instant::now();
        match self {
            Self::Untouched(outcome) => {
                on_cpu();
                outcome
            }
            Self::TooEarly(gpu_seconds) => {
                on_cpu();
                let saving = (started.elapsed().as_secs_f64() - gpu_seconds).max(0.0);
                FORGONE_NANOSECONDS.fetch_add((saving * 1e9) as u64, Relaxed);
                Outcome::StartUp
            }
            Self::Abandoned(outcome, transfer) => {
                transfer.redo(on_cpu);
                outcome
            }
        }
    }
}

fn refuse_if(is_so: bool, outcome: Outcome) -> Result<(), Outcome> {
    if is_so { Err(outcome) } else { Ok(()) }
}

/// Interval arithmetic sets another mode, which the GPU would not follow.
fn rounds_to_nearest() -> bool {
    let [one, tiny] = black_box([1.0, f64::EPSILON / 8.0]);
    black_box(one + tiny) == 1.0 && black_box(one - tiny) == 1.0
}

/// A BLAS call is no cancellation point, but the waits in here would make it one.
struct Uncancellable(libc::c_int);

// SAFETY: the signature is pthread.h's.
unsafe extern "C" {
    fn pthread_setcancelstate(state: libc::c_int, old: *mut libc::c_int) -> libc::c_int;
}

impl Uncancellable {
    fn begin() -> Self {
        const DISABLE: libc::c_int = 1;
        let mut old = 0;
        // SAFETY: it writes one int.
        unsafe { pthread_setcancelstate(DISABLE, &mut old) };
        Self(old)
    }
}

impl Drop for Uncancellable {
    fn drop(&mut self) {
        // SAFETY: it writes one int.
        unsafe { pthread_setcancelstate(self.0, &mut self.0) };
    }
}

pub(crate) fn offload(
    binding: &Binding,
    arguments: &Arguments,
    call: &Call,
) -> Result<(), Refusal> {
    let _uncancellable = Uncancellable::begin();
    let (settings, family) = (binding.settings, call.routine.family);
    let is_forced = settings.mode == Mode::Always;
    let is_off = settings.mode == Mode::Never || settings.disabled.contains(&call.routine);
    refuse_if(is_off, Outcome::Disabled)?;
    refuse_if(call.dimensions().contains(&0) || call.alpha == Call::ZERO, Outcome::TooSmall)?;
    let loses = || !is_forced && GPU.get().is_some_and(|gpu| !binding.model().wins_on(gpu, call));
    let hope = match is_forced {
        true => None,
        false => Some(binding.model().hope(call).filter(|_| !loses()).ok_or(Outcome::TooSmall)?),
    };
    refuse_if(!rounds_to_nearest(), Outcome::Precision)?;
    refuse_if(crate::is_forked(), Outcome::Forked)?;
    GIVEN_UP.get().map_or(Ok(()), |outcome| Err(*outcome))?;
    if let Some(hope) = hope.filter(|_| GPU.get().is_none() && !settings.is_reproducible) {
        let forgone = FORGONE_NANOSECONDS.load(Relaxed) as f64 / 1e9;
        if forgone + hope.cpu_seconds - hope.gpu_seconds < binding.model().start_seconds {
            return Err(Refusal::TooEarly(hope.gpu_seconds));
        }
    }

    let integer_bytes = match binding.layout.as_ref().filter(|_| family.is_lapack()) {
        // SAFETY: the layout is the target's.
        Some(layout) => unsafe { layout.integer_bytes(binding.target) }.ok_or(Outcome::Invalid)?,
        None => 0,
    };
    let pivots = arguments.pivots(call, integer_bytes).ok_or(Outcome::Invalid)?;
    refuse_if(family == Family::Potri && arguments.has_zero_on_diagonal(call), Outcome::Singular)?;

    let mut link = LINK.lock().unwrap_or_else(PoisonError::into_inner);
    connect(&mut link, settings)?;
    if !is_forced {
        advise_calibrating(binding);
    }
    refuse_if(loses(), Outcome::TooSmall)?;
    let transfer = Arc::new(Transfer::new(call, arguments).ok_or(Outcome::NoRoom)?);
    let request = Request { call: *call, pivots, is_forced, frees_memory: crate::uses_cuda() };
    // Whatever goes wrong from here on, the transfer must come back to be undone.
    let ran = catch_unwind(AssertUnwindSafe(|| run(&mut link, settings, &request, &transfer)));
    let ran = ran.unwrap_or_else(|_| Err(give_up(&mut link, Outcome::Failed, "an internal error")));
    let ran =
        ran.and_then(|done| refuse_if(transfer.has_non_finite(), Outcome::Singular).map(|()| done));
    let results = ran.map_err(|outcome| Refusal::Abandoned(outcome, transfer))?;
    arguments.report_success(call, &results, integer_bytes);
    Ok(())
}

fn connect<'a>(link: &'a mut Option<Link>, settings: &Settings) -> Result<&'a mut Link, Outcome> {
    GIVEN_UP.get().map_or(Ok(()), |outcome| Err(*outcome))?;
    if link.as_ref().is_none_or(Link::is_gone) {
        *link = None;
        let started = Instant::now();
        let (new, gpu) = Link::start(settings, GPU.get().map(|gpu| gpu.device))
            .map_err(|reason| give_up(link, Outcome::NoGpu, &reason))?;
        if let Some(record) = crate::record() {
            let seconds = started.elapsed().as_secs_f64();
            record.add(&Event::Started { gpu: gpu.clone(), seconds });
        }
        drop(GPU.set(Box::new(gpu)));
        *link = Some(new);
    }
    link.as_mut().ok_or(Outcome::NoGpu)
}

fn run(
    link: &mut Option<Link>,
    settings: &Settings,
    request: &Request,
    transfer: &Arc<Transfer>,
) -> Result<Results, Outcome> {
    // No GPU is slower than this, so only a hang outlasts it.
    const SLOWEST_FLOPS: f64 = 20e9;
    let work = Duration::try_from_secs_f64(request.call.flops() / SLOWEST_FLOPS);
    let patience = settings.patience.saturating_add(work.unwrap_or(Duration::MAX));
    let mut reply = connect(link, settings)?.run(request, transfer, patience);
    // The GPU process ends when it has been idle, and may have done so just now.
    if matches!(reply, Err(Broken::Gone)) && transfer.is_untouched() {
        *link = None;
        reply = connect(link, settings)?.run(request, transfer, patience);
    }
    match reply {
        Ok(Reply::Done(results)) => Ok(results),
        Ok(Reply::Declined(outcome, reason)) => {
            reason.inspect(|reason| log::problem(reason));
            Err(outcome)
        }
        Ok(Reply::Failed(reason)) => Err(give_up(link, Outcome::Failed, &reason)),
        Err(broken) => Err(give_up(link, Outcome::Failed, broken.describe())),
    }
}

fn give_up(link: &mut Option<Link>, outcome: Outcome, reason: &str) -> Outcome {
    *link = None;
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
