//! Links and traffic between GPUs, as pasted tools and benchmarks show them.

use crate::Quote;
use crate::json::{apply, json_enum, json_struct, sparse_json_struct};

/// What is known about traffic between GPUs.
#[apply(sparse_json_struct!)]
pub struct Peers {
    pub paths: Vec<PeerPath>,
    pub access: Vec<PeerAccess>,
    pub measurements: Vec<Measurement>,
    pub ranks: Vec<Rank>,
}

#[apply(json_struct!)]
pub struct PeerPath {
    pub from: u32,
    pub to: u32,
    /// As `nvidia-smi topo -m` names it: `NV12`, `PIX`, `SYS`.
    pub path: String,
}

impl PeerPath {
    pub fn is_nvlink(&self) -> bool {
        self.path.starts_with("NV")
    }
}

#[apply(json_struct!)]
pub struct PeerAccess {
    pub from: u32,
    pub to: u32,
    pub possible: bool,
    pub quote: Quote,
}

/// One cell of a benchmark's matrix.
#[apply(json_struct!)]
pub struct Measurement {
    /// What `value` is, with its unit.
    pub measure: Measure,
    pub from: u32,
    pub to: u32,
    pub value: f64,
    pub quote: Quote,
}

#[apply(json_enum!)]
#[derive(Default)]
pub enum Measure {
    DirectGbPerSecond,
    StagedGbPerSecond,
    DirectBothWaysGbPerSecond,
    StagedBothWaysGbPerSecond,
    DirectLatencyMicroseconds,
    /// From a CPU node to a GPU.
    UploadGbPerSecond,
    #[default]
    #[serde(other)]
    Unknown,
}

/// A process of a parallel job, and the GPU that it uses.
#[apply(json_struct!)]
pub struct Rank {
    pub rank: u32,
    pub pid: u32,
    pub host: String,
    /// The GPU's PCI address, or only its bus.
    pub device: String,
    /// The GPU's CUDA device number in that process.
    pub ordinal: u32,
    /// Counts the job's runs in one log, so that a rerun does not look like a second process.
    pub run: u32,
    pub quote: Quote,
}
