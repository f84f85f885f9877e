//! Runs one pass's schedule. A single thread makes all CUDA calls and blocks in none of them: it
//! polls what the program's threads and the GPU have finished, and gives each its next work.
#![allow(unsafe_code, reason = "the GPU copies to and from the shared buffers")]

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use gpuwhy_blas_core::backoff::try_yield;
use gpuwhy_blas_core::queue::{Action, BUFFERS, Block, SLOTS, SharedQueue, Waiter};
use gpuwhy_cuda::{Direction, Rows};

use crate::device::Device;
use crate::memory::Memory;
use crate::op::{Op, View};
use crate::schedule::Schedule;
use crate::{Check, Result};

/// After this long without progress, as in a long kernel, the loop sleeps between polls.
const SPIN: Duration = Duration::from_millis(50);
const SLEEP: Duration = Duration::from_micros(500);
const SHORT_SLEEP: Duration = Duration::from_micros(10);

/// A slot, and the index of the upload or download that occupies it.
type Job = (usize, usize);

/// The slots for one kind of task (upload, download or save), and the state of those tasks.
#[derive(Default)]
struct Slots {
    free: Vec<usize>,
    /// With the program's threads.
    posted: Vec<Job>,
    /// With the GPU, in stream order.
    copying: VecDeque<Job>,
    /// The first task that has not begun.
    next: usize,
    is_finished: Vec<bool>,
    /// All tasks before this one are finished.
    finished: usize,
}

impl Slots {
    fn new(slots: Range<usize>, tasks: usize) -> Self {
        Self { free: slots.rev().collect(), is_finished: vec![false; tasks], ..Self::default() }
    }

    /// Gives the next task a slot, if one is free and the task's index is below `limit`.
    fn begin(&mut self, limit: usize) -> Option<Job> {
        let slot = self.free.pop_if(|_| self.next < limit)?;
        self.next += 1;
        Some((slot, self.next - 1))
    }

    /// Removes a posted job that the program's threads have completed.
    fn take_done(&mut self, queue: &SharedQueue) -> Option<Job> {
        let index = self.posted.iter().position(|(slot, _)| queue.is_done(*slot))?;
        Some(self.posted.remove(index))
    }

    fn is_over(&self) -> bool {
        self.finished == self.is_finished.len()
    }

    fn end(&mut self, (slot, task): Job) {
        self.free.push(slot);
        self.is_finished[task] = true;
        self.finished += self.is_finished[self.finished..].iter().take_while(|is| **is).count();
    }
}

/// Which of the GPUs that share the slots this is, and how many they are.
#[derive(Clone, Copy)]
pub(crate) struct Lane(pub(crate) usize, pub(crate) usize);

impl Lane {
    pub(crate) const ONLY: Self = Self(0, 1);

    fn part(self, slots: Range<usize>) -> Range<usize> {
        let [start, end] = [self.0, self.0 + 1].map(|at| slots.start + slots.len() * at / self.1);
        start..end
    }
}

pub(crate) struct Pipeline<'a, 'b> {
    device: &'a Device<'b>,
    schedule: Schedule,
    /// Its views map the schedule's blocks to the program's matrices.
    pass: &'a Op,
    memory: &'a Memory,
    up: Slots,
    down: Slots,
    /// If the routine works in place, a block is backed up before it is overwritten.
    saves: Slots,
    /// How many kernels have been launched, and how many have finished.
    launched: usize,
    computed: usize,
    /// The progress made in this round of the loop, and the pieces posted in it.
    steps: usize,
    new_tasks: u32,
}

impl<'a, 'b> Pipeline<'a, 'b> {
    pub(crate) fn new(
        (device, lane): (&'a Device<'b>, Lane),
        schedule: Schedule,
        (pass, memory): (&'a Op, &'a Memory),
        saves_first: bool,
    ) -> Self {
        let downloads = schedule.downloads.len();
        Self {
            up: Slots::new(lane.part(0..BUFFERS / 2), schedule.uploads.len()),
            down: Slots::new(lane.part(BUFFERS / 2..BUFFERS), downloads),
            saves: Slots::new(lane.part(BUFFERS..SLOTS), if saves_first { downloads } else { 0 }),
            device,
            schedule,
            pass,
            memory,
            launched: 0,
            computed: 0,
            steps: 0,
            new_tasks: 0,
        }
    }

    pub(crate) fn run(mut self) -> Result<()> {
        let mut last_step = Instant::now();
        while !(self.up.is_over() && self.down.is_over())
            || self.computed < self.schedule.kernels.len()
        {
            self.upload()?;
            self.save();
            self.download()?;
            self.wake();
            self.compute()?;
            self.pause(&mut last_step);
        }
        Ok(())
    }

    /// Only the uploads. The backups go on while the caller computes.
    pub(crate) fn run_uploads(&mut self) -> Result<()> {
        let mut last_step = Instant::now();
        while !self.up.is_over() {
            self.upload()?;
            self.save();
            self.wake();
            self.pause(&mut last_step);
        }
        Ok(())
    }

    /// For results that replace no input, and are ready.
    pub(crate) fn add_downloads(&mut self, blocks: Vec<Block>) {
        self.schedule.downloads.extend(blocks.into_iter().map(|block| (block, 0)));
        self.down.is_finished.resize(self.schedule.downloads.len(), false);
    }

    fn wake(&mut self) {
        if self.new_tasks > 0 {
            self.device.queue.wake(std::mem::take(&mut self.new_tasks), Waiter::ANY);
        }
    }

