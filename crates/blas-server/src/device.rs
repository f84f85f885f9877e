//! The GPU's streams, events and libraries.
#![allow(unsafe_code, reason = "the shared buffers are pinned")]

use gpuwhy_blas_core::Call;
use gpuwhy_blas_core::queue::{BUFFER_BYTES, BUFFERS, SharedQueue};
use gpuwhy_cuda::{Context, Direction, Event, Stream};

use crate::kernels::{Blas, Memory, Solver};
use crate::schedule::Kernel;
use crate::{Check, Result};

pub(crate) struct Device<'a> {
    pub(crate) context: &'a Context<'a>,
    pub(crate) queue: &'a SharedQueue,
    /// Indexed by `Direction`.
    pub(crate) copy_streams: [Stream; 2],
    /// For each staging buffer, recorded after its latest copy.
    pub(crate) slot_events: Vec<Event>,
    /// For each kernel of the current pass, recorded after it.
    kernel_events: Vec<Event>,
    pub(crate) blas: Blas,
    /// Loaded when it is first needed.
    solver: Option<Result<Solver>>,
}

impl<'a> Device<'a> {
    pub(crate) fn new(context: &'a Context, queue: &'a SharedQueue, blas: Blas) -> Result<Self> {
        let first = queue.buffer(0).ok_or("there are no buffers".to_owned())?;
        // SAFETY: the buffers are contiguous, and the queue outlives all work on the device.
        unsafe { context.pin(first, BUFFERS * BUFFER_BYTES) }.check("cuMemHostRegister")?;
        let stream = || context.stream().check("cuStreamCreate");
        let event = |_| context.event().check("cuEventCreate");
        let (copy_streams, kernel_events) = ([stream()?, stream()?], Vec::new());
        let slot_events = (0..BUFFERS).map(event).collect::<Result<_>>()?;
        Ok(Self { context, queue, copy_streams, slot_events, kernel_events, blas, solver: None })
    }

    pub(crate) fn solver(&mut self) -> Result<&mut Solver> {
        let solver = self.solver.get_or_insert_with(|| Solver::new(&self.blas));
        solver.as_mut().map_err(|reason| reason.clone())
    }

    pub(crate) fn launch(&mut self, number: usize, kernel: &Kernel, memory: &Memory) -> Result<()> {
        match kernel.op.call.routine.family.is_lapack() {
            true => self.solver()?.launch(&kernel.op, memory),
            false => self.blas.launch(&kernel.op, kernel.stream, memory),
        }?;
        if number == self.kernel_events.len() {
            self.kernel_events.push(self.context.event().check("cuEventCreate")?);
        }
        let (event, stream) = (self.kernel_events[number], self.blas.streams[kernel.stream]);
        self.context.record(event, stream).check("cuEventRecord")
    }

    pub(crate) fn has_computed(&self, number: usize) -> Result<bool> {
        self.context.is_complete(self.kernel_events[number]).check("a kernel")
    }

    pub(crate) fn copy_sync(
        &self,
        bytes: &mut [u8],
        address: usize,
        direction: Direction,
    ) -> Result<()> {
        let stream = self.blas.streams[0];
        self.context.copy_and_wait(bytes, address as u64, direction, stream).check("cuMemcpy")
    }

    /// LAPACK's `info`, as the last cuSOLVER call left it.
    pub(crate) fn info(&self, memory: &Memory) -> Result<i32> {
        let mut word = [0; 4];
        self.copy_sync(&mut word, memory.info, Direction::ToHost)?;
        Ok(i32::from_ne_bytes(word))
    }

    /// Validates the pivots, because LAPACK's callers use them as indices without checking.
    pub(crate) fn pivots(&self, call: &Call, memory: &Memory) -> Result<Vec<i64>> {
        let mut pivots = vec![[0; 8]; call.k];
        self.copy_sync(pivots.as_flattened_mut(), memory.pivots, Direction::ToHost)?;
        let pivots: Vec<i64> = pivots.into_iter().map(i64::from_ne_bytes).collect();
        match pivots.iter().all(|row| (1..=call.m as i64).contains(row)) {
            true => Ok(pivots),
            false => Err("cuSOLVER chose a pivot outside the matrix".to_owned()),
        }
    }
}
