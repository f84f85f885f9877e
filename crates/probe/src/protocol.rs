//! What `probe` and its worker say to each other. GPUs are given by CUDA's numbers.

use std::collections::BTreeSet;

use gpuwhy_evidence::{DataRead, Gpu, Metric, PciAddress, ProbedGpu, Start, TriedLibrary};
use serde::{Deserialize, Serialize};

/// The hidden subcommand that the worker runs.
pub const WORKER_COMMAND: &str = "__probe-worker";
pub(crate) use gpuwhy_host::PROBE_WORKER_NAME as WORKER_NAME;

#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    /// Lists the GPUs, and creates no context.
    Survey,
    /// Says who else is using them.
    Look,
    Gpu {
        gpu: usize,
        load_seconds: f64,
    },
    Library {
        gpu: usize,
        library: TriedLibrary,
    },
    Pair {
        from: usize,
        to: usize,
        direct: bool,
    },
    /// A path need not be UTF-8, which JSON is.
    ReadData(std::ffi::OsString),
}

/// Each is sent at once, so that a later hang loses nothing.
#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    /// It renews the deadline.
    Step {
        name: String,
        at_start: bool,
    },
    Started(Start),
    Measured(Metric, f64),
    Verified {
        words: u64,
        wrong_words: u64,
    },
    Saw(Sight),
    Done,
    /// The context may be broken after it, so the worker ends.
    Failed {
        status: Option<u32>,
        text: String,
    },
}

/// What is not a part of a trial.
#[derive(Serialize, Deserialize)]
pub(crate) enum Sight {
    Gpu(Box<ProbedGpu>),
    PeerAccess { from: usize, to: usize, possible: bool },
    UnderLoad(Box<Gpu>),
    Users { offered: Vec<Occupancy>, hidden: Vec<Occupancy> },
    Data(DataRead),
}

/// `None` is what NVML would not say.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Occupancy {
    pub address: Option<PciAddress>,
    /// The worker has a context on it, and may be among the processes.
    pub is_held: bool,
    pub processes: Option<BTreeSet<u32>>,
    /// Beyond what was in use when the worker last tested it.
    pub used_mib: Option<u64>,
    pub percent: Option<u32>,
    pub drives_a_display: bool,
}

impl Event {
    pub(crate) fn send(&self) {
        // If the write fails, the parent is gone, and the worker is about to be killed.
        drop(gpuwhy_sys::json_lines::send(self));
    }
}
