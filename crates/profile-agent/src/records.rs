//! Lends CUPTI its buffers, and passes on what comes back in them.
//!
//! Only the start of a record is read, which is alike in every release from CUDA 11 to 13.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use gpuwhy_profile_protocol::{self as wire, Jit, JitStep, Message, Operation, Time, Work};

use crate::cupti::{Cupti, Pointer, kind};
use crate::{channel, contained, session};

/// Small, so that the number lent shows at once how fast the job launches.
const BUFFER_BYTES: usize = 64 << 10;
const KERNEL_RECORD_BYTES: u64 = 216;
const MAX_NAME_BYTES: usize = 4 << 10;
/// CUPTI estimates the GPU's clock, so work can seem to end a little in the future.
const CLOCK_SLACK: Time = 1_000_000_000;
const MAX_OVERLAP: Time = 1_000_000;

/// What completed buffers held, and the whole of those that are still out.
static USED_BYTES: AtomicU64 = AtomicU64::new(0);
static WINDOW_OPENED: AtomicU64 = AtomicU64::new(0);
static KEEPS_BUFFERS: AtomicBool = AtomicBool::new(false);

pub(crate) fn open_window() {
    WINDOW_OPENED.store(wire::now(), Relaxed);
}

pub(crate) fn made() -> u64 {
    USED_BYTES.load(Relaxed) / KERNEL_RECORD_BYTES
}

/// The last buffers are never freed, since work in them may not have ended.
pub(crate) fn flush_for_good(cupti: &Cupti) {
    KEEPS_BUFFERS.store(true, Relaxed);
    cupti.flush(true);
}

/// # Safety
/// Only for CUPTI to call.
pub(crate) unsafe extern "C" fn requested(
    buffer: *mut *mut u8,
    size: *mut usize,
    records: *mut usize,
) {
    USED_BYTES.fetch_add(BUFFER_BYTES as u64, Relaxed);
    // SAFETY: CUPTI passes three places to write. To it, a null buffer means "drop the records".
    unsafe {
        *buffer = libc::calloc(1, BUFFER_BYTES).cast();
        (*size, *records) = (BUFFER_BYTES, 0);
    }
}

/// # Safety
/// Only for CUPTI to call, once for each buffer from `requested`.
pub(crate) unsafe extern "C" fn completed(
    _: Pointer,
    _: u32,
    buffer: *mut u8,
    _: usize,
    used: usize,
) {
    if buffer.is_null() {
        return;
    }
    let used = used.min(BUFFER_BYTES);
    USED_BYTES.fetch_sub((BUFFER_BYTES - used) as u64, Relaxed);
    // SAFETY: it is a buffer from `requested`, which CUPTI has given back.
    let records = unsafe { std::slice::from_raw_parts(buffer, used) };
    contained(|| forward(records).unwrap_or_default());
    if !KEEPS_BUFFERS.load(Relaxed) {
        // SAFETY: it came from calloc, and nothing refers to it any more.
        unsafe { libc::free(buffer.cast()) };
    }
}

fn forward(buffer: &[u8]) -> Option<()> {
    let cupti = &session::CLIENT.get()?.cupti;
    let (clock_offset, mut batch) = (cupti.clock_offset()?, Batch::default());
    let latest = wire::now() + CLOCK_SLACK;
    for bytes in cupti.records(buffer) {
        let record = Record { bytes, clock_offset, latest };
        match record.jit() {
            Some(jit) => channel::send(Message::Jit(jit)),
            None => batch.add(&record).unwrap_or_default(),
        }
    }
    batch.send();
    Some(())
}

struct Record<'a> {
    bytes: &'a [u8],
    clock_offset: Time,
    latest: Time,
}

