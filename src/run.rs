//! `gpuwhy run`: profiles a job, and reports on it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use clap::{Args, ValueEnum};
use gpuwhy_diagnose::analysis::code;
use gpuwhy_evidence::{ExitStatus, TraceMode};
use gpuwhy_privacy::Lookup;
use gpuwhy_profile::{FinishedProfile, Options, Profiler, experiment};
use gpuwhy_report::Report;
use gpuwhy_sys::Machine;
use gpuwhy_sys::process::Child;

use crate::job;
use crate::output::{self, Coverage, Output, RecordingFile, Status};

/// How often `-v` logs the state of the job.
const LOG_INTERVAL: Duration = Duration::from_secs(5);
const LIBRARY: &[u8] = include_bytes!(env!("GPUWHY_AGENT_LIBRARY"));

const EXAMPLES: &str = "\
Examples:
  gpuwhy run -- python train.py
  gpuwhy run --report run.json --output-file model.pt -- python train.py
  gpuwhy run --record job.jsonl.gz -- python train.py
  gpuwhy run --duration 5m -- vllm serve MODEL
  gpuwhy run --pid 4242 --duration 30s

The report goes to standard error. The exit status is the job's: 128+N for a signal, 127 for a missing command, 125 if gpuwhy could not start it. --fail-on can turn a 0 into 1.";

pub const TRACE_HELP: &str = "Trace kernels and copies in short windows, in full (which slows a job with many small kernels), or not at all";

#[derive(Clone, Copy, ValueEnum)]
pub enum Trace {
    Windows,
    Full,
    Off,
}

impl Trace {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

/// The arguments of the helper that profiles one run for `compare`.
#[derive(Args)]
pub struct Attempt {
    evidence_file: PathBuf,
    #[arg(long)]
    trace: Trace,
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The job, with its arguments
    #[arg(trailing_var_arg = true, required_unless_present = "pid")]
    command: Vec<OsString>,
    #[arg(long, value_name = "MODE", default_value = "windows", help = TRACE_HELP)]
    trace: Trace,
    /// Report after this long, such as 90, 30s or 5m, and let the job go on
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    /// Attach to a job that is already running, by sampling, until it ends or Ctrl-C
    #[arg(long, conflicts_with_all = ["command", "trace", "capture_stderr"])]
    pid: Option<u32>,
    /// Also explain the job's error output, which then is a pipe and no terminal
    #[arg(long)]
    capture_stderr: bool,
    /// Record the hash of a file that the job writes; may be repeated
    #[arg(long, value_name = "FILE")]
    output_file: Vec<PathBuf>,
    /// Also save the raw events, from which `gpuwhy explain` gives the same report
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let in_seconds =
        text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let found = in_seconds.or_else(|| humantime::parse_duration(text).ok());
    found.filter(|time| !time.is_zero()).ok_or_else(|| "give a time such as 90, 30s or 5m".into())
}

fn options(trace: Trace) -> Options {
    let trace = match trace {
        Trace::Windows => TraceMode::Windows,
        Trace::Full => TraceMode::Full,
        Trace::Off => TraceMode::Off,
    };
    Options {
        trace,
        library: LIBRARY,
        capture_stderr: false,
        output_files: Vec::new(),
        keeps_events: false,
        fill_verdicts: code::fill_verdicts,
    }
}

pub fn attempt(Attempt { evidence_file, trace, command }: &Attempt) -> anyhow::Result<Status> {
    experiment::serve_attempt(evidence_file, || {
        let options = Options { capture_stderr: true, ..options(*trace) };
        let (profiler, mut job) = Profiler::start(&Machine::current(), command, options)?;
        Ok(profiler.finish(job.wait(None)).summarize())
    })?;
    Ok(Status::Success)
}

/// Returns the exit status.
pub fn run(arguments: Arguments, output: &Output) -> anyhow::Result<u8> {
    let Arguments { command, trace, duration, pid, capture_stderr, output_file, record } =
        arguments;
    let machine = Machine::current();
    let (output_files, keeps_events) = (output_file.clone(), record.is_some());
    let options = Options { capture_stderr, output_files, keeps_events, ..options(trace) };
    let lookup = Lookup::new(&machine, pid);
    let written: Vec<PathBuf> = output_file.iter().chain(&record).cloned().collect();
    let recording =
        record.map(|file| RecordingFile::choose(file, &output_file, output)).transpose();

    if let Some(pid) = pid {
        let recording = recording?;
        output.validate("run", &written)?;
        let profiler = Profiler::attach(&machine, pid, options)
            .with_context(|| format!("cannot attach to process {pid}"))?;
        if duration.is_none() {
            output::complain(&format!("profiling process {pid} until it ends; Ctrl-C reports now"));
        }
        profiler.follow(duration);
        return Ok(deliver(profiler.finish(None), &lookup, recording, output)? as u8);
    }

    let validated = recording
        .map_err(job::not_started)
        .and_then(|recording| job::validate(output, "run", &written).map(|()| recording));
    let recording = match validated {
        Ok(recording) => recording,
        Err(status) => return Ok(status),
    };
    let (profiler, mut job) = match Profiler::start(&machine, &command, options) {
        Ok(started) => started,
        Err(error) => return Ok(job::refuse(&command[0], &error)),
    };
    let exit_status = wait(&mut job, &profiler, duration.unwrap_or(Duration::MAX));
    let report = || deliver(profiler.finish(exit_status), &lookup, recording, output);
    Ok(job::conclude(job, output, report))
}

/// `None` if the job still runs after `limit`.
fn wait(job: &mut Child, profiler: &Profiler, limit: Duration) -> Option<ExitStatus> {
    let started = Instant::now();
    loop {
        let exit_status = job.wait(Some(limit.saturating_sub(started.elapsed()).min(LOG_INTERVAL)));
        if exit_status.is_some() || started.elapsed() >= limit {
            return exit_status;
        }
        if let Some(state) =
            log::log_enabled!(log::Level::Debug).then(|| profiler.snapshot().job).flatten()
        {
            let (count, busy) = (state.process_count, state.time.gpu_busy_seconds);
            log::debug!(
                "processes so far: {count}; GPU busy for {busy:.1} s of {:.1} s",
                state.wall_seconds
            );
        }
    }
}

fn deliver(
    mut profile: FinishedProfile,
    lookup: &Lookup,
    recording: Option<RecordingFile>,
    output: &Output,
) -> anyhow::Result<Status> {
    output.mask_commands(lookup, [profile.raw_evidence()]);
    let evidence = profile.summarize();
    // The recording comes first, since the terminal may be gone or stalled.
    let saved = recording.map_or(Ok(()), |file| file.save(profile, output));
    let coverage = match &evidence.job {
        Some(job) if job.launcher.is_some() => Coverage::NothingToJudge("the job ran elsewhere"),
        Some(job) if !job.gpus_watched => Coverage::NothingToJudge("no GPU answered"),
        _ => Coverage::Complete,
    };
    let report = Report { node: Machine::current().name(), ..Report::new("run", vec![evidence]) };
    let status = output.deliver_beside_a_job(report, coverage)?;
    saved.map(|()| status)
}
