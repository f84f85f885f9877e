//! One GPU's streams, events, handles and memory.
#![allow(unsafe_code, reason = "the buffers are pinned, and cuBLAS takes addresses on the device")]

use std::cell::{OnceCell, RefCell};

use gpuwhy_blas_core::cublas;
use gpuwhy_blas_core::queue::{BUFFER_BYTES, BUFFERS, SharedQueue};
use gpuwhy_cuda::{Context, Create, Event, MathLibrary, Stream};

use crate::libraries::Libraries;
use crate::memory::{Arena, Memory};
use crate::schedule::{COMPUTE_STREAMS, Kernel};
use crate::{Check, Result};

pub(crate) struct Device<'a> {
    pub(crate) number: u32,
    pub(crate) context: &'a Context<'a>,
    pub(crate) queue: &'a SharedQueue,
    pub(crate) libraries: &'a Libraries,
    pub(crate) arena: RefCell<Arena<'a>>,
    /// Indexed by `Direction`.
    pub(crate) copy_streams: [Stream; 2],
    /// Each with its cuBLAS handle. LAPACK uses only the first.
    pub(crate) compute_streams: Vec<(Stream, usize)>,
    /// For each staging buffer, recorded after its latest copy.
    pub(crate) slot_events: Vec<Event>,
    /// For each kernel of the current pass, recorded after it.
    kernel_events: RefCell<Vec<Event>>,
    solver: OnceCell<Result<Solver<'a>>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Solver<'a> {
    pub(crate) library: &'a MathLibrary,
    pub(crate) handle: usize,
    pub(crate) parameters: usize,
}

/// For all GPUs.
pub(crate) fn pin(context: &Context, queue: &SharedQueue) -> Result<()> {
    let first = queue.buffer(0).ok_or("there are no buffers".to_owned())?;
    // SAFETY: the buffers are contiguous, and the queue outlives all work on the device.
    unsafe { context.pin(first, BUFFERS * BUFFER_BYTES) }.check("cuMemHostRegister")
}

/// A handle's default mode computes in the full precision of the type.
fn create(library: &MathLibrary, what: Create, set_stream: &str, stream: Stream) -> Result<usize> {
    let handle = library.create(what).check(what.into())?;
    // SAFETY: both handles are live.
    unsafe { library.call(set_stream, &[handle, stream.address()]) }.check(set_stream)?;
    Ok(handle)
}

impl<'a> Device<'a> {
    /// Its context must be the current one.
    pub(crate) fn new(
        number: u32,
        context: &'a Context,
        queue: &'a SharedQueue,
        libraries: &'a Libraries,
    ) -> Result<Self> {
        let stream = || context.stream().check("cuStreamCreate");
        let event = |_| context.event().check("cuEventCreate");
        let with_handle = |_| {
            let stream = stream()?;
            Ok((stream, create(&libraries.cublas, Create::Cublas, "cublasSetStream_v2", stream)?))
        };
        Ok(Self {
            number,
            context,
            queue,
            libraries,
            arena: RefCell::new(Arena::new(context)),
            copy_streams: [stream()?, stream()?],
            compute_streams: (0..COMPUTE_STREAMS).map(with_handle).collect::<Result<_>>()?,
            slot_events: (0..BUFFERS).map(event).collect::<Result<_>>()?,
            kernel_events: RefCell::default(),
            solver: OnceCell::new(),
        })
    }

    pub(crate) fn solver(&self) -> Result<Solver<'a>> {
        let open = || {
            let (library, stream) = (self.libraries.cusolver()?, self.compute_streams[0].0);
            let handle = create(library, Create::Cusolver, "cusolverDnSetStream", stream)?;
            let parameters = library.create(Create::CusolverParameters).check("cuSOLVER")?;
            Ok(Solver { library, handle, parameters })
        };
        self.solver.get_or_init(open).clone()
    }

    pub(crate) fn launch(&self, number: usize, kernel: &Kernel, memory: &Memory) -> Result<()> {
        let (op, (stream, handle)) = (&kernel.op, self.compute_streams[kernel.stream]);
        let locate = |role: usize| memory.locate(op.views[role], op.call.routine.scalar.bytes());
        cublas::with_arguments(&op.call, handle, locate, |function, words| {
            // SAFETY: the op lies inside its matrices, and alpha and beta are read at once.
            unsafe { self.libraries.cublas.call(function, words) }.check(function)
        })?;
        let mut events = self.kernel_events.borrow_mut();
        if number == events.len() {
            events.push(self.context.event().check("cuEventCreate")?);
        }
        self.context.record(events[number], stream).check("cuEventRecord")
    }

    pub(crate) fn has_computed(&self, number: usize) -> Result<bool> {
        self.context.is_complete(self.kernel_events.borrow()[number]).check("a kernel")
    }
}
