//! Shows the progress of long work on standard error.

use std::io::{self, IsTerminal};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Duration;

use gpuwhy_diagnose::words;
use gpuwhy_jit::Progress;
use gpuwhy_sys::lock;

use crate::output;

const TERMINAL_PERIOD: Duration = Duration::from_millis(250);
const LOG_PERIOD: Duration = Duration::from_secs(5);

/// Calls `show` at each `period` while `work` runs.
fn every<T>(period: Duration, mut show: impl FnMut() + Send, work: impl FnOnce() -> T) -> T {
    let (finished, waiting) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        // If no thread can start, the work is done without showing progress.
        let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
            while waiting.recv_timeout(period) == Err(mpsc::RecvTimeoutError::Timeout) {
                show();
            }
        });
        let result = work();
        drop(finished);
        result
    })
}

/// Shows `line` beside a spinner, if standard error is a terminal.
pub fn on_a_terminal<T>(line: impl Fn() -> Option<String> + Sync, work: impl FnOnce() -> T) -> T {
    if !io::stderr().is_terminal() {
        return work();
    }
    let spinner = indicatif::ProgressBar::new_spinner();
    let show = || {
        spinner.set_message(line().unwrap_or_default());
        spinner.tick();
    };
    let result = every(TERMINAL_PERIOD, show, work);
    spinner.finish_and_clear();
    result
}

/// Compiling can take an hour, so a log that is not a terminal also gets a line at each change.
pub fn of_compiling<T>(progress: &Progress, work: impl FnOnce() -> T) -> T {
    let line = || {
        let Progress { modules, modules_done, ptx_bytes, ptx_bytes_done } = progress;
        let (done, total) = (modules_done.load(Relaxed), modules.load(Relaxed));
        let [bytes_done, bytes] =
            [ptx_bytes_done, ptx_bytes].map(|sum| words::bytes(sum.load(Relaxed)));
        let modules = words::count(total, "module");
        (total > 0).then(|| format!("compiled {done} of {modules}, {bytes_done} of {bytes} of PTX"))
    };
    if io::stderr().is_terminal() {
        return on_a_terminal(line, work);
    }
    let mut last = None;
    let log = || {
        let new = line().filter(|new| last.as_ref() != Some(new));
        last = new.inspect(|text| output::complain(text)).or(last.take());
    };
    every(LOG_PERIOD, log, work)
}

/// `work` is given a function with which to name its current step.
pub fn of_steps<T>(work: impl FnOnce(&dyn Fn(String)) -> T) -> T {
    let step = std::sync::Mutex::new(None);
    let show = |text| *lock(&step) = Some(text);
    on_a_terminal(|| lock(&step).clone(), || work(&show))
}
