//! What watching a job showed. docs/run.md says how each figure is measured.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Job {
    /// With all but its harmless words masked, unless `--identify` was given.
    pub command: Vec<String>,
    /// It was already running, so the times start when gpuwhy began to watch.
    pub attached: bool,
    /// Absent while it runs, and when gpuwhy did not start it.
    #[serde(rename = "ending")]
    pub exit_status: Option<ExitStatus>,
    pub still_running: bool,
    /// Present when the command only starts the real job somewhere else.
    pub launcher: Option<Launcher>,
    pub tracing: Tracing,
    pub wall_seconds: f64,
    /// Its parts add up to `wall_seconds`.
    pub time: Split,
    /// Until the GPU's work reached its usual pace.
    pub start_up: Phase,
    pub steady: Phase,
    /// The moments between its last work on the GPU and its exit.
    pub exit_seconds: f64,
    /// The GPUs on which it had a context.
    pub gpus: Vec<JobGpu>,
    /// Whether one of its processes started CUDA, with a context or without.
    pub started_cuda: bool,
    /// Whether its use of a GPU would have been seen.
    pub gpus_watched: bool,
    pub memory: JobMemory,
    /// By library, the dearest first.
    pub jit: Vec<Jit>,
    /// What it compiled with, apart from the driver.
    pub compilers: Vec<String>,
    /// The kernels that took longest.
    pub kernels: Vec<Kernel>,
    /// Present when most of its work came after the last window: `kernels` are of this long only.
    pub kernels_until_seconds: Option<f64>,
    /// Such as `torch`, by the libraries that it loaded.
    pub frameworks: Vec<String>,
    /// The cores that it may run on.
    pub cpu_cores: u32,
    pub cpu_quota_cores: Option<f64>,
    /// What it waited longest to read or write.
    pub slow_files: Vec<String>,
    pub weight_files: Vec<String>,
    /// It listens for connections, and did not end by itself.
    pub is_server: bool,
    pub outputs: Vec<OutputFile>,
}

impl Job {
    pub fn has_succeeded(&self) -> bool {
        self.exit_status == Some(ExitStatus::Code(0))
    }

    pub fn has_failed(&self) -> bool {
        self.exit_status.is_some_and(|exit_status| exit_status != ExitStatus::Code(0))
    }

    /// Whether it was told to end, by SIGHUP, SIGINT or SIGTERM, itself or through a shell.
    pub fn was_stopped(&self) -> bool {
        matches!(
            self.exit_status,
            Some(ExitStatus::Signal(1 | 2 | 15) | ExitStatus::Code(129 | 130 | 143))
        )
    }

    pub fn has_crashed(&self) -> bool {
        self.has_failed() && !self.was_stopped()
    }

