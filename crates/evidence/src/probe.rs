//! What `probe` measured.

use std::collections::BTreeMap;

use crate::json::{apply, json_enum, json_struct, required_json, sparse_json_struct};
use crate::{Api, ApiError, Arch, PciAddress, Quote};

#[apply(sparse_json_struct!)]
pub struct Probe {
    pub seconds: f64,
    /// The start of the driver, which all GPUs share.
    pub driver: TestResults,
    /// Every device that CUDA offers, in CUDA's order.
    #[serde_with(skip_apply)]
    pub gpus: Vec<ProbedGpu>,
    /// One entry for each direction.
    #[serde_with(skip_apply)]
    pub pairs: Vec<ProbedPair>,
    /// Tests of earlier runs that got stuck in the driver, or during which the machine went down.
    pub unfinished: Vec<Unfinished>,
    /// The codes of the Xids that were logged during the tests.
    pub logged_xids: Vec<u32>,
    pub logged_lockup: bool,
    pub data: Option<DataRead>,
}

impl Probe {
    pub const SOURCE: &str = "gpuwhy probe";

    pub fn tested_nothing(&self) -> bool {
        self.gpus.iter().all(|gpu| gpu.tests.skipped.is_some())
    }

    /// The results for the GPUs and for the pairs.
    pub fn all_results(&self) -> impl Iterator<Item = &TestResults> {
        let of_pairs = self.pairs.iter().flat_map(|pair| [&pair.direct, &pair.staged]);
        self.gpus.iter().map(|gpu| &gpu.tests).chain(of_pairs)
    }

    /// The source and the destination of a pair.
    pub fn gpus_of(&self, pair: &ProbedPair) -> Option<[&ProbedGpu; 2]> {
        Some([self.gpus.get(pair.from_cuda_index)?, self.gpus.get(pair.to_cuda_index)?])
    }
}

#[apply(sparse_json_struct!)]
pub struct ProbedGpu {
    /// Its CUDA device number, which is also its index in `gpus`.
    pub cuda_index: usize,
    /// Its index in nvidia-smi, by which reports name it.
    pub index: Option<u32>,
    pub address: Option<PciAddress>,
    pub name: String,
    pub hardware: Hardware,
    /// It is a MIG instance or a virtual GPU, which has only a part of the hardware.
    pub partial: bool,
    /// What showed that something else was using it, before the tests or between them.
    pub busy: Option<String>,
    pub tests: TestResults,
    pub libraries: Vec<TestResults>,
}

impl ProbedGpu {
    pub fn label(&self) -> String {
        match self.index {
            Some(index) if self.partial => format!("GPU {index} (CUDA device {})", self.cuda_index),
            Some(index) => format!("GPU {index}"),
            None => format!("CUDA device {}", self.cuda_index),
        }
    }
}

/// A GPU's specifications, as the driver reports them.
#[apply(sparse_json_struct!)]
pub struct Hardware {
    pub compute_capability: Option<Arch>,
    pub multiprocessors: Option<u32>,
    pub clock_mhz: Option<u32>,
    pub memory_clock_mhz: Option<u32>,
    pub memory_bus_bits: Option<u32>,
    /// How many times faster FP32 is than FP64.
    pub fp64_ratio: Option<u32>,
    /// It shares the CPU's memory.
    pub integrated: bool,
    /// The CPU socket that it is attached to.
    pub socket: Option<u32>,
    pub nvlinks_to_switches: u32,
    /// The GPU at the other end of each active NVLink.
    pub nvlinks_to_gpus: Vec<PciAddress>,
}

/// The results of one group of tests.
#[apply(sparse_json_struct!)]
pub struct TestResults {
    /// Why the tests were not run.
    pub skipped: Option<String>,
    /// The library whose start was tested.
    pub library: Option<LibraryFile>,
    pub starts: Vec<Start>,
    #[serde(rename = "figures")]
    pub readings: BTreeMap<Metric, Reading>,
    pub verified_bytes: u64,
    pub wrong: Vec<WrongData>,
    pub failure: Option<Failure>,
}

impl TestResults {
    pub fn value(&self, metric: Metric) -> Option<f64> {
        self.readings.get(&metric).map(|reading| reading.value)
    }

    /// Whether the tests finished and every result was correct.
    pub fn passed(&self) -> bool {
        self.verified_bytes > 0 && self.wrong.is_empty() && self.failure.is_none()
    }
}

#[apply(json_struct!)]
pub struct LibraryFile {
    pub api: Api,
    pub path: String,
}

/// How long something took to start.
#[apply(json_struct!)]
pub struct Start {
    /// `driver`, `context`, `kernels`, or a library's name.
    pub name: String,
    pub seconds: f64,
    /// The GPU memory that it took.
    pub memory_mib: Option<u64>,
}

