use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::{Args, ValueEnum};
use gpuwhy_diagnose::analysis::code;
use gpuwhy_evidence::{Evidence, TraceMode};
use gpuwhy_privacy::Lookup;
use gpuwhy_profile::Options;
use gpuwhy_profile::Watcher;
use gpuwhy_report::Report;
use gpuwhy_sys::Machine;

use crate::job;
use crate::output::{self, Coverage, Output, Status};

const LIBRARY: &[u8] = include_bytes!(env!("GPUWHY_AGENT_LIBRARY"));

const EXAMPLES: &str = "\
Examples:
  gpuwhy run -- python train.py
  gpuwhy run --report run.json --output-file model.pt -- python train.py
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
        self.to_possible_value().map(|own| own.get_name().to_owned()).unwrap_or_default()
    }
}

/// One run for `compare`.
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
    /// Watch a job that is already running, by sampling, until it ends or Ctrl-C
    #[arg(long, conflicts_with_all = ["command", "trace", "capture_stderr"])]
    pid: Option<u32>,
    /// Also explain the job's error output, which then is a pipe and no terminal
    #[arg(long)]
    capture_stderr: bool,
    /// Record the hash of a file that the job writes; may be repeated
    #[arg(long, value_name = "FILE")]
    output_file: Vec<PathBuf>,
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let in_seconds =
        text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let found = in_seconds.or_else(|| humantime::parse_duration(text).ok());
    found.filter(|time| !time.is_zero()).ok_or_else(|| "give a time such as 90, 30s or 5m".into())
}

fn options(trace: Trace, capture_stderr: bool, output_files: Vec<PathBuf>) -> Options {
    let trace = match trace {
        Trace::Windows => TraceMode::Windows,
        Trace::Full => TraceMode::Full,
        Trace::Off => TraceMode::Off,
    };
    Options {
        trace,
        library: LIBRARY,
        capture_stderr,
        output_files,
        give_verdicts: code::give_verdicts,
    }
}

pub fn attempt(Attempt { evidence_file, trace, command }: &Attempt) -> anyhow::Result<Status> {
    gpuwhy_profile::experiment::serve_attempt(evidence_file, || {
        let (watcher, mut job) =
            Watcher::start(&Machine::current(), command, options(*trace, true, Vec::new()))?;
        Ok(watcher.finish(job.wait(None)))
    })?;
    Ok(Status::Fine)
}

/// Returns the exit status.
pub fn run(arguments: Arguments, output: &Output) -> anyhow::Result<u8> {
    let machine = Machine::current();
    let options = options(arguments.trace, arguments.capture_stderr, arguments.output_file.clone());
    let lookup = Lookup::new(&machine, arguments.pid);
    let deliver = |mut evidence| {
        output.mask_commands(&lookup, [&mut evidence]);
        deliver(&machine, evidence, output)
    };
    if let Some(pid) = arguments.pid {
        output.validate("run", &arguments.output_file)?;
        let watcher = Watcher::attach(&machine, pid, options)
            .with_context(|| format!("cannot watch process {pid}"))?;
        if arguments.duration.is_none() {
            output::complain(&format!("watching process {pid} until it ends; Ctrl-C reports now"));
        }
        watcher.follow(arguments.duration);
        return Ok(deliver(watcher.finish(None))? as u8);
    }

    if let Err(status) = job::validate(output, "run", &arguments.output_file) {
        return Ok(status);
    }
    let (watcher, mut job) = match Watcher::start(&machine, &arguments.command, options) {
        Ok(started) => started,
        Err(error) => return Ok(job::refuse(&arguments.command[0], &error)),
    };
    let exit_status = job.wait(arguments.duration);
    Ok(job::conclude(job, output, || deliver(watcher.finish(exit_status))))
}

fn deliver(machine: &Machine, evidence: Evidence, output: &Output) -> anyhow::Result<Status> {
    let coverage = match &evidence.job {
        Some(job) if job.launcher.is_some() => Coverage::NothingToJudge("the job ran elsewhere"),
        Some(job) if !job.gpus_watched => Coverage::NothingToJudge("no GPU answered"),
        _ => Coverage::Looked,
    };
    let report = Report { node: machine.name(), ..Report::new("run", vec![evidence]) };
    output.deliver_beside_a_job(report, coverage)
}
