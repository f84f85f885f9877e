//! What the `blas` commands saw and did, and NVBLAS's set-up.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ExitStatus, Quote};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum BlasAction {
    Run,
    Calibrate,
    Bench,
    Install,
    #[default]
    #[serde(other)]
    Unknown,
}

#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    Vec => #[serde(skip_serializing_if = "Vec::is_empty")],
)]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Blas {
    pub action: BlasAction,
    pub job: Option<BlasJob>,
    /// Those that the job called, over all its processes.
    #[serde_with(skip_apply)]
    pub routines: Vec<BlasRoutine>,
    /// The CPU's BLAS and LAPACK.
    pub libraries: Vec<BlasLibrary>,
    /// The widest of `AVX2` and `AVX-512` that the CPU has.
    pub cpu_vectors: Option<String>,
    /// Present if CUDA was started.
    pub gpu: Option<BlasGpu>,
    /// What kept calls from the GPU, or a calibration from being used.
    pub problems: Vec<String>,
    pub calibrations: Vec<BlasCalibration>,
    pub curves: Vec<BlasCurve>,
    pub installation: Option<BlasInstallation>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BlasJob {
    pub command: Vec<String>,
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub exit_status: Option<ExitStatus>,
    /// How many programs loaded the library.
    pub processes: u64,
    /// A program such as docker or sbatch, which starts the real job elsewhere.
    pub launcher: Option<String>,
    /// Loaded files that do linear algebra without calling a shared BLAS by name.
    pub bypassing: Vec<String>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BlasRoutine {
    /// Such as `dgemm`, whichever of its names was called.
    pub name: String,
    pub calls: u64,
    pub gpu_calls: u64,
    /// With copying, waiting for other callers, and starting CUDA.
    pub gpu_seconds: f64,
    /// m, n and k, in column-major terms, of the calls with the least and the most work.
    pub smallest: Option<[u64; 3]>,
    pub largest: Option<[u64; 3]>,
    pub on_cpu: Vec<CpuCalls>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CpuCalls {
    pub reason: CpuReason,
    pub calls: u64,
    /// Estimated from a sample, for calls smaller than 64 cubed.
    pub seconds: f64,
}

/// Why a call stayed on the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CpuReason {
    TooSmall,
    StartUp,
    NoGpu,
    NoCusolver,
    NoRoom,
    Failed,
    Forked,
    Disabled,
    Invalid,
    Singular,
    Precision,
    #[default]
    #[serde(other)]
    Unknown,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BlasLibrary {
    pub path: String,
    /// OpenBLAS's description of itself, and the kernels that it chose.
    pub configuration: Option<String>,
    pub kernels: Option<String>,
    pub threads: Option<u64>,
    /// Absent if no call was large enough to be weighed.
    pub calibrated: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BlasGpu {
    pub name: String,
    /// As CUDA numbers the visible GPUs.
    pub device: u32,
    pub cublas: String,
    pub start_seconds: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BlasCalibration {
    pub library: String,
    pub file: String,
    /// It was already there, and still applies.
    pub was_current: bool,
    pub crossovers: Vec<Crossover>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Crossover {
    pub routine: String,
    /// The order from which square calls go to the GPU; absent if none does.
    pub size: Option<u64>,
}

/// One routine at one shape, by size.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BlasCurve {
    pub routine: String,
    pub shape: String,
    pub points: Vec<BlasPoint>,
    /// The smallest of the sizes from which on the GPU was faster than the CPU.
    pub crossover: Option<u64>,
}

/// Medians, from ordinary memory to ordinary memory.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BlasPoint {
    pub size: u64,
    /// m, n and k.
    pub dimensions: [u64; 3],
    pub cpu_seconds: f64,
    /// Through the library, wherever it chose to run the call.
    pub gpuwhy_seconds: f64,
    pub on_gpu: bool,
    /// With the call forced onto the GPU, if it would not have gone there.
    pub forced_seconds: Option<f64>,
    pub nvblas_default_seconds: Option<f64>,
    /// With the best of the settings that were tried.
    pub nvblas_seconds: Option<f64>,
    pub nvblas_setting: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BlasInstallation {
    pub folder: String,
    pub library: String,
    pub launchers: Vec<String>,
}

/// NVBLAS's configuration file, and how NVBLAS is loaded.
#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    Vec => #[serde(skip_serializing_if = "Vec::is_empty")],
)]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Nvblas {
    /// The entry of LD_PRELOAD or /etc/ld.so.preload that names it.
    pub preload: Option<Quote>,
    pub preload_is_missing: bool,
    /// Absent if NVBLAS_CONFIG_FILE is not set and the working folder has none.
    pub file: Option<String>,
    /// Why it cannot be read.
    pub file_fault: Option<String>,
    pub cpu_library: Option<String>,
    /// Why it cannot serve.
    pub cpu_library_fault: Option<String>,
    pub gpus: Vec<u32>,
    pub lists_all_gpus: bool,
    pub log_file: Option<String>,
    pub log_is_unwritable: bool,
    pub disabled_routines: Vec<String>,
    /// The keywords that tune NVBLAS's own engine.
    pub tuning: Vec<String>,
    pub bad_lines: Vec<Quote>,
}

impl BlasRoutine {
    pub fn cpu_seconds(&self) -> f64 {
        self.on_cpu.iter().fold(0.0, |sum, calls| sum + calls.seconds)
    }
}

impl Blas {
    pub fn calls(&self) -> u64 {
        self.routines.iter().map(|routine| routine.calls).fold(0, u64::saturating_add)
    }

    pub fn gpu_calls(&self) -> u64 {
        self.routines.iter().map(|routine| routine.gpu_calls).fold(0, u64::saturating_add)
    }

    /// Of all calls, wherever they ran.
    pub fn seconds(&self) -> f64 {
        self.routines.iter().map(|routine| routine.gpu_seconds + routine.cpu_seconds()).sum()
    }

    /// The calls that stayed on the CPU for `reason`, and their seconds.
    pub fn on_cpu(&self, reason: CpuReason) -> (u64, f64) {
        let all = self.routines.iter().flat_map(|routine| &routine.on_cpu);
        let add = |(calls, seconds): (u64, f64), own: &CpuCalls| {
            (calls.saturating_add(own.calls), seconds + own.seconds)
        };
        all.filter(|own| own.reason == reason).fold((0, 0.0), add)
    }
}
