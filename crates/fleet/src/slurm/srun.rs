//! One srun process, for one node. With one srun for all, a busy or dead node would hold up the rest.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gpuwhy_evidence::Absence;
use gpuwhy_sys::signals::Signals;
use rustix::process::{Pid, Signal, getuid, kill_process};

use super::Options;
use super::nodes::{self, Target};
use crate::stream::{Piece, Splitter};
use crate::{Collected, Parse, Parsed, unreachable_with_output};
use crate::{MAX_REPORT_BYTES, NO_REPORT, START_MARKER};

/// They would redirect or label the job's streams. srun reads the last three from Slurm 23.02.
const STREAM_VARIABLES: [&str; 7] = [
    "SLURM_LABELIO",
    "SLURM_STDINMODE",
    "SLURM_STDOUTMODE",
    "SLURM_STDERRMODE",
    "SRUN_INPUT",
    "SRUN_OUTPUT",
    "SRUN_ERROR",
];
/// The node's shell scripts: for a gpuwhy that it has, and for one that comes on standard input.
const RUN_INSTALLED: &str = r#"echo started; exec "$0" "$@""#;
const RUN_SENT: &str = include_str!("node.sh");
const SUBMIT_TIME: Duration = Duration::from_secs(3);
/// The signals that cancel a job, and the seconds after which each is sent. srun forwards USR1, so
/// that the node can remove its copy of gpuwhy. On TERM it cancels the job.
const CANCEL_SIGNALS: [(Signal, u64); 3] =
    [(Signal::USR1, 0), (Signal::TERM, 1), (Signal::KILL, 3)];
/// What srun prints when a job starts to wait, and when it has stopped waiting.
const QUEUED: [&str; 3] = ["queued and waiting", "temporarily disabled", "still disabled"];
const ALLOCATED: [&str; 2] = ["has been allocated", "Step created"];
/// Parts of srun's errors that blame the node; the last two match either case. Any other error is
/// about the request.
const NODE_FAULTS: [&str; 4] = ["launch", "Node failure", "rolog", "onnect"];
/// A shell's exit statuses for a program that it cannot execute or find. srun passes them on.
const CANNOT_EXECUTE: i32 = 126;
const NOT_FOUND: i32 = 127;

pub(super) struct Srun<'a> {
    pub target: &'a Target,
    job_name: String,
    child: Child,
    stdout: File,
    stderr: File,
    submitted: Instant,
    /// When the timeout began: when the job was last seen in the queue, and then when it started.
    timer: Instant,
    has_started: bool,
    cancelled: Option<(Absence, Instant)>,
    signals_sent: usize,
}

fn length(file: &File) -> u64 {
    file.metadata().map_or(0, |file| file.len())
}

/// Reads the end of a file without moving its position, which srun shares.
fn tail(file: &File, max_bytes: usize) -> Vec<u8> {
    let length = length(file);
    let mut bytes = vec![0; max_bytes.min(length as usize)];
    let start = length - bytes.len() as u64;
    file.read_exact_at(&mut bytes, start).map_or(Vec::new(), |()| bytes)
}

fn contains_any(text: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| text.contains(phrase))
}

