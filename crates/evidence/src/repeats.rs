//! Several runs of one command.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Evidence, ExitStatus, Job, Kernel, OutputFile, Quote};

#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    Vec => #[serde(skip_serializing_if = "Vec::is_empty")],
)]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Repeats {
    /// The shell command as it was given, with its `{NAME}`s.
    pub template: Option<String>,
    pub varied: Vec<Varied>,
    /// Commands with the same value took turns, so that their runs can be paired.
    pub experiment: Option<String>,
    /// How many chances the runs had to stop on a clear result, if they were not fixed in number.
    pub looks: Option<u32>,
    /// The very first run, with whatever caches it had to fill.
    pub first: Option<Run>,
    /// The successful runs after the warm-up, in order.
    pub runs: Vec<Run>,
    pub failure: Option<FailedRun>,
    /// The first line of standard output that changed from run to run, both ways.
    pub unlike_itself: Vec<Quote>,
    /// The same against the baseline.
    pub unlike_baseline: Vec<Quote>,
}

/// One value of a `--vary`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Varied {
    pub name: String,
    pub text: String,
    /// It was set in the environment, since no command has a place for it.
    pub is_exported: bool,
    /// Only commands that share this value are compared with each other.
    pub is_condition: bool,
}

#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    Vec => #[serde(skip_serializing_if = "Vec::is_empty")],
)]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Run {
    pub wall_seconds: f64,
    /// This and the next two are absent when it was not seen to use a GPU.
    pub start_up_seconds: Option<f64>,
    pub jit_seconds: Option<f64>,
    pub gpu_seconds: Option<f64>,
    pub peak_mib: Option<u64>,
    pub fixed_mib: Option<u64>,
    pub allocated_mib: Option<u64>,
    pub host_peak_mib: Option<u64>,
    pub kernels: Vec<Kernel>,
    pub outputs: Vec<OutputFile>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct FailedRun {
    /// Counted from 1, with the warm-up.
    pub number: u32,
    pub exit_status: Option<ExitStatus>,
    /// The end of its error output.
    pub last_lines: Vec<String>,
}

impl Run {
    /// The `path` under which a command's standard output is hashed.
    pub const STANDARD_OUTPUT: &str = "standard output";

    pub fn of(job: &Job) -> Self {
        let on_gpu = |seconds: f64| (!job.gpus.is_empty()).then_some(seconds);
        let matters = |kernel: &&Kernel| kernel.seconds >= job.time.gpu_busy_seconds / 100.0;
        Self {
            wall_seconds: job.wall_seconds,
            start_up_seconds: on_gpu(job.start_up.seconds),
            jit_seconds: on_gpu(job.time.jit_seconds),
            gpu_seconds: on_gpu(job.time.gpu_busy_seconds),
            peak_mib: job.memory.peak_mib,
            fixed_mib: job.memory.fixed_mib,
            allocated_mib: job.memory.allocated_mib,
            host_peak_mib: Some(job.memory.host_peak_mib).filter(|mib| *mib > 0),
            kernels: job.kernels.iter().filter(matters).cloned().collect(),
            outputs: job.outputs.clone(),
        }
    }
}

impl Repeats {
    /// `SIZE=256`.
    pub fn condition(&self) -> Option<String> {
        let shared = self.varied.iter().filter(|own| own.is_condition);
        let words: Vec<String> = shared.map(|own| format!("{}={}", own.name, own.text)).collect();
        (!words.is_empty()).then(|| words.join(" "))
    }

    /// The evidence of the run of median length, with the figures of them all.
    pub fn with_runs(mut self, mut watched: Vec<Evidence>) -> Evidence {
        self.runs = watched.iter().filter_map(|own| own.job.as_ref().map(Run::of)).collect();
        let seconds = |own: &Evidence| own.job.as_ref().map_or(0.0, |job| job.wall_seconds);
        watched.sort_by(|a, b| seconds(a).total_cmp(&seconds(b)));
        let middle = watched.len() / 2;
        Evidence { repeats: Some(self), ..watched.into_iter().nth(middle).unwrap_or_default() }
    }
}
