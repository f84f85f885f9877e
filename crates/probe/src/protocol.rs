//! The messages between `probe` and its worker. GPUs are identified by their CUDA index.

use std::collections::BTreeSet;
use std::ffi::OsString;

use gpuwhy_evidence::{DataRead, Gpu, LibraryFile, Metric, PciAddress, ProbedGpu, Start};
use serde::{Deserialize, Serialize};

/// The hidden subcommand that the worker runs.
pub const WORKER_COMMAND: &str = "__probe-worker";

/// From the parent. The first two create no CUDA context, and so disturb no job.
#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    ListGpus,
    CheckUsage,
    Gpu { gpu: usize, load_seconds: f64 },
    Library { gpu: usize, library: LibraryFile },
    Pair { from: usize, to: usize, direct: bool },
    // Not a `PathBuf`, which serde can write only if it is UTF-8.
    ReadData(OsString),
}

/// From the worker. Each is sent at once, so that a later hang loses nothing, and restarts the
/// timeout. `Done` or `Failed` ends a task.
#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    Step { name: String, is_start: bool },
    Started(Start),
    Measured(Metric, f64),
    Verified { words: u64, wrong: u64 },
    Observed(Observation),
    Done,
    Failed { status: Option<u32>, text: String },
}

/// A fact about the machine, as opposed to the result of a test.
#[derive(Serialize, Deserialize)]
pub(crate) enum Observation {
    Gpu(Box<ProbedGpu>),
    PeerAccess { from: usize, to: usize, possible: bool },
    UnderLoad(Box<Gpu>),
    Usage { visible: Vec<GpuUsage>, hidden: Vec<GpuUsage> },
    Data(DataRead),
}

/// Who is using a GPU. A field is `None` if NVML did not report it.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct GpuUsage {
    pub address: Option<PciAddress>,
    /// With a context, the worker itself may be among the processes.
    pub worker_has_context: bool,
    pub processes: Option<BTreeSet<u32>>,
    /// If the worker has a context, this is only the increase since its last test.
    pub used_mib: Option<u64>,
    pub utilization_percent: Option<u32>,
    pub drives_a_display: bool,
}
