//! Drives one pass. One thread makes every call into CUDA and never waits in one: it looks at what
//! the program's threads and the GPU have finished, and hands each its next piece.
#![allow(unsafe_code, reason = "the GPU copies to and from the shared buffers")]

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use gpuwhy_blas_core::Family;
use gpuwhy_blas_core::board::{Action, BUFFERS, Block, Listener, SEATS};
use gpuwhy_blas_core::courtesy::try_yield;
use gpuwhy_cuda::{Direction, Runs};

use crate::device::Device;
use crate::kernels::Memory;
use crate::op::Op;
use crate::schedule::Schedule;
use crate::{Failure, Named};

/// A long kernel, or a suspended program, is not worth a whole core.
const SPIN: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(500);
const SHORT_NAP: Duration = Duration::from_micros(10);

/// A seat, and the number of its upload or download.
type Job = (usize, usize);

/// Which of a list's items are finished, and how many at its start.
struct Progress {
    is_finished: Vec<bool>,
    leading: usize,
}

impl Progress {
    fn new(items: usize) -> Self {
        Self { is_finished: vec![false; items], leading: 0 }
    }

    fn finish(&mut self, item: usize) {
        self.is_finished[item] = true;
        self.leading += self.is_finished[self.leading..].iter().take_while(|is| **is).count();
    }
}

/// The seats of one kind of task, and the tasks that the program's threads have.
struct Seats {
    free: Vec<usize>,
    posted: Vec<Job>,
    /// With the GPU, in the order of their stream.
    copying: VecDeque<Job>,
    next: usize,
    progress: Progress,
}

impl Seats {
    fn new(seats: std::ops::Range<usize>, items: usize) -> Self {
        let (free, progress) = (seats.rev().collect(), Progress::new(items));
        Self { free, posted: Vec::new(), copying: VecDeque::new(), next: 0, progress }
    }

    /// The next item and a seat for it, if it is below `limit`.
    fn begin(&mut self, limit: usize) -> Option<Job> {
        let seat = self.free.pop_if(|_| self.next < limit)?;
        self.next += 1;
        Some((seat, self.next - 1))
    }

    fn end(&mut self, (seat, item): Job) {
        self.free.push(seat);
        self.progress.finish(item);
    }
}

pub(crate) struct Pipeline<'a, 'b> {
    device: &'a mut Device<'b>,
    schedule: &'a Schedule,
    /// Its views say where the windows lie in the program's matrices.
    pass: &'a Op,
    memory: &'a Memory,
    saves_first: bool,
    up: Seats,
    down: Seats,
    saves: Seats,
    launched: usize,
    computed: usize,
    pivots: Vec<i64>,
    /// In this round.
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
            up: Seats::new(0..BUFFERS / 2, schedule.uploads.len()),
            down: Seats::new(BUFFERS / 2..BUFFERS, downloads),
            saves: Seats::new(BUFFERS..SEATS, downloads),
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
    pub(crate) fn run(mut self) -> Result<Option<Vec<i64>>, Failure> {
        let mut last_step = Instant::now();
        while self.down.progress.leading < self.schedule.downloads.len()
            || self.computed < self.schedule.kernels.len()
            || self.up.progress.leading < self.schedule.uploads.len()
        {
            self.steps = 0;
            self.upload()?;
            self.save();
            self.download()?;
            if self.new_tasks > 0 {
                self.device.board.ring(std::mem::take(&mut self.new_tasks), Listener::Anyone);
            }
            if !self.compute()? {
                return self.abandon().map(|()| None);
            }
            match self.steps {
                0 if last_step.elapsed() > SPIN => std::thread::sleep(NAP),
                0 if !try_yield() => std::thread::sleep(SHORT_NAP),
                0 => {}
                _ => last_step = Instant::now(),
            }
        }
        Ok(Some(self.pivots))
    }

    fn upload(&mut self) -> Result<(), Failure> {
        let board = self.device.board;
        while let Some(at) = self.up.posted.iter().position(|(seat, _)| board.is_done(*seat)) {
            let job = self.up.posted.remove(at);
            self.copy(job.0, &self.schedule.uploads[job.1], Direction::ToDevice)?;
            self.up.copying.push_back(job);
        }
        while let Some(job) = self.copied(Direction::ToDevice)? {
            self.up.end(job);
        }
        while let Some(job) = self.up.begin(self.schedule.uploads.len()) {
            self.post(job.0, Action::Fill, &self.schedule.uploads[job.1]);
            self.up.posted.push(job);
        }
        Ok(())
    }

