//! A work queue of compilations. It hands out the largest first, within a memory limit.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};

use crate::lock;

/// Measured on 30 modules of up to 7.6 MB: ptxas took 931 MB at most, and otherwise under 280.
const MEMORY_PER_PTX_BYTE: u64 = 120;
const MEMORY_PER_COMPILATION: u64 = 32 << 20;

/// How many compilations may run at once, and how much memory they may use together.
#[derive(Clone, Copy)]
pub struct Limits {
    pub jobs: usize,
    pub memory_bytes: u64,
}

#[derive(Default)]
pub struct Progress {
    pub modules: AtomicU64,
    pub modules_done: AtomicU64,
    pub ptx_bytes: AtomicU64,
    pub ptx_bytes_done: AtomicU64,
}

#[derive(Clone, Copy)]
struct Task {
    index: usize,
    ptx_bytes: u64,
    memory_bytes: u64,
}

struct State {
    /// Sorted by size, the largest last.
    waiting: Vec<Task>,
    /// The memory of the running tasks. One that must run alone claims `u64::MAX`.
    used_bytes: u128,
}

pub(crate) struct Queue<'a> {
    state: Mutex<State>,
    changed: Condvar,
    memory_bytes: u64,
    progress: &'a Progress,
}

/// A running task. Dropping it marks the task as done.
pub(crate) struct RunningTask<'a> {
    queue: &'a Queue<'a>,
    task: Task,
    is_requeued: bool,
}

impl Progress {
    pub(crate) fn add_modules(&self, ptx_bytes: impl IntoIterator<Item = u64>) {
        for bytes in ptx_bytes {
            self.modules.fetch_add(1, Relaxed);
            self.ptx_bytes.fetch_add(bytes, Relaxed);
        }
    }
}

impl<'a> Queue<'a> {
    /// Each size is one task, whose index is its position in `ptx_bytes`.
    pub(crate) fn new(
        ptx_bytes: impl Iterator<Item = u64>,
        memory_bytes: u64,
        progress: &'a Progress,
    ) -> Self {
        let task = |(index, ptx_bytes)| {
            let memory_bytes = MEMORY_PER_COMPILATION + ptx_bytes * MEMORY_PER_PTX_BYTE;
            Task { index, ptx_bytes, memory_bytes }
        };
        let mut waiting: Vec<Task> = ptx_bytes.enumerate().map(task).collect();
        waiting.sort_by_key(|task| task.ptx_bytes);
        let state = Mutex::new(State { waiting, used_bytes: 0 });
        Self { state, changed: Condvar::new(), memory_bytes, progress }
    }

    /// Waits until a task fits in memory. One that exceeds the limit by itself runs alone.
    pub(crate) fn take(&self) -> Option<RunningTask<'_>> {
        let mut state = lock(&self.state);
        while !state.waiting.is_empty() {
            let fits = |task: &Task| {
                state.used_bytes == 0
                    || state.used_bytes + u128::from(task.memory_bytes) < self.memory_bytes.into()
            };
            if let Some(position) = state.waiting.iter().rposition(fits) {
                let task = state.waiting.remove(position);
                state.used_bytes += u128::from(task.memory_bytes);
                return Some(RunningTask { queue: self, task, is_requeued: false });
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }

    pub(crate) fn cancel(&self) {
        lock(&self.state).waiting.clear();
        self.changed.notify_all();
    }
}

impl RunningTask<'_> {
    pub(crate) fn index(&self) -> usize {
        self.task.index
    }

    /// Queues the task again, to run by itself. Returns false if that was already tried.
    pub(crate) fn retry_alone(&mut self) -> bool {
        self.is_requeued = self.task.memory_bytes != u64::MAX;
        if self.is_requeued {
            lock(&self.queue.state).waiting.insert(0, Task { memory_bytes: u64::MAX, ..self.task });
        }
        self.is_requeued
    }
}

impl Drop for RunningTask<'_> {
    fn drop(&mut self) {
        if !self.is_requeued {
            self.queue.progress.modules_done.fetch_add(1, Relaxed);
            self.queue.progress.ptx_bytes_done.fetch_add(self.task.ptx_bytes, Relaxed);
        }
        lock(&self.queue.state).used_bytes -= u128::from(self.task.memory_bytes);
        self.queue.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_goes_first_and_smaller_ones_fill_the_memory_that_is_left() {
        let progress = Progress::default();
        let queue = Queue::new([1 << 20, 8 << 20, 6 << 20].into_iter(), 1200 << 20, &progress);
        let (first, second) = (queue.take().unwrap(), queue.take().unwrap());
        assert_eq!([first.index(), second.index()], [1, 0]);
        drop(first);
        assert_eq!(queue.take().unwrap().index(), 2);
        assert!(queue.take().is_none());
    }

    #[test]
    fn a_killed_task_comes_back_once() {
        let progress = Progress::default();
        let queue = Queue::new([1].into_iter(), 0, &progress);
        assert!(queue.take().unwrap().retry_alone());
        assert!(!queue.take().unwrap().retry_alone());
        assert!(queue.take().is_none() && progress.modules_done.load(Relaxed) == 1);
    }
}