#[apply(required_json!)]
#[derive(Copy, Eq, PartialOrd, Ord)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    /// From the launch of an empty kernel to the end of the wait for it.
    LaunchMicroseconds,
    PinnedUploadGbPerSecond,
    PinnedDownloadGbPerSecond,
    PageableUploadGbPerSecond,
    PageableDownloadGbPerSecond,
    /// Bytes read plus bytes written.
    MemoryGbPerSecond,
    Fp32Tflops,
    Fp64Tflops,
    PeerGbPerSecond,
    /// A copy of four bytes.
    PeerMicroseconds,
    #[serde(other)]
    Unknown,
}

/// A measured value, and how it compares with what is expected.
#[apply(json_struct!)]
pub struct Reading {
    /// In the unit that its key names.
    pub value: f64,
    /// The value expected of this hardware.
    pub reference: Option<ExpectedValue>,
    /// The median of the GPUs or pairs of the same kind.
    pub siblings: Option<f64>,
    /// Absent when there is nothing to compare it with.
    pub grade: Option<Grade>,
}

#[apply(json_struct!)]
pub struct ExpectedValue {
    /// Such as `PCIe 5 x16`.
    pub name: String,
    pub value: f64,
}

#[apply(json_enum!)]
pub enum Grade {
    Normal,
    /// Worse than usual, but seen on healthy machines too.
    Weak,
    Slow,
    #[serde(other)]
    Unknown,
}

#[apply(json_struct!)]
pub struct WrongData {
    pub step: String,
    /// How many of the 32-bit `words` were wrong.
    pub wrong_words: u64,
    pub words: u64,
}

#[apply(json_struct!)]
pub struct Failure {
    pub step: String,
    /// Whether the step starts something, rather than tests it.
    pub at_start: bool,
    pub kind: FailureKind,
    /// The decoded error, the signal, or the time that was waited.
    pub detail: String,
    pub error: Option<ApiError>,
}

impl Failure {
    /// `hung in the FP32 test, with no answer in 8 s`.
    pub fn describe(&self) -> String {
        let verb = match self.kind {
            FailureKind::Hang => "hung",
            FailureKind::Crash => "crashed",
            FailureKind::Error => "failed",
        };
        format!("{verb} in {}, with {}", self.step, self.detail)
    }

    pub fn quote(&self, subject: &str) -> Quote {
        Quote::new(Probe::SOURCE, format!("{subject} {}", self.describe()))
    }
}

#[apply(json_enum!)]
#[derive(Default)]
pub enum FailureKind {
    Hang,
    Crash,
    #[default]
    #[serde(other)]
    Error,
}

#[apply(json_struct!)]
pub struct ProbedPair {
    pub from_cuda_index: usize,
    pub to_cuda_index: usize,
    pub route: Route,
    /// Whether the driver says that direct copies are possible.
    pub peer_access: Option<bool>,
    pub direct: TestResults,
    /// Copies through pinned host memory.
    pub staged: TestResults,
}

#[apply(json_struct!)]
#[derive(Copy, Eq)]
pub struct Route {
    pub path: PathKind,
    pub nvlinks: Option<u32>,
    /// Why direct traffic might lock the machine up.
    pub risk: Option<Risk>,
}

#[apply(json_enum!)]
#[derive(Default)]
pub enum PathKind {
    Nvlink,
    Switch,
    HostBridge,
    AcrossSockets,
    #[default]
    #[serde(other)]
    Unknown,
}

#[apply(json_enum!)]
pub enum Risk {
    AcsRedirects,
    AcsUnreadable,
    VirtualMachine,
    #[serde(other)]
    UnknownPath,
}

/// A test of an earlier run that never ended.
#[apply(json_struct!)]
pub struct Unfinished {
    /// Such as `direct copies from GPU 2 to GPU 3`.
    pub test: String,
    pub addresses: Vec<PciAddress>,
    pub direct: bool,
    /// True if its process could not be killed. False if the machine went down.
    pub stuck: bool,
    /// The file that recorded the test's start.
    pub journal: String,
    /// Only root can remove that file.
    pub needs_root: bool,
}

impl Unfinished {
    pub fn describe(&self) -> String {
        let event = if self.stuck { "the driver got stuck" } else { "the machine went down" };
        format!("{event} while an earlier probe ran {}", self.test)
    }
}

#[apply(json_struct!)]
pub struct DataRead {
    pub path: String,
    pub files: u64,
    pub bytes: u64,
    pub seconds: f64,
    pub readers: u32,
    /// Files whose file system does not let the page cache be bypassed.
    pub cached_files: u64,
    pub unreadable_files: u64,
}
