//! Runs work on a thread that is abandoned at a deadline, since a dead file system blocks for ever.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Instant;

use gpuwhy_sys::Machine;

/// Starts `work`, and returns a function that waits for its result until `deadline`.
pub fn start<T: Send + 'static, W: FnOnce(&Machine) -> T + Send + 'static>(
    machine: &Machine,
    deadline: Instant,
    work: W,
) -> impl FnOnce() -> Option<T> + use<T, W> {
    let (sender, result) = mpsc::channel();
    let machine = machine.clone();
    // If no thread can start, the sender is dropped and the result is `None`.
    drop(std::thread::Builder::new().spawn(move || sender.send(work(&machine))));
    move || result.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
}

/// Returns what `work` has sent by `deadline`, and whether it has finished.
pub(crate) fn collect_until<T: Send + 'static>(
    deadline: Instant,
    work: impl FnOnce(Sender<Vec<T>>) + Send + 'static,
) -> (Vec<T>, bool) {
    let ((sender, batches), mut all) = (mpsc::channel(), Vec::new());
    let has_started = std::thread::Builder::new().spawn(move || work(sender)).is_ok();
    loop {
        match batches.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(batch) => all.extend(batch),
            Err(error) => return (all, has_started && error == RecvTimeoutError::Disconnected),
        }
    }
}
