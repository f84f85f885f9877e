//! The repeated runs of one command under `compare --run`.

use crate::json::{apply, json_struct, sparse_json_struct};
use crate::{Evidence, ExitStatus, Job, Kernel, Line, OutputFile, Quote, Rate, Steps};

#[apply(sparse_json_struct!)]
pub struct Repeats {
    /// The shell command as it was given, with its `{NAME}`s.
    pub template: Option<String>,
    pub varied: Vec<Varied>,
    /// An id shared by the commands that were run in turn, whose runs can therefore be paired.
    pub experiment: Option<String>,
    /// How often the results could be checked to stop early. Absent for a fixed number of runs.
    #[serde(rename = "looks")]
    pub interim_checks: Option<u32>,
    /// The very first run, with whatever caches it had to fill.
    pub first: Option<Run>,
    /// The successful runs after the warm-up, in order.
    pub runs: Vec<Run>,
    pub failure: Option<FailedRun>,
    /// The first line of standard output that changed from run to run, in both versions.
    #[serde(rename = "unlike_itself")]
    pub differs_between_runs: Vec<Quote>,
    /// The first line of standard output that differed from the baseline's, in both versions.
    #[serde(rename = "unlike_baseline")]
    pub differs_from_baseline: Vec<Quote>,
}

/// One value of a `--vary`.
#[apply(json_struct!)]
pub struct Varied {
    pub name: String,
    pub text: String,
    /// It was set in the environment, since no command has a `{NAME}` for it.
    pub is_exported: bool,
    /// Only commands that share this value are compared with each other.
    pub is_condition: bool,
}

#[apply(sparse_json_struct!)]
pub struct Run {
    pub wall_seconds: f64,
    /// Absent, like the three that follow, if the run was not seen to use a GPU.
    pub start_up_seconds: Option<f64>,
    pub steady_seconds: Option<f64>,
    pub jit_seconds: Option<f64>,
    pub gpu_seconds: Option<f64>,
    pub peak_mib: Option<u64>,
    pub fixed_mib: Option<u64>,
    pub allocated_mib: Option<u64>,
    pub host_peak_mib: Option<u64>,
    pub kernels: Vec<Kernel>,
    pub lines: Vec<Line>,
    pub steps: Option<Steps>,
    pub printed_rates: Vec<Rate>,
    pub outputs: Vec<OutputFile>,
}

#[apply(json_struct!)]
pub struct FailedRun {
    /// Counted from 1, warm-up runs included.
    pub number: u32,
    #[serde(rename = "ending")]
    pub exit_status: Option<ExitStatus>,
    /// The end of its error output.
    pub last_lines: Vec<String>,
}

impl Run {
    /// The `path` under which a command's standard output is hashed.
    pub const STANDARD_OUTPUT: &str = "standard output";

    pub fn of(job: &Job) -> Self {
        let on_gpu = |seconds: f64| (!job.gpus.is_empty()).then_some(seconds);
        // Kernels that were seen only at the start stand for all of the GPU's time.
        let seen = || job.kernels.iter().map(|kernel| kernel.seconds).sum::<f64>().max(1e-9);
        let scale = job.kernels_until_seconds.map_or(1.0, |_| job.time.gpu_busy_seconds / seen());
        let scaled = |kernel: &Kernel| Kernel { seconds: scale * kernel.seconds, ..kernel.clone() };
        let matters = |kernel: &Kernel| kernel.seconds >= job.time.gpu_busy_seconds / 100.0;
        let costs = |line: &&Line| line.seconds() >= job.steady.seconds / 100.0;
        Self {
            wall_seconds: job.wall_seconds,
            start_up_seconds: on_gpu(job.start_up.seconds),
            steady_seconds: on_gpu(job.steady.seconds),
            jit_seconds: on_gpu(job.time.jit_seconds),
            gpu_seconds: on_gpu(job.time.gpu_busy_seconds),
            peak_mib: job.memory.peak_mib,
            fixed_mib: job.memory.fixed_mib,
            allocated_mib: job.memory.allocated_mib,
            host_peak_mib: Some(job.memory.host_peak_mib).filter(|mib| *mib > 0),
            kernels: job.kernels.iter().map(scaled).filter(matters).collect(),
            lines: job.lines.iter().filter(costs).cloned().collect(),
            steps: job.steps.clone(),
            printed_rates: job.printed_rates.clone(),
            outputs: job.outputs.clone(),
        }
    }
}

impl Repeats {
    /// The values that only some commands share, such as `SIZE=256`.
    pub fn condition(&self) -> Option<String> {
        let shared = self.varied.iter().filter(|value| value.is_condition);
        let words: Vec<String> =
            shared.map(|value| format!("{}={}", value.name, value.text)).collect();
        (!words.is_empty()).then(|| words.join(" "))
    }

    /// The evidence of the run of median length, with the measurements of all runs attached.
    pub fn with_runs(mut self, mut profiled: Vec<Evidence>) -> Evidence {
        self.runs = profiled.iter().filter_map(|run| run.job.as_ref().map(Run::of)).collect();
        let seconds = |run: &Evidence| run.job.as_ref().map_or(0.0, |job| job.wall_seconds);
        profiled.sort_by(|a, b| seconds(a).total_cmp(&seconds(b)));
        let middle = profiled.len() / 2;
        Evidence { repeats: Some(self), ..profiled.into_iter().nth(middle).unwrap_or_default() }
    }
}
