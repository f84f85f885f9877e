//! The threads that copy between the program's matrices and the shared buffers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use gpuwhy_blas_core::backoff::try_yield;
use gpuwhy_blas_core::queue::{SharedQueue, Waiter};

use crate::transfer::Transfer;

/// Threads spin this long before they sleep, since the next task usually comes sooner.
const SPIN: Duration = Duration::from_micros(300);
/// A thread exits after this long without work.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// A smaller share would be copied before the extra thread had woken up.
const BYTES_PER_THREAD: f64 = 256e3;
const STACK_BYTES: usize = 256 << 10;

pub(crate) struct Workers {
    pub(crate) queue: SharedQueue,
    /// Each task holds the read lock, so clearing this waits for all tasks in progress.
    transfer: RwLock<Option<Arc<Transfer>>>,
    has_bad_task: AtomicBool,
    running: AtomicUsize,
    /// Including the thread that made the BLAS call.
    max_threads: usize,
}

/// The threads may touch a call's matrices only while this exists.
pub(crate) struct ActiveTransfer<'a>(&'a Workers);

impl Drop for ActiveTransfer<'_> {
    fn drop(&mut self) {
        self.0.assign(None);
    }
}

impl Workers {
    pub(crate) fn new(queue: SharedQueue, max_threads: usize) -> Arc<Self> {
        let (has_bad_task, running, transfer) = Default::default();
        Arc::new(Self { queue, transfer, has_bad_task, running, max_threads })
    }

    fn assign(&self, transfer: Option<Arc<Transfer>>) {
        *self.transfer.write().unwrap_or_else(PoisonError::into_inner) = transfer;
    }

    pub(crate) fn begin(&self, transfer: &Arc<Transfer>) -> ActiveTransfer<'_> {
        self.assign(Some(transfer.clone()));
        ActiveTransfer(self)
    }

    pub(crate) fn has_bad_task(&self) -> bool {
        self.has_bad_task.load(Relaxed)
    }

    /// Wakes or starts enough threads to copy that many bytes.
    pub(crate) fn wake(self: &Arc<Self>, bytes: f64) {
        self.queue.wake(self.wanted(bytes) as u32, Waiter::WORKER);
        self.replace_ended(bytes);
    }

    fn wanted(&self, bytes: f64) -> usize {
        ((bytes / BYTES_PER_THREAD) as usize).min(self.max_threads - 1)
    }

    /// If none can start, the calling thread does it all.
    pub(crate) fn replace_ended(self: &Arc<Self>, bytes: f64) {
        for _ in self.running.load(Relaxed)..self.wanted(bytes) {
            let workers = self.clone();
            if spawn(move || workers.serve()) {
                self.running.fetch_add(1, Relaxed);
            }
        }
    }

    fn serve(&self) {
        loop {
            let seen = self.queue.futex_value();
            if !self.work_or_spin(seen) {
                self.queue.wait(seen, IDLE_TIMEOUT, Waiter::WORKER);
                if self.queue.futex_value() == seen {
                    self.running.fetch_sub(1, Relaxed);
                    return;
                }
            }
        }
    }

    /// Does one piece of a task, or spins briefly for a wake-up. Returns false if neither happened.
    pub(crate) fn work_or_spin(&self, seen: u32) -> bool {
        if self.queue.has_task() && self.work() {
            return true;
        }
        let started = Instant::now();
        while self.queue.futex_value() == seen {
            if started.elapsed() > SPIN || !try_yield() {
                return false;
            }
        }
        true
    }

    fn work(&self) -> bool {
        let transfer = self.transfer.read().unwrap_or_else(PoisonError::into_inner);
        let Some(transfer) = transfer.as_ref() else { return false };
        let Some(piece) = self.queue.take() else { return false };
        match transfer.perform(&piece, &self.queue) {
            Some(()) => self.queue.finish(&piece),
            None => self.has_bad_task.store(true, Relaxed),
        }
        true
    }
}

/// Starts a thread with all signals blocked except faults, so that it takes none of the program's.
pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> bool {
    // SAFETY: both sets are filled before they are read, and the old mask is put back.
    unsafe {
        let (mut blocked, mut old) = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, &mut old);
        let builder = std::thread::Builder::new().name("gpuwhy-blas".to_owned());
        let has_started = builder.stack_size(STACK_BYTES).spawn(work).is_ok();
        libc::pthread_sigmask(libc::SIG_SETMASK, &old, std::ptr::null_mut());
        has_started
    }
}