    /// Saving waits until a download needs it or all uploads are under way, so that it uses the
    /// time in which the threads would wait for the GPU.
    fn save(&mut self) {
        let (board, downloads) = (self.device.board, &self.schedule.downloads);
        let limit = match self.up.next == self.schedule.uploads.len() {
            _ if !self.saves_first => return,
            true => downloads.len(),
            false => downloads.partition_point(|(_, kernels)| *kernels <= self.launched),
        };
        while let Some(job) = self.saves.begin(limit) {
            self.post(job.0, Action::Save, &downloads[job.1].0);
            self.saves.posted.push(job);
        }
        while let Some(at) = self.saves.posted.iter().position(|(seat, _)| board.is_done(*seat)) {
            let job = self.saves.posted.remove(at);
            self.saves.end(job);
        }
    }

    fn download(&mut self) -> Result<(), Failure> {
        let (board, downloads) = (self.device.board, &self.schedule.downloads);
        while let Some(job) = self.copied(Direction::ToHost)? {
            self.post(job.0, Action::Drain, &downloads[job.1].0);
            self.down.posted.push(job);
        }
        while let Some(at) = self.down.posted.iter().position(|(seat, _)| board.is_done(*seat)) {
            let job = self.down.posted.remove(at);
            self.down.end(job);
        }
        let ready = downloads.partition_point(|(_, kernels)| *kernels <= self.computed);
        let saved = if self.saves_first { self.saves.progress.leading } else { ready };
        while let Some(job) = self.down.begin(ready.min(saved)) {
            self.copy(job.0, &downloads[job.1].0, Direction::ToHost)?;
            self.down.copying.push_back(job);
        }
        Ok(())
    }

    /// Returns whether the matrix could be factorised so far.
    fn compute(&mut self) -> Result<bool, Failure> {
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
            next.uploads <= self.up.progress.leading
                && (may_overlap || self.computed == self.launched)
        });
        if let Some(kernel) = next {
            self.device.launch(self.launched, kernel, self.memory)?;
            (self.launched, self.steps) = (self.launched + 1, self.steps + 1);
        }
        Ok(true)
    }

    /// Leaves no task on the board and no copy under way, for the next call.
    fn abandon(&self) -> Result<(), Failure> {
        let posted = [&self.up, &self.down, &self.saves].into_iter().flat_map(|own| &own.posted);
        for (seat, _) in posted {
            while !self.device.board.is_done(*seat) {
                std::thread::sleep(NAP);
            }
        }
        self.device.context.wait_for_all().named("cuCtxSynchronize")
    }

    fn post(&mut self, seat: usize, action: Action, block: &Block) {
        let in_program = self.pass.views[block.matrix].block(&block.rows, &block.columns);
        let pieces =
            self.device.board.post(seat, action, &in_program, self.schedule.grain.piece_elements);
        (self.new_tasks, self.steps) = (self.new_tasks + pieces as u32, self.steps + 1);
    }

    fn copy(&mut self, seat: usize, block: &Block, direction: Direction) -> Result<(), Failure> {
        let (Block { matrix, rows, columns }, device) = (block, &self.device);
        let element = self.pass.call.routine.scalar.bytes();
        let runs = Runs {
            host: device.board.buffer(seat).ok_or("a copy has no buffer".to_owned())?,
            device: self.memory.address(*matrix, rows.start, columns.start, element) as u64,
            pitch: self.memory.windows[*matrix].stride * element,
            bytes: rows.len() * element,
            count: columns.len(),
        };
        let stream = device.copy_streams[direction as usize];
        self.steps += 1;
        // SAFETY: a chunk fits in a buffer, and the seat is not posted until its event has passed.
        unsafe { device.context.copy(&runs, direction, stream) }.named("cuMemcpyAsync")?;
        device.context.record(device.seat_events[seat], stream).named("cuEventRecord")
    }

    fn copied(&mut self, direction: Direction) -> Result<Option<Job>, Failure> {
        let seats = if direction == Direction::ToDevice { &mut self.up } else { &mut self.down };
        let Some((seat, _)) = seats.copying.front() else { return Ok(None) };
        let event = self.device.seat_events[*seat];
        let has_passed = self.device.context.has_passed(event).named("a copy")?;
        Ok(seats.copying.pop_front_if(|_| has_passed))
    }
}
