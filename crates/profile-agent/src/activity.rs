//! The layouts of CUPTI's activity records, from cupti_activity.h.
//!
//! Later releases only append fields, so each struct is the prefix that CUDA 11 to 13 share.

use std::ffi::c_char;

/// The values of CUpti_ActivityKind, which is the first field of every record.
pub(crate) mod kind {
    pub(crate) const COPY: u32 = 1;
    pub(crate) const MEMSET: u32 = 2;
    pub(crate) const KERNEL: u32 = 10;
    pub(crate) const OVERHEAD: u32 = 17;
    pub(crate) const PEER_COPY: u32 = 22;
    pub(crate) const JIT: u32 = 52;
}

/// CUpti_ActivityKernel5 and later.
#[repr(C)]
pub(crate) struct Kernel {
    kind: u32,
    cache_config: [u8; 2],
    pub registers_per_thread: u16,
    partitioned_cache_config: [u32; 2],
    pub start: u64,
    pub end: u64,
    completed: u64,
    pub device: u32,
    context: u32,
    pub stream: u32,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub static_shared_bytes: u32,
    pub dynamic_shared_bytes: u32,
    pub local_bytes_per_thread: u32,
    local_bytes: u32,
    pub correlation_id: u32,
    grid_id: i64,
    pub name: *const c_char,
    reserved: u64,
    queued: u64,
    submitted: u64,
    launch_settings: [u8; 8],
    pub graph_node: u64,
}

/// CUpti_ActivityMemcpy. A CUpti_ActivityMemset has its value in place of the four single bytes.
#[repr(C)]
pub(crate) struct Copy {
    kind: u32,
    /// A CUpti_ActivityMemcpyKind.
    pub direction: u8,
    /// Each a CUpti_ActivityMemoryKind.
    pub source: u8,
    pub destination: u8,
    flags: u8,
    pub bytes: u64,
    pub start: u64,
    pub end: u64,
    pub device: u32,
    context: u32,
    pub stream: u32,
    pub correlation_id: u32,
}

/// CUpti_ActivityMemcpyPtoP, which has the two GPUs and their contexts before its correlation id.
#[repr(C)]
struct PeerCopy {
    copy: Copy,
    rest_of_peers: [u32; 3],
    correlation_id: u32,
}

/// CUpti_ActivityJit.
#[repr(C)]
pub(crate) struct Jit {
    kind: u32,
    entry_type: u32,
    /// A CUpti_ActivityJitOperationType.
    pub operation: u32,
    device: u32,
    pub start: u64,
    pub end: u64,
    correlation_id: u32,
    pub module_id: u64,
    cache_bytes: u64,
    pub cache_path: *const c_char,
}

/// CUpti_ActivityOverhead.
#[repr(C)]
pub(crate) struct Overhead {
    kind: u32,
    /// A CUpti_ActivityOverheadKind.
    pub cause: u32,
    object: [u32; 4],
    pub start: u64,
    pub end: u64,
}

pub(crate) enum Record {
    Kernel(Kernel),
    Copy(Copy),
    Memset(Copy),
    Jit(Jit),
    Overhead(Overhead),
}

impl Record {
    /// The record at the start of `bytes`, if it is of a kind that gpuwhy traces.
    pub(crate) fn read(bytes: &[u8]) -> Option<Self> {
        // SAFETY: each of these types has only integers and raw pointers.
        unsafe {
            Some(match read(bytes)? {
                kind::KERNEL => Self::Kernel(read(bytes)?),
                kind::COPY => Self::Copy(read(bytes)?),
                kind::PEER_COPY => {
                    let PeerCopy { copy, correlation_id, .. } = read(bytes)?;
                    Self::Copy(Copy { correlation_id, ..copy })
                }
                kind::MEMSET => Self::Memset(read(bytes)?),
                kind::JIT => Self::Jit(read(bytes)?),
                kind::OVERHEAD => Self::Overhead(read(bytes)?),
                _ => return None,
            })
        }
    }
}

/// # Safety
/// Any bytes must be a valid `T`.
unsafe fn read<T>(bytes: &[u8]) -> Option<T> {
    // SAFETY: the length is checked, and the caller vouches for the type.
    (bytes.len() >= size_of::<T>()).then(|| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}
