//! What the injected library and the executable tell each other. Both come from one build, so
//! none of this is a stable format.
//!
//! The library finds its [`Settings`] and the socket in its own folder. Each [`Datagram`] stands
//! alone, so that losing one loses nothing else.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The driver loads the library that this names, in cuInit.
pub const INJECTION_VARIABLE: &str = "CUDA_INJECTION64_PATH";
pub const LIBRARY_FILE: &str = "libgpuwhy_trace.so";
pub const SETTINGS_FILE: &str = "settings";
pub const SOCKET_FILE: &str = "socket";
pub const MAX_DATAGRAM_BYTES: usize = 128 << 10;

/// Nanoseconds of the monotonic clock, which all processes share.
pub type Time = u64;

pub fn now() -> Time {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    // Only a failing allocator could make this fail.
    postcard::to_allocvec(value).unwrap_or_default()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    /// Trace every kernel and copy, whatever it costs.
    pub full: bool,
    /// The CUPTI files to try when the job has none of its own.
    pub cupti_files: Vec<String>,
    /// The variables to report, as the job has set them.
    pub variables: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Datagram {
    pub pid: u32,
    pub time: Time,
    pub message: Message,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// The process has called cuInit.
    Started {
        variables: Vec<(String, String)>,
    },
    /// It is traced, with this file.
    Tracing {
        cupti: String,
    },
    /// It is not traced, or no longer, for this reason.
    Untraced {
        reason: String,
    },
    /// The driver has been starting, or making a context, since then.
    SetUp {
        since: Time,
    },
    /// It has a context on the GPU that it knows by this number.
    Context {
        device: u32,
    },
    Device {
        device: u32,
        uuid: [u8; 16],
    },
    /// Kernels and copies are traced only while a window is open.
    Window {
        is_open: bool,
    },
    /// How many kernels, graphs and copies were launched since then, while no window was open.
    Launches {
        since: Time,
        count: u64,
    },
    Operations {
        names: Vec<String>,
        operations: Vec<Operation>,
    },
    Jit(Jit),
    /// What it has allocated on all GPUs, and the most since it last said so.
    Memory {
        bytes: u64,
        peak_bytes: u64,
    },
    /// It has allocated managed memory, of which any part may be on the GPU.
    Managed,
    /// The GPU had no room for an allocation of this size, or for a context.
    OutOfMemory {
        bytes: Option<u64>,
    },
    /// It is exiting, and has sent everything.
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    pub device: u32,
    pub start: Time,
    pub end: Time,
    /// It is a node of a CUDA graph, and had no launch of its own.
    pub in_graph: bool,
    pub work: Work,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    /// Or other work that stays inside the GPU. `name` is an index into the message's names.
    Kernel {
        name: u32,
    },
    Copy {
        bytes: u64,
        to_host: bool,
        pageable: bool,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Jit {
    /// Shared by the steps for one module.
    pub id: u64,
    pub start: Time,
    pub end: Time,
    pub step: JitStep,
}

/// Loads and stores name their cache entry.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum JitStep {
    Compile,
    Load(String),
    Store(String),
}
