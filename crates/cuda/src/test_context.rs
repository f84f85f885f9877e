//! A separate CUDA context on one GPU, in which `probe` times copies and kernels by the GPU's clock.
//! Nothing is ever freed, since the process ends after its tests.

use std::ffi::{CStr, c_char, c_uint};
use std::ptr::null_mut;

use crate::test_kernels::{self, BLOCK_THREADS};
use crate::{
    Attribute, Context, Direction, Driver, Event, Handle, Result, Rows, Stream, call, output,
};

const WORD: usize = size_of::<u32>();
/// Enough to fill a multiprocessor of any architecture.
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;
/// A staged copy overlaps the upload of one piece with the download of the next.
const PIECES: usize = 16;
const MIN_PIECE_WORDS: usize = 1 << 16;

/// An array of 32-bit words in GPU memory.
#[derive(Clone, Copy)]
pub struct Buffer {
    address: u64,
    words: usize,
}

impl Buffer {
    pub fn words(self) -> usize {
        self.words
    }

    pub fn first(self, words: usize) -> Self {
        Self { words: words.min(self.words), ..self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    Single,
    Double,
}

pub struct TestContext<'a> {
    cuda: Context<'a>,
    handle: Handle,
    stream: Stream,
    start_event: Event,
    end_event: Event,
    module: Handle,
    /// Where the `count_wrong` kernel leaves its result.
    counter: Buffer,
    blocks: usize,
}

impl<'a> TestContext<'a> {
    pub fn new(driver: &'a Driver, device: u32) -> Result<Self> {
        let cuda = Context(&driver.0);
        let multiprocessors = driver.attribute(device, Attribute::Multiprocessors)?;
        // SAFETY: it writes one handle, and the other arguments are numbers.
        let handle = output(|handle| unsafe {
            call!(cuda.0, &["cuCtxCreate_v2"], handle => *mut Handle, 0 => c_uint, device => c_uint)
        })?;
        let timing_event = || cuda.create("cuEventCreate", 0).map(Event);
        let (stream, start_event, end_event) = (cuda.stream()?, timing_event()?, timing_event()?);
        let blocks = multiprocessors as usize * BLOCKS_PER_MULTIPROCESSOR;
        let (module, counter) = (null_mut(), Buffer { address: 0, words: 0 });
        let new = Self { cuda, handle, stream, start_event, end_event, module, counter, blocks };
        Ok(Self { counter: new.buffer(1)?, ..new })
    }

    /// Makes this the thread's current context, which libraries such as cuBLAS then use.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: it is the driver's own handle.
        unsafe { call!(self.cuda.0, &["cuCtxSetCurrent"], self.handle => Handle) }
    }

    pub fn load_kernels(&mut self) -> Result<()> {
        self.enter()?;
        let text = test_kernels::ptx() + "\0";
        // SAFETY: the text is terminated, and it writes one handle.
        unsafe {
            call!(self.cuda.0, &["cuModuleLoadData"], &mut self.module => *mut Handle, text.as_ptr() => *const u8)
        }
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.enter()?;
        self.cuda.free_bytes()
    }

    pub fn threads(&self) -> usize {
        self.blocks * BLOCK_THREADS
    }

    pub fn buffer(&self, words: usize) -> Result<Buffer> {
        self.enter()?;
        let allocation = std::mem::ManuallyDrop::new(self.cuda.allocate(words * WORD)?);
        Ok(Buffer { address: allocation.address, words })
    }

