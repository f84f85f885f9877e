//! The GPU's streams, events and libraries.
#![allow(unsafe_code, reason = "the shared buffers are pinned")]

use std::path::PathBuf;

use gpuwhy_blas_core::Call;
use gpuwhy_blas_core::board::{BUFFER_BYTES, BUFFERS, Board};
use gpuwhy_cuda::{Context, Direction, Event, Stream};

use crate::kernels::{Blas, Memory, Solver};
use crate::schedule::{Kernel, LANES};
use crate::{Failure, Named, libraries};

pub(crate) struct Device<'a> {
    pub context: &'a Context<'a>,
    pub board: &'a Board,
    /// By `Direction`.
    pub copy_streams: [Stream; 2],
    pub seat_events: Vec<Event>,
    lanes: [Stream; LANES],
    kernel_events: Vec<Event>,
    pub blas: Blas,
    /// Loaded when it is first needed.
    solver: Option<Result<Solver, Failure>>,
}

impl<'a> Device<'a> {
    pub(crate) fn new(
        context: &'a Context<'a>,
        board: &'a Board,
        cublas_files: &[PathBuf],
        driver_major: u32,
    ) -> Result<Self, Failure> {
        let stream = || context.stream().named("cuStreamCreate");
        let lanes = [stream()?, stream()?];
        let blas = Blas::new(libraries::cublas(cublas_files, driver_major)?, &lanes)?;
        let first = board.buffer(0).ok_or("there are no buffers".to_owned())?;
        // SAFETY: the buffers lie end to end in the board, which outlives all work on the device.
        unsafe { context.pin(first, BUFFERS * BUFFER_BYTES) }.named("cuMemHostRegister")?;
        let events = (0..BUFFERS).map(|_| context.event().named("cuEventCreate"));
        Ok(Self {
            context,
            board,
            copy_streams: [stream()?, stream()?],
            seat_events: events.collect::<Result<_, _>>()?,
            lanes,
            kernel_events: Vec::new(),
            blas,
            solver: None,
        })
    }

    pub(crate) fn solver(&mut self) -> Result<&mut Solver, Failure> {
        let solver = self.solver.get_or_insert_with(|| Solver::new(&self.blas, self.lanes[0]));
        solver.as_mut().map_err(|reason| reason.clone())
    }

    pub(crate) fn launch(
        &mut self,
        number: usize,
        kernel: &Kernel,
        memory: &Memory,
    ) -> Result<(), Failure> {
        match kernel.op.call.routine.family.is_lapack() {
            true => self.solver()?.launch(&kernel.op, memory),
            false => self.blas.launch(&kernel.op, kernel.lane, memory),
        }?;
        if number == self.kernel_events.len() {
            self.kernel_events.push(self.context.event().named("cuEventCreate")?);
        }
        let (event, stream) = (self.kernel_events[number], self.lanes[kernel.lane]);
        self.context.record(event, stream).named("cuEventRecord")
    }

    pub(crate) fn has_computed(&self, number: usize) -> Result<bool, Failure> {
        self.context.has_passed(self.kernel_events[number]).named("a kernel")
    }

    pub(crate) fn exchange(
        &self,
        numbers: &mut [u8],
        address: usize,
        direction: Direction,
    ) -> Result<(), Failure> {
        self.context.exchange(numbers, address as u64, direction, self.lanes[0]).named("cuMemcpy")
    }

    pub(crate) fn info(&self, memory: &Memory) -> Result<i32, Failure> {
        let mut word = [0; 4];
        self.exchange(&mut word, memory.info, Direction::ToHost)?;
        Ok(i32::from_ne_bytes(word))
    }

    /// LAPACK's callers index with them unchecked.
    pub(crate) fn pivots(&self, call: &Call, memory: &Memory) -> Result<Vec<i64>, Failure> {
        let mut pivots = vec![[0; 8]; call.k];
        self.exchange(pivots.as_flattened_mut(), memory.pivots, Direction::ToHost)?;
        let pivots: Vec<i64> = pivots.into_iter().map(i64::from_ne_bytes).collect();
        match pivots.iter().all(|row| (1..=call.m as i64).contains(row)) {
            true => Ok(pivots),
            false => Err("cuSOLVER chose a pivot outside the matrix".to_owned()),
        }
    }
}
