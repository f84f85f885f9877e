//! Runs one pass's schedule. A single thread makes all CUDA calls and blocks in none of them: it
//! polls what the program's threads and the GPU have finished, and gives each its next work.
#![allow(unsafe_code, reason = "the GPU copies to and from the shared buffers")]

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use gpuwhy_blas_core::Family;
use gpuwhy_blas_core::backoff::try_yield;
use gpuwhy_blas_core::queue::{Action, BUFFERS, Block, SLOTS, SharedQueue, Waiter};
use gpuwhy_cuda::{Direction, Rows};

use crate::device::Device;
use crate::kernels::Memory;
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
    fn new(slots: std::ops::Range<usize>, tasks: usize) -> Self {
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

    fn end(&mut self, (slot, task): Job) {
        self.free.push(slot);
        self.is_finished[task] = true;
        self.finished += self.is_finished[self.finished..].iter().take_while(|is| **is).count();
    }
}

pub(crate) struct Pipeline<'a, 'b> {
    device: &'a mut Device<'b>,
    schedule: &'a Schedule,
    /// Its views map the schedule's blocks to the program's matrices.
    pass: &'a Op,
    memory: &'a Memory,
    /// The routine works in place, so a block is backed up before it is overwritten.
    saves_first: bool,
    up: Slots,
    down: Slots,
    saves: Slots,
    /// How many kernels have been launched, and how many have finished.
    launched: usize,
    computed: usize,
    pivots: Vec<i64>,
    /// The progress made in this round of the loop, and the pieces posted in it.
    steps: usize,
    new_tasks: u32,
}

impl<'a, 'b> Pipeline<'a, 'b> {
    pub(crate) fn new(
        device: &'a mut Device<'b>,
        schedule: &'a Schedule,
        (pass, memory): (&'a Op, &'a Memory),
        saves_first: bool,
    ) -> Self {
        let downloads = schedule.downloads.len();
        Self {
            up: Slots::new(0..BUFFERS / 2, schedule.uploads.len()),
            down: Slots::new(BUFFERS / 2..BUFFERS, downloads),
            saves: Slots::new(BUFFERS..SLOTS, downloads),
            device,
            schedule,
            pass,
            memory,
            saves_first,
            launched: 0,
            computed: 0,
            pivots: Vec::new(),
            steps: 0,
            new_tasks: 0,
        }
    }

    /// Returns a factorisation's pivots, or `None` if it met a singular or indefinite matrix.
    pub(crate) fn run(mut self) -> Result<Option<Vec<i64>>> {
        let mut last_step = Instant::now();
        while self.down.finished < self.schedule.downloads.len()
            || self.computed < self.schedule.kernels.len()
            || self.up.finished < self.schedule.uploads.len()
        {
            self.steps = 0;
            self.upload()?;
            self.save();
            self.download()?;
            if self.new_tasks > 0 {
                self.device.queue.wake(std::mem::take(&mut self.new_tasks), Waiter::ANY);
            }
            if !self.compute()? {
                return self.abandon().map(|()| None);
            }
            match self.steps {
                0 if last_step.elapsed() > SPIN => std::thread::sleep(SLEEP),
                0 if !try_yield() => std::thread::sleep(SHORT_SLEEP),
                0 => {}
                _ => last_step = Instant::now(),
            }
        }
        Ok(Some(self.pivots))
    }

    fn upload(&mut self) -> Result<()> {
        let queue = self.device.queue;
        while let Some(job @ (slot, task)) = self.up.take_done(queue) {
            self.copy(slot, &self.schedule.uploads[task], Direction::ToDevice)?;
            self.up.copying.push_back(job);
        }
        while let Some(job) = self.copied(Direction::ToDevice)? {
            self.up.end(job);
        }
        while let Some(job @ (slot, task)) = self.up.begin(self.schedule.uploads.len()) {
            self.post(slot, Action::Pack, &self.schedule.uploads[task]);
            self.up.posted.push(job);
        }
        Ok(())
    }

    /// A block is saved only when its download is near or all uploads have begun. So saving uses
    /// time in which the threads would otherwise wait for the GPU.
    fn save(&mut self) {
        let (queue, downloads) = (self.device.queue, &self.schedule.downloads);
        let limit = match self.up.next == self.schedule.uploads.len() {
            _ if !self.saves_first => return,
            true => downloads.len(),
            false => downloads.partition_point(|(_, kernels)| *kernels <= self.launched),
        };
        while let Some(job @ (slot, task)) = self.saves.begin(limit) {
            self.post(slot, Action::Save, &downloads[task].0);
            self.saves.posted.push(job);
        }
        while let Some(job) = self.saves.take_done(queue) {
            self.saves.end(job);
        }
    }

    fn download(&mut self) -> Result<()> {
        let (queue, downloads) = (self.device.queue, &self.schedule.downloads);
        while let Some(job @ (slot, task)) = self.copied(Direction::ToHost)? {
            self.post(slot, Action::Unpack, &downloads[task].0);
            self.down.posted.push(job);
        }
        while let Some(job) = self.down.take_done(queue) {
            self.down.end(job);
        }
        let ready = downloads.partition_point(|(_, kernels)| *kernels <= self.computed);
        let saved = if self.saves_first { self.saves.finished } else { ready };
        while let Some(job @ (slot, task)) = self.down.begin(ready.min(saved)) {
            self.copy(slot, &downloads[task].0, Direction::ToHost)?;
            self.down.copying.push_back(job);
        }
        Ok(())
    }

    /// Returns false if a factorisation has failed.
    fn compute(&mut self) -> Result<bool> {
        let kernels = &self.schedule.kernels;
        while self.computed < self.launched && self.device.has_computed(self.computed)? {
            let call = &kernels[self.computed].op.call;
            if call.routine.family.is_lapack() && self.device.info(self.memory)? != 0 {
                return Ok(false);
            }
            if call.routine.family == Family::Getrf {
                self.pivots = self.device.pivots(call, self.memory)?;
            }
            (self.computed, self.steps) = (self.computed + 1, self.steps + 1);
        }
        let next = kernels.get(self.launched).filter(|next| {
            let may_overlap = !next.op.call.routine.family.is_lapack();
            next.uploads <= self.up.finished && (may_overlap || self.computed == self.launched)
        });
        if let Some(kernel) = next {
            self.device.launch(self.launched, kernel, self.memory)?;
            (self.launched, self.steps) = (self.launched + 1, self.steps + 1);
        }
        Ok(true)
    }

    /// Waits for all posted tasks and GPU work, so that the next call starts clean.
    fn abandon(&self) -> Result<()> {
        let posted = [&self.up, &self.down, &self.saves].into_iter().flat_map(|kind| &kind.posted);
        for (slot, _) in posted {
            while !self.device.queue.is_done(*slot) {
                std::thread::sleep(SLEEP);
            }
        }
        self.device.context.synchronize().check("cuCtxSynchronize")
    }

    fn post(&mut self, slot: usize, action: Action, block: &Block) {
        let in_program = self.pass.views[block.matrix].block(&block.rows, &block.columns);
        let piece_elements = self.schedule.sizes.piece_elements;
        let pieces = self.device.queue.post(slot, action, &in_program, piece_elements);
        (self.new_tasks, self.steps) = (self.new_tasks + pieces as u32, self.steps + 1);
    }

    fn copy(&mut self, slot: usize, block: &Block, direction: Direction) -> Result<()> {
        let (Block { matrix, rows, columns }, device) = (block, &self.device);
        let element = self.pass.call.routine.scalar.bytes();
        let corner = View { matrix: *matrix, row: rows.start, column: columns.start };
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