    /// Allocates pinned host memory that every context can use.
    pub fn pinned(&self, words: usize) -> Result<&'static mut [u32]> {
        const PORTABLE: c_uint = 1;
        self.enter()?;
        let mut start = null_mut();
        // SAFETY: it writes the address of that many bytes, which are never freed. They are
        // initialised before the slice is made.
        unsafe {
            call!(self.cuda.0, &["cuMemHostAlloc"], &mut start => *mut *mut u32, words * WORD => usize, PORTABLE => c_uint)?;
            start.write_bytes(0, words);
            Ok(std::slice::from_raw_parts_mut(start, words))
        }
    }

    /// Waits for all queued work.
    pub fn synchronize(&self) -> Result<()> {
        self.enter()?;
        // SAFETY: it is the driver's own handle.
        unsafe { call!(self.cuda.0, &["cuStreamSynchronize"], self.stream.0 => Handle) }
    }

    fn record(&self, event: Event) -> Result<()> {
        self.enter()?;
        self.cuda.record(event, self.stream)
    }

    fn wait_for(&self, event: Event) -> Result<()> {
        self.enter()?;
        // SAFETY: both are the driver's own handles.
        unsafe {
            call!(self.cuda.0, &["cuStreamWaitEvent"], self.stream.0 => Handle, event.0 => Handle, 0 => c_uint)
        }
    }

    /// Returns the seconds that the queued work takes. `meanwhile` runs while the GPU is working.
    fn time(&self, queue: impl FnOnce() -> Result<()>, meanwhile: impl FnOnce()) -> Result<f64> {
        self.record(self.start_event)?;
        let queued = queue().and_then(|()| self.record(self.end_event)).map(|()| meanwhile());
        // Wait even after an error, since the queued work may be using the caller's memory.
        queued.and(self.synchronize())?;
        // SAFETY: it writes one float.
        let milliseconds = output(|elapsed| unsafe {
            call!(self.cuda.0, &["cuEventElapsedTime"], elapsed => *mut f32, self.start_event.0 => Handle, self.end_event.0 => Handle)
        })?;
        // Never zero: the clock ticks only about twice a microsecond.
        Ok(f64::from(milliseconds).max(5e-4) / 1e3)
    }

    fn launch(&self, kernel: &CStr, blocks: usize, arguments: &[u64]) -> Result<()> {
        self.enter()?;
        let pointers: Vec<*const u64> = arguments.iter().map(std::ptr::from_ref).collect();
        let mut function = null_mut();
        // SAFETY: the signatures are cuda.h's, the callers pass what their kernels declare, and the
        // kernels touch only the GPUs' memory.
        unsafe {
            call!(self.cuda.0, &["cuModuleGetFunction"], &mut function => *mut Handle, self.module => Handle, kernel.as_ptr() => *const c_char)?;
            call!(
                self.cuda.0, &["cuLaunchKernel"], function => Handle, blocks as c_uint => c_uint,
                1 => c_uint, 1 => c_uint, BLOCK_THREADS as c_uint => c_uint, 1 => c_uint, 1 => c_uint,
                0 => c_uint, self.stream.0 => Handle, pointers.as_ptr() => *const *const u64,
                null_mut() => Handle
            )
        }
    }

    pub fn run_empty_kernel(&self) -> Result<()> {
        self.launch(c"nothing", 1, &[])?;
        self.synchronize()
    }

    /// Queues a kernel that writes the pattern for `seed`. The buffer may be on a peer GPU.
    pub fn fill(&self, buffer: Buffer, seed: u32) -> Result<()> {
        self.launch(c"fill", self.blocks, &[buffer.address, buffer.words as u64, seed.into()])
    }

    /// Counts the words that differ from the pattern for `seed`. The buffer may be on a peer GPU.
    pub fn count_wrong(&self, buffer: Buffer, seed: u32) -> Result<u32> {
        let mut count = [0];
        self.upload(&count, self.counter)?;
        let arguments = [buffer.address, buffer.words as u64, seed.into(), self.counter.address];
        self.launch(c"count_wrong", self.blocks, &arguments)?;
        self.download(self.counter, &mut count)?;
        Ok(count[0])
    }

    /// Runs the multiply-add kernel, and returns its seconds. Each thread writes one word of `results`.
    pub fn arithmetic(
        &self,
        precision: Precision,
        loops: u64,
        results: Buffer,
        meanwhile: impl FnOnce(),
    ) -> Result<f64> {
        let kernel = match precision {
            Precision::Single => c"arithmetic_f32",
            Precision::Double => c"arithmetic_f64",
        };
        let blocks = self.blocks.min(results.words / BLOCK_THREADS);
        self.time(|| self.launch(kernel, blocks, &[results.address, loops.max(1), 1]), meanwhile)
    }

    /// # Safety
    /// The host memory must stay valid and untouched until the stream has finished.
    unsafe fn queue_copy(&self, host: *mut u32, gpu: Buffer, direction: Direction) -> Result<()> {
        self.enter()?;
        let bytes = gpu.words * WORD;
        let rows = Rows { host: host.cast(), device: gpu.address, pitch: bytes, bytes, count: 1 };
        // SAFETY: the caller keeps the host memory valid.
        unsafe { self.cuda.copy(&rows, direction, self.stream) }
    }

    /// Like the other copies, it moves as many words as both sides hold, and returns the seconds.
    pub fn upload(&self, from: &[u32], to: Buffer) -> Result<f64> {
        let (host, to) = (from.as_ptr().cast_mut(), to.first(from.len()));
        // SAFETY: the slice is only read, and outlives the wait in `time`.
        self.time(|| unsafe { self.queue_copy(host, to, Direction::ToDevice) }, || ())
    }

    pub fn download(&self, from: Buffer, to: &mut [u32]) -> Result<f64> {
        let from = from.first(to.len());
        // SAFETY: the slice outlives the wait in `time`.
        self.time(|| unsafe { self.queue_copy(to.as_mut_ptr(), from, Direction::ToHost) }, || ())
    }

    pub fn copy(&self, from: Buffer, to: Buffer) -> Result<f64> {
        let bytes = from.words.min(to.words) * WORD;
        // SAFETY: it touches only the GPU's memory.
        let queue = || unsafe {
            call!(self.cuda.0, &["cuMemcpyDtoDAsync_v2"], to.address => u64, from.address => u64, bytes => usize, self.stream.0 => Handle)
        };
        self.time(queue, || ())
    }

    pub fn set_peer_access(&self, peer: &Self, is_on: bool) -> Result<()> {
        let name = if is_on { "cuCtxEnablePeerAccess" } else { "cuCtxDisablePeerAccess" };
        self.enter()?;
        // SAFETY: it is the driver's own handle, and the second function ignores the flags.
        unsafe { call!(self.cuda.0, &[name], peer.handle => Handle, 0 => c_uint) }
    }

    pub fn copy_to_peer(&self, from: Buffer, peer: &Self, to: Buffer) -> Result<f64> {
        let bytes = from.words.min(to.words) * WORD;
        // SAFETY: it touches only the GPUs' memory.
        let queue = || unsafe {
            call!(
                self.cuda.0, &["cuMemcpyPeerAsync"], to.address => u64, peer.handle => Handle,
                from.address => u64, self.handle => Handle, bytes => usize, self.stream.0 => Handle
            )
        };
        self.time(queue, || ())
    }

    /// Copies through host memory. Unlike the driver's peer copy, it never sends data directly.
    pub fn stage_to_peer(
        &self,
        from: Buffer,
        through: &mut [u32],
        peer: &Self,
        to: Buffer,
    ) -> Result<f64> {
        let words = from.words.min(to.words).min(through.len());
        let piece = words.div_ceil(PIECES).max(MIN_PIECE_WORDS);
        let start = through.as_mut_ptr();
        let queue = || {
            self.wait_for(peer.start_event)?;
            for first in (0..words).step_by(piece) {
                let (offset, words) = ((first * WORD) as u64, piece.min(words - first));
                let part = |whole: Buffer| Buffer { address: whole.address + offset, words };
                // SAFETY: the piece lies in the slice, which outlives the waits for both streams.
                unsafe {
                    self.queue_copy(start.add(first), part(from), Direction::ToHost)?;
                    self.record(self.end_event)?;
                    peer.wait_for(self.end_event)?;
                    peer.queue_copy(start.add(first), part(to), Direction::ToDevice)?;
                }
            }
            Ok(())
        };
        let seconds = peer.time(queue, || ());
        self.synchronize().and(seconds)
    }
}
