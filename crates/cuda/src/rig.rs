//! A context of its own on one GPU, in which copies and kernels are timed by the GPU's clock.
//! Nothing in it is ever freed: it is for a process that ends after its tests.

use std::ffi::{CStr, c_char, c_uint};
use std::ptr::null_mut;

use crate::test_kernels::{self, BLOCK_THREADS};
use crate::{Attribute, Context, Driver, Handle, Library, Result, call};

const WORD: usize = size_of::<u32>();
/// Enough to fill a multiprocessor of any architecture.
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;
/// A staged copy overlaps the upload of one piece with the download of the next.
const PIECES: usize = 16;
const MIN_PIECE_WORDS: usize = 1 << 16;

/// Words in a GPU's memory.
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

pub struct Rig<'a> {
    library: &'a Library,
    context: Handle,
    stream: Handle,
    began: Handle,
    ended: Handle,
    module: Handle,
    counter: Buffer,
    blocks: usize,
}

impl<'a> Rig<'a> {
    pub fn new(driver: &'a Driver, device: u32) -> Result<Self> {
        let library = &driver.0;
        let multiprocessors = driver.attribute(device, Attribute::Multiprocessors)?;
        let [mut context, mut stream, mut began, mut ended] = [null_mut(); 4];
        // SAFETY: each writes one handle through its first argument, and the others are numbers.
        unsafe {
            call!(library, &["cuCtxCreate_v2"], &mut context => *mut Handle, 0 => c_uint, device => c_uint)?;
            call!(library, &["cuStreamCreate"], &mut stream => *mut Handle, 1 => c_uint)?;
            call!(library, &["cuEventCreate"], &mut began => *mut Handle, 0 => c_uint)?;
            call!(library, &["cuEventCreate"], &mut ended => *mut Handle, 0 => c_uint)?;
        }
        let blocks = multiprocessors as usize * BLOCKS_PER_MULTIPROCESSOR;
        let (module, counter) = (null_mut(), Buffer { address: 0, words: 0 });
        let rig = Self { library, context, stream, began, ended, module, counter, blocks };
        Ok(Self { counter: rig.buffer(1)?, ..rig })
    }

