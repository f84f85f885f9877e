//! How the tests send their progress and results to the parent process.

use std::time::Instant;

use gpuwhy_cuda::Result;
use gpuwhy_evidence::{Metric, Start};

use crate::protocol::{Event, Observation};

pub(super) fn send(event: Event) {
    // If the write fails, the parent is gone, and the worker is about to be killed.
    drop(gpuwhy_sys::json_lines::send(&event));
}

/// Names what happens next. After a failure, the user reads "hung in NAME".
pub(super) fn step(name: &str) {
    send(Event::Step { name: name.to_owned(), is_start: false });
}

pub(super) fn observed(observation: Observation) {
    send(Event::Observed(observation));
}

pub(super) fn measured(metric: Metric, value: f64) {
    send(Event::Measured(metric, (value * 1e3).round() / 1e3));
}

pub(super) fn verified(words: usize, wrong: usize) {
    send(Event::Verified { words: words as u64, wrong: wrong as u64 });
}

/// Runs a start-up step, and reports its time and how much `used_bytes` rose.
pub(super) fn start<T>(
    name: &str,
    used_bytes: impl Fn() -> Option<i64>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let article = if name.starts_with("cu") { "" } else { "the " };
    send(Event::Step { name: format!("the start of {article}{name}"), is_start: true });
    let (before, began) = (used_bytes(), Instant::now());
    let result = work()?;
    let seconds = began.elapsed().as_secs_f64();
    let rise = used_bytes().zip(before).and_then(|(now, before)| u64::try_from(now - before).ok());
    let memory_mib = rise.map(|bytes| bytes.div_ceil(1 << 20));
    send(Event::Started(Start { name: name.to_owned(), seconds, memory_mib }));
    Ok(result)
}
