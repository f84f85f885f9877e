//! The threads that copy between the program's matrices and the shared buffers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use gpuwhy_blas_core::board::{Board, Listener};
use gpuwhy_blas_core::courtesy::try_yield;

use crate::transfer::Transfer;

/// The next task, or the next call, is usually closer than a wake-up would be.
const SPIN: Duration = Duration::from_micros(300);
/// A thread that is not needed for this long ends.
const IDLE: Duration = Duration::from_secs(2);
/// Less than this is copied before another thread has woken.
const BYTES_PER_THREAD: f64 = 256e3;
const STACK_BYTES: usize = 256 << 10;

pub(crate) struct Workers {
    pub board: Board,
    /// Read-locked for each task, so that taking it away waits for them all.
    transfer: RwLock<Option<Arc<Transfer>>>,
    has_refused: AtomicBool,
    living: AtomicUsize,
    /// With the calling thread.
    most: usize,
}

/// The time in which the threads may touch a call's matrices.
pub(crate) struct Shift<'a>(&'a Workers);

impl Drop for Shift<'_> {
    fn drop(&mut self) {
        self.0.assign(None);
    }
}

impl Workers {
    pub(crate) fn new(board: Board, most: usize) -> Arc<Self> {
        let (has_refused, living, transfer) = Default::default();
        Arc::new(Self { board, transfer, has_refused, living, most })
    }

    fn assign(&self, transfer: Option<Arc<Transfer>>) {
        *self.transfer.write().unwrap_or_else(PoisonError::into_inner) = transfer;
    }

    pub(crate) fn begin(&self, transfer: &Arc<Transfer>) -> Shift<'_> {
        self.assign(Some(transfer.clone()));
        Shift(self)
    }

    pub(crate) fn has_refused(&self) -> bool {
        self.has_refused.load(Relaxed)
    }

    pub(crate) fn wake(self: &Arc<Self>, bytes: f64) {
        let wanted = ((bytes / BYTES_PER_THREAD) as usize).min(self.most - 1);
        self.board.ring(wanted as u32, Listener::Worker);
        // If none can start, the calling thread does it all.
        for _ in self.living.load(Relaxed)..wanted {
            let workers = self.clone();
            if spawn(move || workers.serve()) {
                self.living.fetch_add(1, Relaxed);
            }
        }
    }

    fn serve(&self) {
        loop {
            let heard = self.board.bell();
            if !self.work_or_spin(heard) {
                self.board.sleep(heard, IDLE, Listener::Worker);
                if self.board.bell() == heard {
                    self.living.fetch_sub(1, Relaxed);
                    return;
                }
            }
        }
    }

    /// Does a task, or waits a moment for the bell. Returns whether there was anything.
    pub(crate) fn work_or_spin(&self, heard: u32) -> bool {
        if self.board.has_task() && self.work() {
            return true;
        }
        let started = Instant::now();
        while self.board.bell() == heard {
            if started.elapsed() > SPIN || !try_yield() {
                return false;
            }
        }
        true
    }

    fn work(&self) -> bool {
        let transfer = self.transfer.read().unwrap_or_else(PoisonError::into_inner);
        let Some(transfer) = transfer.as_ref() else { return false };
        let Some(piece) = self.board.take() else { return false };
        match transfer.perform(&piece, &self.board) {
            Some(()) => self.board.finish(&piece),
            None => self.has_refused.store(true, Relaxed),
        }
        true
    }
}

/// A thread that takes none of the program's signals, except those that its own faults raise.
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