    /// Libraries use the context that was entered last.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: it is the driver's own handle.
        unsafe { call!(self.library, &["cuCtxSetCurrent"], self.context => Handle) }
    }

    pub fn load_kernels(&mut self) -> Result<()> {
        self.enter()?;
        let text = test_kernels::ptx() + "\0";
        // SAFETY: the text is terminated, and it writes one handle.
        unsafe {
            call!(self.library, &["cuModuleLoadData"], &mut self.module => *mut Handle, text.as_ptr() => *const u8)
        }
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.enter()?;
        Context(self.library).free_bytes()
    }

    pub fn threads(&self) -> usize {
        self.blocks * BLOCK_THREADS
    }

    pub fn buffer(&self, words: usize) -> Result<Buffer> {
        self.enter()?;
        let context = Context(self.library);
        let allocation = std::mem::ManuallyDrop::new(context.allocate(words * WORD)?);
        Ok(Buffer { address: allocation.address, words })
    }

    /// Memory of the host that every context can reach directly.
    pub fn pinned(&self, words: usize) -> Result<&'static mut [u32]> {
        const PORTABLE: c_uint = 1;
        self.enter()?;
        let mut start = null_mut();
        // SAFETY: it writes the address of that many bytes, which are never freed. They are
        // initialised before the slice is made.
        unsafe {
            call!(self.library, &["cuMemHostAlloc"], &mut start => *mut *mut u32, words * WORD => usize, PORTABLE => c_uint)?;
            start.write_bytes(0, words);
            Ok(std::slice::from_raw_parts_mut(start, words))
        }
    }

    /// Waits for all that was queued.
    pub fn finish(&self) -> Result<()> {
        self.enter()?;
        // SAFETY: it is the driver's own handle.
        unsafe { call!(self.library, &["cuStreamSynchronize"], self.stream => Handle) }
    }

    fn record(&self, event: Handle) -> Result<()> {
        self.enter()?;
        // SAFETY: both are the driver's own handles.
        unsafe { call!(self.library, &["cuEventRecord"], event => Handle, self.stream => Handle) }
    }

    fn wait_for(&self, event: Handle) -> Result<()> {
        self.enter()?;
        // SAFETY: both are the driver's own handles.
        unsafe {
            call!(self.library, &["cuStreamWaitEvent"], self.stream => Handle, event => Handle, 0 => c_uint)
        }
    }

    /// The seconds that the queued work takes. `meanwhile` runs while the GPU is at it.
    fn time(&self, queue: impl FnOnce() -> Result<()>, meanwhile: impl FnOnce()) -> Result<f64> {
        self.record(self.began)?;
        let queued = queue().and_then(|()| self.record(self.ended)).map(|()| meanwhile());
        // Even after an error, since the queued work may use memory that the caller lent.
        queued.and(self.finish())?;
        let mut milliseconds = 0.0;
        // SAFETY: it writes one float.
        unsafe {
            call!(self.library, &["cuEventElapsedTime"], &mut milliseconds => *mut f32, self.began => Handle, self.ended => Handle)
        }?;
        // The clock ticks about twice a microsecond.
        Ok(f64::from(milliseconds).max(5e-4) / 1e3)
    }

    fn launch(&self, kernel: &CStr, blocks: usize, arguments: &[u64]) -> Result<()> {
        self.enter()?;
        let pointers: Vec<*const u64> = arguments.iter().map(std::ptr::from_ref).collect();
        let mut function = null_mut();
        // SAFETY: the signatures are cuda.h's, the callers pass what their kernels declare, and the
        // kernels touch only the GPUs' memory.
        unsafe {
            call!(self.library, &["cuModuleGetFunction"], &mut function => *mut Handle, self.module => Handle, kernel.as_ptr() => *const c_char)?;
            call!(
                self.library, &["cuLaunchKernel"], function => Handle, blocks as c_uint => c_uint,
                1 => c_uint, 1 => c_uint, BLOCK_THREADS as c_uint => c_uint, 1 => c_uint, 1 => c_uint,
                0 => c_uint, self.stream => Handle, pointers.as_ptr() => *const *const u64,
                null_mut() => Handle
            )
        }
    }

    pub fn run_empty_kernel(&self) -> Result<()> {
        self.launch(c"nothing", 1, &[])?;
        self.finish()
    }

    /// Queues the writing of a pattern. The buffer may be a peer's.
    pub fn fill(&self, buffer: Buffer, seed: u32) -> Result<()> {
        self.launch(c"fill", self.blocks, &[buffer.address, buffer.words as u64, seed.into()])
    }

    /// The buffer may be a peer's.
    pub fn count_wrong(&self, buffer: Buffer, seed: u32) -> Result<u32> {
        let mut count = [0];
        self.upload(&count, self.counter)?;
        let arguments = [buffer.address, buffer.words as u64, seed.into(), self.counter.address];
        self.launch(c"count_wrong", self.blocks, &arguments)?;
        self.download(self.counter, &mut count)?;
        Ok(count[0])
    }

    /// Each thread leaves one word in `results`.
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
    /// The host's words must be valid, and left alone, until the stream has finished.
    unsafe fn queue_upload(&self, from: *const u32, to: u64, words: usize) -> Result<()> {
        self.enter()?;
        // SAFETY: the caller's promise.
        unsafe {
            call!(self.library, &["cuMemcpyHtoDAsync_v2"], to => u64, from => *const u32, words * WORD => usize, self.stream => Handle)
        }
    }

    /// # Safety
    /// As for `queue_upload`.
    unsafe fn queue_download(&self, from: u64, to: *mut u32, words: usize) -> Result<()> {
        self.enter()?;
        // SAFETY: the caller's promise.
        unsafe {
            call!(self.library, &["cuMemcpyDtoHAsync_v2"], to => *mut u32, from => u64, words * WORD => usize, self.stream => Handle)
        }
    }

    /// This and the other copies move as many words as both sides hold, and return the seconds.
    pub fn upload(&self, from: &[u32], to: Buffer) -> Result<f64> {
        let words = from.len().min(to.words);
        // SAFETY: the slice outlives the wait in `time`.
        self.time(|| unsafe { self.queue_upload(from.as_ptr(), to.address, words) }, || ())
    }

    pub fn download(&self, from: Buffer, to: &mut [u32]) -> Result<f64> {
        let words = from.words.min(to.len());
        // SAFETY: the slice outlives the wait in `time`.
        self.time(|| unsafe { self.queue_download(from.address, to.as_mut_ptr(), words) }, || ())
    }

    pub fn copy(&self, from: Buffer, to: Buffer) -> Result<f64> {
        let bytes = from.words.min(to.words) * WORD;
        // SAFETY: it touches only the GPU's memory.
        let queue = || unsafe {
            call!(self.library, &["cuMemcpyDtoDAsync_v2"], to.address => u64, from.address => u64, bytes => usize, self.stream => Handle)
        };
        self.time(queue, || ())
    }

    pub fn set_peer_access(&self, peer: &Rig, is_on: bool) -> Result<()> {
        let name = if is_on { "cuCtxEnablePeerAccess" } else { "cuCtxDisablePeerAccess" };
        self.enter()?;
        // SAFETY: it is the driver's own handle, and the second function ignores the flags.
        unsafe { call!(self.library, &[name], peer.context => Handle, 0 => c_uint) }
    }

    pub fn copy_to_peer(&self, from: Buffer, peer: &Rig, to: Buffer) -> Result<f64> {
        let bytes = from.words.min(to.words) * WORD;
        // SAFETY: it touches only the GPUs' memory.
        let queue = || unsafe {
            call!(
                self.library, &["cuMemcpyPeerAsync"], to.address => u64, peer.context => Handle,
                from.address => u64, self.context => Handle, bytes => usize, self.stream => Handle
            )
        };
        self.time(queue, || ())
    }

    /// No traffic passes between the GPUs, which the driver's own copy does not promise.
    pub fn stage_to_peer(
        &self,
        from: Buffer,
        through: &mut [u32],
        peer: &Rig,
        to: Buffer,
    ) -> Result<f64> {
        let words = from.words.min(to.words).min(through.len());
        let piece = words.div_ceil(PIECES).max(MIN_PIECE_WORDS);
        let start = through.as_mut_ptr();
        let queue = || {
            self.wait_for(peer.began)?;
            for first in (0..words).step_by(piece) {
                let (offset, count) = ((first * WORD) as u64, piece.min(words - first));
                // SAFETY: the piece lies in the slice, which outlives the waits for both streams.
                unsafe {
                    self.queue_download(from.address + offset, start.add(first), count)?;
                    self.record(self.ended)?;
                    peer.wait_for(self.ended)?;
                    peer.queue_upload(start.add(first), to.address + offset, count)?;
                }
            }
            Ok(())
        };
        let seconds = peer.time(queue, || ());
        self.finish().and(seconds)
    }
}
