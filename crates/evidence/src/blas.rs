//! What the `blas` commands saw and did, and how NVBLAS is set up.

use crate::json::{apply, json_enum, json_struct, sparse_json_struct};
use crate::{ExitStatus, Quote};

#[apply(json_enum!)]
#[derive(Default)]
pub enum BlasAction {
    Run,
    Calibrate,
    Bench,
    Install,
    #[default]
    #[serde(other)]
    Unknown,
}

#[apply(sparse_json_struct!)]
pub struct Blas {
    pub action: BlasAction,
    pub job: Option<BlasJob>,
    /// The routines that the job called, summed over its processes.
    #[serde_with(skip_apply)]
    pub routines: Vec<BlasRoutine>,
    /// The CPU's BLAS and LAPACK libraries.
    pub libraries: Vec<BlasLibrary>,
    /// The widest of `AVX2` and `AVX-512` that the CPU has.
    pub cpu_vectors: Option<String>,
    /// Present if CUDA was started.
    pub gpu: Option<BlasGpu>,
    /// Why calls could not use the GPU, or why a calibration could not be used.
    pub problems: Vec<String>,
    pub calibrations: Vec<BlasCalibration>,
    pub curves: Vec<BlasCurve>,
    pub installation: Option<BlasInstallation>,
}

#[apply(json_struct!)]
pub struct BlasJob {
    pub command: Vec<String>,
    pub seconds: f64,
    pub cpu_seconds: f64,
    #[serde(rename = "ending")]
    pub exit_status: Option<ExitStatus>,
    /// How many programs loaded gpuwhy's BLAS library.
    pub processes: u64,
    /// A program such as docker or sbatch, which starts the real job elsewhere.
    pub launcher: Option<String>,
    /// Loaded files that do linear algebra without calling a shared BLAS by name.
    pub bypassing: Vec<String>,
}

#[apply(json_struct!)]
pub struct BlasRoutine {
    /// Such as `dgemm`, whichever of its names was called.
    pub name: String,
    pub calls: u64,
    pub gpu_calls: u64,
    /// Includes copying, waiting for other callers, and starting CUDA.
    pub gpu_seconds: f64,
    /// m, n and k, in column-major terms, of the calls with the least and the most work.
    pub smallest: Option<[u64; 3]>,
    pub largest: Option<[u64; 3]>,
    pub on_cpu: Vec<CpuCalls>,
}

#[apply(json_struct!)]
pub struct CpuCalls {
    pub reason: CpuReason,
    pub calls: u64,
    /// Estimated from a sample, for calls smaller than 96 cubed.
    pub seconds: f64,
}

/// Why a call stayed on the CPU.
#[apply(json_enum!)]
#[derive(Default)]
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
    Unsupported,
    Busy,
    #[default]
    #[serde(other)]
    Unknown,
}

#[apply(json_struct!)]
pub struct BlasLibrary {
    pub path: String,
    /// OpenBLAS's description of its build.
    pub configuration: Option<String>,
    /// The CPU model whose kernels OpenBLAS chose.
    pub kernels: Option<String>,
    pub threads: Option<u64>,
    /// Absent if no call was large enough to be considered for the GPU.
    pub calibrated: Option<bool>,
}

#[apply(json_struct!)]
pub struct BlasGpu {
    pub name: String,
    /// As CUDA numbers the visible GPUs.
    pub device: u32,
    /// The further GPUs of an nvblas.conf, over which large calls are spread.
    pub other_devices: Vec<u32>,
    pub cublas: String,
    pub start_seconds: f64,
}

#[apply(json_struct!)]
pub struct BlasCalibration {
    pub library: String,
    pub file: String,
    /// The stored calibration was still valid, so nothing was measured.
    pub was_current: bool,
    pub crossovers: Vec<Crossover>,
}

#[apply(json_struct!)]
pub struct Crossover {
    pub routine: String,
    /// The matrix size from which square calls go to the GPU; absent if none does.
    pub size: Option<u64>,
}

/// The timings of one routine and matrix shape at several sizes.
#[apply(json_struct!)]
pub struct BlasCurve {
    pub routine: String,
    pub shape: String,
    pub points: Vec<BlasPoint>,
    /// The GPU was faster than the CPU at this size and all larger ones.
    pub crossover: Option<u64>,
}

/// The median times of one call, with its inputs and result in ordinary host memory.
#[apply(json_struct!)]
pub struct BlasPoint {
    pub size: u64,
    /// m, n and k.
    pub dimensions: [u64; 3],
    pub cpu_seconds: f64,
    /// Through gpuwhy's library, on whichever device it chose.
    pub gpuwhy_seconds: f64,
    pub on_gpu: bool,
    /// With the call forced onto the GPU, if it would not have gone there.
    pub forced_seconds: Option<f64>,
    pub nvblas_default_seconds: Option<f64>,
    /// With the best of the NVBLAS settings that were tried, which is `nvblas_setting`.
    pub nvblas_seconds: Option<f64>,
    pub nvblas_setting: Option<String>,
}

#[apply(json_struct!)]
pub struct BlasInstallation {
    pub folder: String,
    pub library: String,
    pub launchers: Vec<String>,
}

/// NVBLAS's configuration file, and how NVBLAS is loaded.
#[apply(sparse_json_struct!)]
pub struct Nvblas {
    /// The entry of LD_PRELOAD or /etc/ld.so.preload that names NVBLAS.
    pub preload: Option<Quote>,
    pub preload_is_missing: bool,
    /// Absent if NVBLAS_CONFIG_FILE is not set and the working folder has none.
    pub file: Option<String>,
    /// Why `file` cannot be read.
    pub file_fault: Option<String>,
    pub cpu_library: Option<String>,
    /// Why `cpu_library` cannot be used.
    pub cpu_library_fault: Option<String>,
    pub gpus: Vec<u32>,
    pub lists_all_gpus: bool,
    pub log_file: Option<String>,
    pub log_is_unwritable: bool,
    pub disabled_routines: Vec<String>,
    /// The tuning keywords in the file.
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

    /// The time of all calls, wherever they ran.
    pub fn seconds(&self) -> f64 {
        self.routines.iter().map(|routine| routine.gpu_seconds + routine.cpu_seconds()).sum()
    }

    /// How many calls stayed on the CPU for `reason`, and their seconds.
    pub fn on_cpu(&self, reason: CpuReason) -> (u64, f64) {
        let all = self.routines.iter().flat_map(|routine| &routine.on_cpu);
        all.filter(|cpu| cpu.reason == reason).fold((0, 0.0), |(calls, seconds), cpu| {
            (cpu.calls.saturating_add(calls), seconds + cpu.seconds)
        })
    }
}
