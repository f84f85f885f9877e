//! Hands out compilations, the largest first, as far as memory allows.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};

use crate::lock;

/// Of 30 modules of up to 7.6 MB, the hungriest took ptxas 931 MB, and the others under 280.
const MEMORY_PER_PTX_BYTE: u64 = 120;
const MEMORY_PER_COMPILATION: u64 = 32 << 20;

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
    number: usize,
    ptx_bytes: u64,
    memory_bytes: u64,
}

#[derive(Default)]
struct State {
    /// The largest last.
    waiting: Vec<Task>,
    running: usize,
    /// It can exceed 64 bits, as a task that must run alone asks for all there could be.
    used_bytes: u128,
}

pub(crate) struct Queue<'a> {
    state: Mutex<State>,
    changed: Condvar,
    memory_bytes: u64,
    progress: &'a Progress,
}

/// A task that is being worked on. Dropping it marks it as done.
pub(crate) struct Turn<'a> {
    queue: &'a Queue<'a>,
    task: Task,
    is_put_back: bool,
}

impl Progress {
    pub(crate) fn expect(&self, ptx_bytes: impl IntoIterator<Item = u64>) {
        for bytes in ptx_bytes {
            self.modules.fetch_add(1, Relaxed);
            self.ptx_bytes.fetch_add(bytes, Relaxed);
        }
    }
}

impl<'a> Queue<'a> {
    /// Tasks are numbered in the order of their sizes here.
    pub(crate) fn new(
        ptx_bytes: impl Iterator<Item = u64>,
        memory_bytes: u64,
        progress: &'a Progress,
    ) -> Self {
        let task = |(number, ptx_bytes): (usize, u64)| Task {
            number,
            ptx_bytes,
            memory_bytes: MEMORY_PER_COMPILATION + ptx_bytes * MEMORY_PER_PTX_BYTE,
        };
        let mut waiting: Vec<Task> = ptx_bytes.enumerate().map(task).collect();
        waiting.sort_by_key(|task| task.ptx_bytes);
        let state = Mutex::new(State { waiting, ..State::default() });
        Self { state, changed: Condvar::new(), memory_bytes, progress }
    }

    /// Waits for room. What fits nowhere runs alone.
    pub(crate) fn take(&self) -> Option<Turn<'_>> {
        let mut state = lock(&self.state);
        while !state.waiting.is_empty() {
            let fits = |task: &Task| {
                state.running == 0
                    || state.used_bytes + u128::from(task.memory_bytes) < self.memory_bytes.into()
            };
            if let Some(position) = state.waiting.iter().rposition(fits) {
                let task = state.waiting.remove(position);
                state.running += 1;
                state.used_bytes += u128::from(task.memory_bytes);
                return Some(Turn { queue: self, task, is_put_back: false });
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }

    pub(crate) fn abandon(&self) {
        lock(&self.state).waiting.clear();
        self.changed.notify_all();
    }
}

impl Turn<'_> {
    pub(crate) fn number(&self) -> usize {
        self.task.number
    }

    /// For a compiler that was killed, as happens for lack of memory. False if it had that chance.
    pub(crate) fn retry_alone(&mut self) -> bool {
        self.is_put_back = self.task.memory_bytes != u64::MAX;
        if self.is_put_back {
            lock(&self.queue.state).waiting.insert(0, Task { memory_bytes: u64::MAX, ..self.task });
        }
        self.is_put_back
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if !self.is_put_back {
            self.queue.progress.modules_done.fetch_add(1, Relaxed);
            self.queue.progress.ptx_bytes_done.fetch_add(self.task.ptx_bytes, Relaxed);
        }
        let mut state = lock(&self.queue.state);
        state.running -= 1;
        state.used_bytes -= u128::from(self.task.memory_bytes);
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
        assert_eq!([first.number(), second.number()], [1, 0]);
        drop(first);
        assert_eq!(queue.take().unwrap().number(), 2);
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