    fn pause(&mut self, last_step: &mut Instant) {
        match std::mem::take(&mut self.steps) {
            0 if last_step.elapsed() > SPIN => std::thread::sleep(SLEEP),
            0 if !try_yield() => std::thread::sleep(SHORT_SLEEP),
            0 => {}
            _ => *last_step = Instant::now(),
        }
    }

    fn upload(&mut self) -> Result<()> {
        let queue = self.device.queue;
        while let Some(job @ (slot, task)) = self.up.take_done(queue) {
            self.copy(slot, self.schedule.uploads[task].clone(), Direction::ToDevice)?;
            self.up.copying.push_back(job);
        }
        while let Some(job) = self.copied(Direction::ToDevice)? {
            self.up.end(job);
        }
        while let Some(job @ (slot, task)) = self.up.begin(self.schedule.uploads.len()) {
            self.post(slot, Action::Pack, self.schedule.uploads[task].clone());
            self.up.posted.push(job);
        }
        Ok(())
    }

    /// A block is saved only when its download is near or all uploads have begun. So saving uses
    /// time in which the threads would otherwise wait for the GPU.
    fn save(&mut self) {
        let (queue, downloads) = (self.device.queue, &self.schedule.downloads);
        let limit = match self.up.next == self.schedule.uploads.len() {
            _ if self.saves.is_over() => return,
            true => self.saves.is_finished.len(),
            // No download is near before anything is computed.
            false if self.launched == 0 => return,
            false => downloads.partition_point(|(_, kernels)| *kernels <= self.launched),
        };
        while let Some(job @ (slot, task)) = self.saves.begin(limit) {
            self.post(slot, Action::Save, self.schedule.downloads[task].0.clone());
            self.saves.posted.push(job);
        }
        while let Some(job) = self.saves.take_done(queue) {
            self.saves.end(job);
        }
    }

    fn download(&mut self) -> Result<()> {
        let queue = self.device.queue;
        while let Some(job @ (slot, task)) = self.copied(Direction::ToHost)? {
            self.post(slot, Action::Unpack, self.schedule.downloads[task].0.clone());
            self.down.posted.push(job);
        }
        while let Some(job) = self.down.take_done(queue) {
            self.down.end(job);
        }
        let ready =
            self.schedule.downloads.partition_point(|(_, kernels)| *kernels <= self.computed);
        let saved = if self.saves.is_over() { ready } else { self.saves.finished };
        while let Some(job @ (slot, task)) = self.down.begin(ready.min(saved)) {
            self.copy(slot, self.schedule.downloads[task].0.clone(), Direction::ToHost)?;
            self.down.copying.push_back(job);
        }
        Ok(())
    }

    fn compute(&mut self) -> Result<()> {
        while self.computed < self.launched && self.device.has_computed(self.computed)? {
            (self.computed, self.steps) = (self.computed + 1, self.steps + 1);
        }
        let next = self.schedule.kernels.get(self.launched);
        if let Some(kernel) = next.filter(|next| next.uploads <= self.up.finished) {
            self.device.launch(self.launched, kernel, self.memory)?;
            (self.launched, self.steps) = (self.launched + 1, self.steps + 1);
        }
        Ok(())
    }

    /// Waits for all posted tasks and GPU work, so that the next call starts clean.
    pub(crate) fn abandon(self) -> Result<()> {
        let posted = [&self.up, &self.down, &self.saves].into_iter().flat_map(|kind| &kind.posted);
        for (slot, _) in posted {
            while !self.device.queue.is_done(*slot) {
                std::thread::sleep(SLEEP);
            }
        }
        self.device.context.synchronize().check("cuCtxSynchronize")
    }

    fn post(&mut self, slot: usize, action: Action, block: Block) {
        let in_program = self.pass.in_program(&block);
        let piece_elements = self.schedule.sizes.piece_elements;
        let pieces = self.device.queue.post(slot, action, &in_program, piece_elements);
        (self.new_tasks, self.steps) = (self.new_tasks + pieces as u32, self.steps + 1);
    }

    fn copy(&mut self, slot: usize, block: Block, direction: Direction) -> Result<()> {
        let (Block { matrix, rows, columns }, device) = (block, self.device);
        let element = self.pass.call.element_bytes(matrix);
        let corner = View { matrix, row: rows.start, column: columns.start };
        let [address, stride] = self.memory.locate(corner, element);
        let rows = Rows {
            host: device.queue.buffer(slot).ok_or("a copy has no buffer".to_owned())?,
            device: address as u64,
            pitch: stride * element,
            bytes: rows.len() * element,
            count: columns.len(),
        };
        let stream = device.copy_streams[direction as usize];
        self.steps += 1;
        // SAFETY: a chunk fits in a buffer, and the slot is not posted until its event has passed.
        unsafe { device.context.copy(&rows, direction, stream) }.check("cuMemcpyAsync")?;
        device.context.record(device.slot_events[slot], stream).check("cuEventRecord")
    }

    /// The oldest job that the GPU is copying in that direction, if it has finished.
    fn copied(&mut self, direction: Direction) -> Result<Option<Job>> {
        let slots = if direction == Direction::ToDevice { &mut self.up } else { &mut self.down };
        let Some((slot, _)) = slots.copying.front() else { return Ok(None) };
        let event = self.device.slot_events[*slot];
        let is_complete = self.device.context.is_complete(event).check("a copy")?;
        Ok(slots.copying.pop_front_if(|_| is_complete))
    }
}