    pub fn uses(&self, framework: &str) -> bool {
        self.frameworks.iter().any(|name| name == framework)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExitStatus {
    #[serde(rename = "exit_status")]
    Code(u8),
    Signal(u8),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Launcher {
    pub name: String,
    /// The command that runs gpuwhy where the job runs.
    pub command: Vec<String>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Tracing {
    /// `off` unless some process was really traced.
    pub mode: TraceMode,
    pub cupti: Option<String>,
    /// Why some or all of the job was only sampled.
    pub fallback: Option<String>,
    /// Whether `gpu_busy_seconds`, `copy_seconds` and the kernels' times rest on samples.
    pub is_estimate: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TraceMode {
    Off,
    Windows,
    Full,
    #[default]
    #[serde(other)]
    Unknown,
}

/// Each moment belongs to one part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Split {
    pub before_cuda_seconds: f64,
    /// Starting the driver and making contexts. Only tracing tells it from its neighbours.
    pub context_seconds: f64,
    pub jit_seconds: f64,
    pub gpu_busy_seconds: f64,
    /// Copies to and from the GPU, while no kernel ran.
    pub copy_seconds: f64,
    pub gpu_idle_seconds: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Phase {
    pub seconds: f64,
    pub time: Split,
    /// A part of `copy_seconds`.
    pub pageable_copy_seconds: f64,
    /// This, the next four and `host.seconds` are estimates that add up to the time before CUDA
    /// and the GPU's idle time.
    pub compiling_seconds: f64,
    pub importing_seconds: f64,
    pub reading_weights_seconds: f64,
    /// Idle for microseconds at a time, between one launch and the next.
    pub launch_gap_seconds: f64,
    /// As by Ctrl-Z.
    pub stopped_seconds: f64,
    /// The time in unbroken stretches of seconds without any work on the GPU.
    pub pause_seconds: f64,
    pub host: HostActivity,
    pub traced: Traced,
}

/// What the job's processes did while nothing else explains an idle GPU. Shares are of that time.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HostActivity {
    pub seconds: f64,
    pub cpu_cores: f64,
    /// Threads that ran, or waited for a core.
    pub runnable_threads: f64,
    /// A process that drives the GPU was computing, and not just spinning until the GPU was done.
    pub main_cpu_share: f64,
    /// The busiest other process was computing.
    pub worker_cpu_share: f64,
    pub busy_workers: f64,
    pub io_wait_share: f64,
    pub read_bytes_per_second: f64,
    pub sleep_share: f64,
    /// It waited for something to be typed.
    pub terminal_share: f64,
    /// Of the cgroup's periods, those in which its CPU quota ran out.
    pub throttled_share: f64,
    /// Some task of the cgroup was stalled.
    pub cpu_pressure_share: Option<f64>,
    pub io_pressure_share: Option<f64>,
}

/// What was counted while tracing was on, on all of the job's GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Traced {
    pub seconds: f64,
    pub kernels: u64,
    pub kernel_seconds: f64,
    pub copies: u64,
    pub copy_bytes: u64,
    pub copy_seconds: f64,
    pub copy_to_host_seconds: f64,
    /// A job that launches very fast has its launches counted instead, for this long.
    pub counted_seconds: f64,
    pub counted_launches: u64,
}

/// Times are of the steady state.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JobGpu {
    /// As in `gpus`.
    pub index: Option<u32>,
    pub busy_seconds: f64,
    /// The part of that with only NCCL's kernels, which also run while they wait for another GPU.
    pub collective_seconds: f64,
    /// How long other jobs' work ran.
    pub others_seconds: f64,
    pub other_processes: Vec<crate::Process>,
    /// The most that others held at once.
    pub others_memory_mib: u64,
    /// How long several of the job's own processes competed, and how many at most.
    #[serde(rename = "own_rivalry_seconds")]
    pub contention_seconds: f64,
    #[serde(rename = "own_rivals")]
    pub contending_processes: u32,
    /// How long it was busy with its clocks held down, in the whole job.
    #[serde(rename = "held_down_seconds")]
    pub throttled_seconds: f64,
    pub peak_memory_mib: Option<u64>,
    /// Kernels and copies, in equal steps from the job's start to its end.
    pub timeline_percent: Vec<u8>,
}

/// GPU figures are for all of the job's GPUs together.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JobMemory {
    pub peak_mib: Option<u64>,
    /// Contexts, and the code and stacks of libraries. With `allocated_mib` it makes the peak.
    pub fixed_mib: Option<u64>,
    pub allocated_mib: Option<u64>,
    /// It allocated managed memory, which NVML does not count.
    pub has_managed: Option<bool>,
    /// The last one.
    pub failed_allocation: Option<FailedAllocation>,
    /// The resident memory of its largest process.
    pub host_peak_mib: u64,
    /// The processes of its cgroup that the kernel killed for lack of host memory.
    pub host_oom_kills: u64,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct FailedAllocation {
    /// Absent when it was a context that did not fit.
    pub bytes: Option<u64>,
    /// What the job had allocated by then.
    pub held_bytes: u64,
    pub at_seconds: f64,
    /// How long the GPU was busy for the job afterwards.
    pub busy_afterwards_seconds: f64,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Jit {
    /// Absent for PTX that is in none of the job's files, as when it is made at run time.
    pub library: Option<String>,
    pub seconds: f64,
    /// Modules that came from the cache.
    pub hits: u64,
    /// Modules that were compiled, and those of them that did not reach the cache.
    pub misses: u64,
    pub unsaved: u64,
    /// The time or the library was inferred, and not traced.
    pub is_estimate: bool,
}

impl Jit {
    /// The library's file name, without its folder.
    pub fn library_name(&self) -> Option<&str> {
        self.library.as_ref()?.rsplit('/').next()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Kernel {
    pub name: String,
    /// Its share of `gpu_busy_seconds`.
    pub seconds: f64,
    pub mean_microseconds: f64,
    pub traced_launches: u64,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OutputFile {
    pub path: String,
    /// Both are absent when it could not be read.
    pub bytes: Option<u64>,
    pub sha256: Option<String>,
}