impl Record<'_> {
    fn field<const N: usize>(&self, at: usize) -> Option<[u8; N]> {
        self.bytes.get(at..at + N)?.try_into().ok()
    }

    fn u32(&self, at: usize) -> Option<u32> {
        self.field(at).map(u32::from_ne_bytes)
    }

    fn u64(&self, at: usize) -> Option<u64> {
        self.field(at).map(u64::from_ne_bytes)
    }

    /// Work that had not ended, or began as tracing was switched, has zeros or rubbish here.
    fn span(&self, at: usize) -> Option<(Time, Time)> {
        let time =
            |at| Some(self.u64(at).filter(|time| *time != 0)?.wrapping_add(self.clock_offset));
        time(at).zip(time(at + 8)).filter(|(start, end)| start <= end && *end <= self.latest)
    }

    /// # Safety
    /// The field must be a string's address, or null.
    unsafe fn text(&self, at: usize) -> Option<&[u8]> {
        let address = self.u64(at).filter(|address| *address != 0)? as *const c_char;
        // SAFETY: the caller vouches for it, and CUPTI keeps it until the buffer has been read.
        Some(unsafe { CStr::from_ptr(address) }.to_bytes())
    }

    fn jit(&self) -> Option<Jit> {
        const DRIVER_COMPILER: u32 = 1;
        // SAFETY: it is used for CUpti_ActivityJit, whose cachePath this is.
        let path = || String::from_utf8_lossy(unsafe { self.text(56) }.unwrap_or_default()).into();
        let (id, (start, end), step) = match self.u32(0)? {
            kind::JIT => {
                let step = match self.u32(8)? {
                    1 => JitStep::Load(path()),
                    2 => JitStep::Store(path()),
                    3 => JitStep::Compile,
                    _ => return None,
                };
                (self.u64(40)?, self.span(16)?, step)
            }
            kind::OVERHEAD if self.u32(4)? == DRIVER_COMPILER => {
                (self.u64(24)?, self.span(24)?, JitStep::Compile)
            }
            _ => return None,
        };
        Some(Jit { id, start, end, step })
    }
}

#[derive(Default)]
struct Batch {
    names: BTreeMap<Vec<u8>, u32>,
    name_bytes: usize,
    operations: Vec<Operation>,
    /// The stream and the end of the last record, if it was of a graph's node.
    last_node: Option<(u32, Time)>,
}

impl Batch {
    fn add(&mut self, record: &Record) -> Option<()> {
        const PAGEABLE: u8 = 1;
        // A graph that is launched as a window opens or closes gets times from two windows.
        let (start, end) =
            record.span(16).filter(|(start, _)| *start >= WINDOW_OPENED.load(Relaxed))?;
        let (device_at, work) = match record.u32(0)? {
            // SAFETY: this is the name of every CUpti_ActivityKernel.
            kind::KERNEL => (40, self.kernel(unsafe { record.text(104) }.unwrap_or(b"(unnamed)"))),
            kind::MEMSET => (32, self.kernel(b"(memset)")),
            kind::COPY | kind::PEER_COPY => {
                let [direction, from, to] = record.field(4)?;
                let (bytes, pageable) = (record.u64(8)?, from == PAGEABLE || to == PAGEABLE);
                // CUpti_ActivityMemcpyKind.
                let work = match direction {
                    1 | 3 | 10 => Work::Copy { bytes, to_host: false, pageable },
                    2 | 4 => Work::Copy { bytes, to_host: true, pageable },
                    5..=8 => self.kernel(b"(copy inside the GPU)"),
                    _ => return None,
                };
                (32, work)
            }
            _ => return None,
        };
        let in_graph = record.u32(0)? == kind::KERNEL && record.u64(144)? != 0;
        let device = record.u32(device_at)?;
        // Those times can also lie within the window. Then nodes of one stream overlap for long.
        let node = in_graph.then_some((record.u32(48)?, end));
        let before = std::mem::replace(&mut self.last_node, node);
        let overlaps = |((stream, end), (own, _)): ((u32, Time), _)| {
            stream == own && end > start + MAX_OVERLAP
        };
        if before.zip(node).is_some_and(overlaps) {
            self.operations.pop_if(|last| last.in_graph && last.end > start + MAX_OVERLAP);
            return None;
        }
        self.operations.push(Operation { device, start, end, in_graph, work });
        if self.name_bytes + 48 * self.operations.len() > wire::MAX_DATAGRAM_BYTES / 2 {
            std::mem::take(self).send();
        }
        Some(())
    }

    fn kernel(&mut self, name: &[u8]) -> Work {
        let name = &name[..name.len().min(MAX_NAME_BYTES)];
        let number = self.names.get(name).copied().unwrap_or(self.names.len() as u32);
        if number as usize == self.names.len() {
            self.name_bytes += name.len();
            self.names.insert(name.to_vec(), number);
        }
        Work::Kernel { name: number }
    }

    fn send(self) {
        if !self.operations.is_empty() {
            let mut names = vec![String::new(); self.names.len()];
            for (name, number) in self.names {
                names[number as usize] = String::from_utf8_lossy(&name).into_owned();
            }
            channel::send(Message::Operations { names, operations: self.operations });
        }
    }
}
