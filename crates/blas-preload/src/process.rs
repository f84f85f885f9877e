//! When the GPU process is started, and whether a call waits for it. It starts in the background,
//! while calls go on running on the CPU.

use std::ffi::OsString;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gpuwhy_blas_core::Outcome;
use gpuwhy_blas_core::cost::Estimate;
use gpuwhy_blas_core::protocol::Gpu;
use gpuwhy_blas_core::record::Event;
use once_cell::race::OnceBox;

use crate::connection::Connection;
use crate::log;
use crate::settings::{Mode, Settings};

/// Starting takes a core for that time, and a little of the program's. It begins once the GPU would
/// have saved this share of the time.
const WORTH_STARTING: f64 = 0.05;

static PROCESS: Mutex<Process> =
    Mutex::new(Process { connection: None, is_ready: false, early_variables: None });
/// Set once CUDA has started.
static GPU: OnceBox<Gpu> = OnceBox::new();
/// Set once the GPU has failed. It is then never tried again.
static GIVEN_UP: OnceBox<Outcome> = OnceBox::new();
/// The time that the GPU would have saved so far.
static MISSED_NANOSECONDS: AtomicU64 = AtomicU64::new(0);
/// The GPU's expected time for the calls that it is running or that wait for it.
static QUEUED_NANOSECONDS: AtomicU64 = AtomicU64::new(0);

/// A call's place in the queue for the GPU, until it is dropped.
pub(crate) struct Queued(u64);

impl Queued {
    /// `None` if the CPU would finish the call before the GPU does, after those ahead of it.
    pub(crate) fn join(times: Estimate) -> Option<Self> {
        let place = Self(nanoseconds(times.gpu_seconds));
        let ahead = QUEUED_NANOSECONDS.fetch_add(place.0, Relaxed) as f64 / 1e9;
        Estimate { gpu_seconds: ahead + times.gpu_seconds, ..times }.favours_gpu().then_some(place)
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        QUEUED_NANOSECONDS.fetch_sub(self.0, Relaxed);
    }
}

/// By way of i64, since the conversion to u64 can raise a floating-point flag.
fn nanoseconds(seconds: f64) -> u64 {
    (seconds.max(0.0) * 1e9) as i64 as u64
}

pub(crate) fn gpu() -> Option<&'static Gpu> {
    GPU.get()
}

pub(crate) fn check_not_given_up() -> Result<(), Outcome> {
    GIVEN_UP.get().map_or(Ok(()), |outcome| Err(*outcome))
}

pub(crate) fn add_missed_saving(seconds: f64) {
    MISSED_NANOSECONDS.fetch_add(nanoseconds(seconds), Relaxed);
}

/// What a call does if the GPU process is not ready.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    None,
    Start,
    Wait,
}

impl Urgency {
    /// A call waits only if it is expected to finish sooner even so.
    pub(crate) fn of(saving_seconds: f64, start_seconds: f64) -> Self {
        let missed = MISSED_NANOSECONDS.load(Relaxed) as f64 / 1e9;
        match saving_seconds >= start_seconds {
            true => Self::Wait,
            false if missed + saving_seconds >= WORTH_STARTING * start_seconds => Self::Start,
            false => Self::None,
        }
    }
}

/// Starts it before any call, in one process of a job under `gpuwhy blas run`. A failure shows when
/// a call wants the GPU.
pub(crate) fn start_early() {
    if !crate::is_forked()
        && crate::record().is_some_and(|record| record.claim_early_start())
        && !crate::program_uses_cuda()
        && let Ok(mut process) = PROCESS.try_lock()
        && process.connection.is_none()
        && check_not_given_up().is_ok()
        // They are not kept, since the script may still set variables.
        && let settings = Settings::read()
        && settings.mode == Mode::Auto
    {
        process.connection = Connection::start(&settings, None, true).ok();
        process.early_variables = Some(gpu_variables());
    }
}

/// Those that the GPU process or the choice of a GPU depends on.
fn gpu_variables() -> Vec<(OsString, OsString)> {
    let matters = |name: &OsString| {
        let prefixes = ["GPUWHY_BLAS_", "NVBLAS_", "NVIDIA_", "CUDA_", "CUBLAS_"];
        prefixes.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    };
    std::env::vars_os().filter(|(name, _)| matters(name)).collect()
}

pub(crate) struct Process {
    connection: Option<Connection>,
    is_ready: bool,
    /// What it was started with, if that was before any call.
    early_variables: Option<Vec<(OsString, OsString)>>,
}

impl Process {
    /// Concurrent callers queue here.
    pub(crate) fn lock() -> MutexGuard<'static, Self> {
        PROCESS.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `Outcome::StartUp` if the process is not ready, and the call does not wait.
    pub(crate) fn connect(&mut self, urgency: Urgency) -> Result<&mut Connection, Outcome> {
        check_not_given_up()?;
        if self.early_variables.take().is_some_and(|early| early != gpu_variables()) {
            self.disconnect();
        }
        // A process that was started long ago may have said that it is ready, and then exited idle.
        for _ in 0..2 {
            if self.connection.as_ref().is_some_and(|connection| connection.is_lost(self.is_ready))
            {
                self.disconnect();
            }
            if self.is_ready {
                break;
            }
            match self.advance(urgency) {
                Ok(Some(gpu)) => self.welcome(gpu),
                Ok(None) => return Err(Outcome::StartUp),
                Err(reason) => return Err(self.give_up(Outcome::NoGpu, &reason)),
            }
        }
        self.connection.as_mut().ok_or(Outcome::NoGpu)
    }

    fn advance(&mut self, urgency: Urgency) -> Result<Option<Gpu>, String> {
        let (settings, waits) = (Settings::get(), urgency == Urgency::Wait);
        if self.connection.is_none() && urgency != Urgency::None {
            let last_device = gpu().map(|gpu| gpu.device);
            self.connection = Some(Connection::start(settings, last_device, !waits)?);
        }
        self.connection.as_ref().map_or(Ok(None), |connection| connection.welcome(settings, waits))
    }

    fn welcome(&mut self, gpu: Gpu) {
        self.is_ready = true;
        crate::record_event(|| Event::Started(gpu.clone()));
        drop(GPU.set(Box::new(gpu)));
    }

    pub(crate) fn disconnect(&mut self) {
        (self.connection, self.is_ready) = (None, false);
    }

    pub(crate) fn give_up(&mut self, outcome: Outcome, reason: &str) -> Outcome {
        self.disconnect();
        drop(GIVEN_UP.set(Box::new(outcome)));
        log::problem(&format!("the BLAS stays on the CPU: {reason}"));
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_queue_for_the_gpu_only_while_that_is_faster_than_the_cpu() {
        let join = || Queued::join(Estimate { cpu_seconds: 3.0, gpu_seconds: 1.0 });
        let (first, second) = (join(), join());
        assert!(first.is_some() && second.is_some() && join().is_none());
        drop(first);
        assert!(join().is_some());
    }
}