impl<'a> Srun<'a> {
    pub(super) fn start(
        target: &'a Target,
        number: usize,
        options: &Options,
        signals: &Signals,
    ) -> io::Result<Self> {
        let job_name = format!("gpuwhy-{}-{number}", std::process::id());
        let mut command = Command::new("srun");
        // With a time limit, Slurm ends the job even if gpuwhy is killed. A user's --time overrides it.
        if nodes::allocation().is_none() {
            let minutes = options.timeout.as_secs().div_ceil(60) + 1;
            command.args([&format!("--time={minutes}"), "--time-min=1"]);
        }
        for variable in STREAM_VARIABLES.iter().chain(target.removed_variables) {
            command.env_remove(variable);
        }
        command.arg("--chdir=/tmp").args(&options.srun_arguments).args(&target.flags);
        command.args(["--nodes=1", "--ntasks=1", &format!("--job-name={job_name}")]);
        command.args(["/bin/sh", "-c"]);
        match &options.node_gpuwhy {
            Some(path) => command.args([RUN_INSTALLED, path]).stdin(Stdio::null()),
            None => command.args([RUN_SENT, "sh"]).stdin(File::open("/proc/self/exe")?),
        };
        command.args(["fleet", &format!("--this-node={}", target.name)]);
        command.args(options.probe.then_some("--probe"));
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        // In its own process group it misses Ctrl-C, so that gpuwhy can cancel it cleanly.
        command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).process_group(0);
        signals.restore_in(&mut command);
        let explain = |error| io::Error::other(format!("cannot run Slurm's srun: {error}"));
        let child = command.spawn().map_err(explain)?;
        log::debug!("started srun for {}, process {}", target.name, child.id());
        Ok(Self {
            target,
            job_name,
            child,
            stdout,
            stderr,
            submitted: Instant::now(),
            timer: Instant::now(),
            has_started: false,
            cancelled: None,
            signals_sent: 0,
        })
    }

    fn errors(&self) -> String {
        String::from_utf8_lossy(&tail(&self.stderr, 8192)).into_owned()
    }

    fn is_queued(&self) -> bool {
        let errors = self.errors();
        contains_any(&errors, &QUEUED) && !contains_any(&errors, &ALLOCATED)
    }

    /// Whether Slurm may not have seen the request yet.
    pub(super) fn is_submitting(&self) -> bool {
        self.submitted.elapsed() < SUBMIT_TIME && length(&self.stdout) + length(&self.stderr) == 0
    }

    /// Later calls to `poll` send the signals.
    pub(super) fn cancel(&mut self, absence: Absence) {
        self.cancelled.get_or_insert((absence, Instant::now()));
    }

    /// Enforces the timeouts, and returns whether srun has ended.
    pub(super) fn poll(&mut self, options: &Options) -> bool {
        if !matches!(self.child.try_wait(), Ok(None)) {
            return true;
        }
        if !self.has_started && length(&self.stdout) > 0 {
            (self.has_started, self.timer) = (true, Instant::now());
        }
        let [wait, limit] =
            [options.queue_timeout, options.timeout].map(|time| time.as_secs_f64().ceil());
        if !self.has_started && self.is_queued() {
            self.timer = Instant::now();
            if self.submitted.elapsed() > options.queue_timeout {
                let reason =
                    format!("still waiting in the queue after {wait} s; --wait allows longer");
                self.cancel(Absence::skipped(reason));
            }
        } else if self.timer.elapsed() > options.timeout {
            let hint = "a slow prolog needs a longer --deadline";
            self.cancel(Absence::unreachable(match self.has_started {
                true => format!("it did not finish within {limit} s"),
                false => format!("it did not start the job within {limit} s; {hint}"),
            }));
        } else if length(&self.stdout).max(length(&self.stderr)) > MAX_REPORT_BYTES as u64 {
            self.cancel(Absence::unreachable("its answer is past the limit of 32 MiB"));
        }
        if let Some((_, since)) = &self.cancelled
            && let Some((signal, seconds)) = CANCEL_SIGNALS.get(self.signals_sent)
            && since.elapsed().as_secs() >= *seconds
        {
            let _ = kill_process(Pid::from_child(&self.child), *signal);
            self.signals_sent += 1;
        }
        false
    }

    /// Adds the node's report under Slurm's name for the node, or the reason that there is none.
    pub(super) fn finish<T>(mut self, parse: &Parse<T>, into: &mut Collected<T>) {
        // A killed srun could not cancel its job. If scancel fails too, the time limit ends it.
        if self.signals_sent == CANCEL_SIGNALS.len() {
            let filters =
                [format!("--user={}", getuid().as_raw()), format!("--name={}", self.job_name)];
            drop(Command::new("scancel").args(filters).stderr(Stdio::null()).spawn());
        }
        let (name, output) = (self.target.name.clone(), tail(&self.stdout, MAX_REPORT_BYTES));
        let mut values = Splitter::new(&*output).flatten().flat_map(|(_, piece)| match piece {
            Piece::Json(json) => parse(&json),
            _ => Vec::new(),
        });
        match values.find(|value| !matches!(value, Parsed::Invalid(_))) {
            Some(Parsed::Report(_, report)) => into.reports.push((name, report)),
            Some(Parsed::Unsupported(reason)) => into.unreadable.push((name, reason)),
            _ => into.absent.push((name, self.absence())),
        }
    }

    /// Works out from srun's output why there is no report.
    fn absence(&mut self) -> Absence {
        if let Some((absence, _)) = self.cancelled.take() {
            return absence;
        }
        let (errors, output) = (self.errors(), tail(&self.stdout, 1024));
        let last_error = errors.lines().last().unwrap_or_default();
        if output.is_empty() {
            let line = errors.lines().find(|line| contains_any(line, &["error", "option"]));
            let absence =
                unreachable_with_output("srun could not start the job", line.unwrap_or(last_error));
            let is_unreachable =
                contains_any(&errors, &NODE_FAULTS) && !errors.contains("slurm controller");
            return Absence { is_unreachable, ..absence };
        }
        let output = String::from_utf8_lossy(&output);
        let is_from_slurm =
            |line: &str| line.starts_with("srun:") || line.starts_with("slurmstepd:");
        let printed =
            output.lines().rfind(|line| *line != "started" && !line.contains(START_MARKER));
        let line =
            errors.lines().rfind(|line| !is_from_slurm(line)).or(printed).unwrap_or(last_error);
        let status = self.child.wait().ok().and_then(|status| status.code());
        let reason = match status.filter(|_| !output.contains(START_MARKER)) {
            Some(NOT_FOUND) => "gpuwhy, or a library that it needs, was not found there",
            Some(CANNOT_EXECUTE) => "gpuwhy cannot be executed there",
            _ => return unreachable_with_output(NO_REPORT, line),
        };
        Absence { is_unreachable: false, ..unreachable_with_output(reason, line) }
    }
}
