//! Device memory, and work that is queued for the GPU. Streams and events last as long as the process.

use std::ffi::c_uint;
use std::ptr::null_mut;

use crate::{Context, Error, Handle, Result, call, output};

const NOT_READY: u32 = 600;

#[derive(Clone, Copy)]
pub struct Stream(pub(crate) Handle);

impl Stream {
    pub fn address(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy)]
pub struct Event(pub(crate) Handle);

// SAFETY: the driver's handles may be used on any thread.
unsafe impl Send for Stream {}
// SAFETY: as for a stream.
unsafe impl Send for Event {}

/// Freed when dropped.
pub struct Allocation<'a> {
    context: &'a Context<'a>,
    pub address: u64,
    pub bytes: usize,
}

impl Drop for Allocation<'_> {
    fn drop(&mut self) {
        // SAFETY: the address came from cuMemAlloc, and the driver waits for the work that uses it.
        drop(unsafe { call!(self.context.0, &["cuMemFree_v2"], self.address => u64) });
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToDevice,
    ToHost,
}

/// A 2D copy: `count` rows of `bytes`, contiguous on the host and `pitch` apart on the device.
pub struct Rows {
    pub host: *mut u8,
    pub device: u64,
    pub pitch: usize,
    pub bytes: usize,
    pub count: usize,
}

/// The source or the destination half of a CUDA_MEMCPY2D.
#[repr(C)]
struct CopySide {
    origin: [usize; 2],
    kind: c_uint,
    host: *mut u8,
    device: u64,
    array: Handle,
    pitch: usize,
}

#[repr(C)]
struct Copy2d {
    from: CopySide,
    to: CopySide,
    bytes: usize,
    count: usize,
}

impl Context<'_> {
    pub fn allocate(&self, bytes: usize) -> Result<Allocation<'_>> {
        let mut address = 0;
        // SAFETY: it writes one address.
        unsafe { call!(self.0, &["cuMemAlloc_v2"], &mut address => *mut u64, bytes => usize) }?;
        Ok(Allocation { context: self, address, bytes })
    }

    /// # Safety
    /// The memory must stay mapped for as long as the GPU is used.
    pub unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<()> {
        const FOR_ALL_CONTEXTS: c_uint = 1;
        // SAFETY: the caller keeps the memory mapped.
        unsafe {
            call!(self.0, &["cuMemHostRegister_v2"], start => *mut u8, bytes => usize, FOR_ALL_CONTEXTS => c_uint)
        }
    }

    /// Creates a stream that does not wait for the default stream.
    pub fn stream(&self) -> Result<Stream> {
        self.create("cuStreamCreate", 1).map(Stream)
    }

    /// Creates an event without a time stamp, which is faster.
    pub fn event(&self) -> Result<Event> {
        self.create("cuEventCreate", 2).map(Event)
    }

    pub(crate) fn create(&self, function: &str, flags: c_uint) -> Result<Handle> {
        // SAFETY: every caller names a function that writes one handle, and takes flags.
        output(|handle| unsafe {
            call!(self.0, &[function], handle => *mut Handle, flags => c_uint)
        })
    }

    pub fn record(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: both are the driver's own handles.
        unsafe { call!(self.0, &["cuEventRecord"], event.0 => Handle, stream.0 => Handle) }
    }

    pub fn is_complete(&self, event: Event) -> Result<bool> {
        // SAFETY: it is the driver's own handle.
        match unsafe { call!(self.0, &["cuEventQuery"], event.0 => Handle) } {
            Err(Error::Status(NOT_READY)) => Ok(false),
            other => other.map(|()| true),
        }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes nothing.
        unsafe { call!(self.0, &["cuCtxSynchronize"]) }
    }

    /// # Safety
    /// The host memory must stay valid and untouched until the stream has done the copy.
    pub unsafe fn copy(&self, rows: &Rows, direction: Direction, stream: Stream) -> Result<()> {
        let &Rows { host, device, pitch, bytes, count } = rows;
        let side =
            |kind, pitch| CopySide { origin: [0; 2], kind, host, device, array: null_mut(), pitch };
        let (on_host, on_device, all) = (side(1, bytes), side(2, pitch), bytes * count);
        // SAFETY: the caller keeps the host memory valid; the signatures and the structure are cuda.h's.
        unsafe {
            let (from, to) = match (direction, count == 1 || pitch == bytes) {
                (Direction::ToDevice, true) => {
                    return call!(self.0, &["cuMemcpyHtoDAsync_v2"], device => u64, host => *mut u8, all => usize, stream.0 => Handle);
                }
                (Direction::ToHost, true) => {
                    return call!(self.0, &["cuMemcpyDtoHAsync_v2"], host => *mut u8, device => u64, all => usize, stream.0 => Handle);
                }
                (Direction::ToDevice, false) => (on_host, on_device),
                (Direction::ToHost, false) => (on_device, on_host),
            };
            let copy = Copy2d { from, to, bytes, count };
            call!(self.0, &["cuMemcpy2DAsync_v2"], &copy => *const Copy2d, stream.0 => Handle)
        }
    }

    /// Copies `count` runs of `bytes` between any memories, each given by its address and its pitch.
    ///
    /// # Safety
    /// Both must hold those runs.
    pub unsafe fn copy_anywhere(
        &self,
        [from, to]: [[usize; 2]; 2],
        bytes: usize,
        count: usize,
    ) -> Result<()> {
        const UNIFIED: c_uint = 4;
        let [from, to] = [from, to].map(|[address, pitch]| {
            let (host, device, array) = (null_mut(), address as u64, null_mut());
            CopySide { origin: [0; 2], kind: UNIFIED, host, device, array, pitch }
        });
        let copy = Copy2d { from, to, bytes, count };
        // SAFETY: the caller's promise; the signature and the structure are cuda.h's.
        unsafe { call!(self.0, &["cuMemcpy2DUnaligned_v2"], &copy => *const Copy2d) }
    }

    /// For small copies. The host memory need not be pinned.
    pub fn copy_and_wait(
        &self,
        numbers: &mut [u8],
        device: u64,
        direction: Direction,
        stream: Stream,
    ) -> Result<()> {
        let bytes = size_of_val(numbers);
        let rows = Rows { host: numbers.as_mut_ptr(), device, pitch: bytes, bytes, count: 1 };
        // SAFETY: the slice outlives the wait.
        unsafe {
            self.copy(&rows, direction, stream)?;
            call!(self.0, &["cuStreamSynchronize"], stream.0 => Handle)
        }
    }
}
