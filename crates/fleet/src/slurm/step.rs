//! One srun, for one node. With one for all, a single busy or dead node would hold up the rest.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gpuwhy_evidence::Absence;
use rustix::process::{Pid, Signal, kill_process};

use super::Options;
use super::nodes::{self, Target};
use crate::{GREETING, MAX_REPORT_BYTES, NO_REPORT, rubbish};
use gpuwhy_sys::signals::Signals;

const SCRIPT: &str = include_str!("node.sh");
/// They would take the node's input or answer away. srun reads the last three from 23.02.
const STREAM_VARIABLES: [&str; 7] = [
    "SLURM_LABELIO",
    "SLURM_STDINMODE",
    "SLURM_STDOUTMODE",
    "SLURM_STDERRMODE",
    "SRUN_INPUT",
    "SRUN_OUTPUT",
    "SRUN_ERROR",
];
const SUBMISSION: Duration = Duration::from_secs(3);
const ERROR_BYTES: u64 = 8192;
/// srun passes the first on, which lets the node remove its copy. At the second it ends the job.
const ENDINGS: [(Signal, Duration); 3] = [
    (Signal::USR1, Duration::ZERO),
    (Signal::TERM, Duration::from_secs(1)),
    (Signal::KILL, Duration::from_secs(3)),
];
/// What srun says when a job starts to wait, and when it has stopped waiting.
const QUEUED: [&str; 3] = ["queued and waiting", "temporarily disabled", "still disabled"];
const ALLOCATED: [&str; 2] = ["has been allocated", "Step created"];
/// Its words for a fault of the node's. Any other refusal is about the request.
const NODE_FAULTS: [&str; 4] = ["launch", "Node failure", "rolog", "onnect"];
/// A shell's statuses for a program that it cannot execute, or cannot find. srun passes them on.
const CANNOT_EXECUTE: i32 = 126;
const NOT_FOUND: i32 = 127;

pub(crate) struct Step {
    pub node: String,
    pub is_busy: bool,
    job_name: String,
    srun: Child,
    status: Option<i32>,
    output: File,
    errors: File,
    asked: Instant,
    /// When it was last seen in the queue, and then when it started.
    since: Instant,
    has_started: bool,
    /// Why and when it was given up, and how many of the `ENDINGS` it has had.
    given_up: Option<(Absence, Instant, usize)>,
}

fn length(file: &File) -> u64 {
    file.metadata().map_or(0, |own| own.len())
}

/// It leaves the file's position, which srun shares, alone.
fn last_bytes(file: &File, most: u64) -> Vec<u8> {
    let length = length(file);
    let mut bytes = vec![0; length.min(most) as usize];
    let start = length - bytes.len() as u64;
    file.read_exact_at(&mut bytes, start).map_or(Vec::new(), |()| bytes)
}

impl Step {
    pub(crate) fn start(
        target: Target,
        number: usize,
        options: &Options,
        signals: &Signals,
    ) -> io::Result<Self> {
        let job_name = format!("gpuwhy-{}-{number}", std::process::id());
        let mut command = Command::new("srun");
        // Slurm ends the job even if gpuwhy is killed. The user's own limit comes later, and wins.
        let minutes = options.deadline.as_secs().div_ceil(60) + 1;
        if nodes::allocation().is_none() {
            command.args([&format!("--time={minutes}"), "--time-min=1"]);
        }
        for variable in STREAM_VARIABLES.iter().chain(target.unset) {
            command.env_remove(variable);
        }
        command.arg("--chdir=/tmp").args(&options.srun_arguments).args(&target.flags);
        command
            .args(["--nodes=1", "--ntasks=1"])
            .arg(format!("--job-name={job_name}"))
            .args(["/bin/sh", "-c"]);
        match &options.installed {
            Some(path) => {
                command.args(["echo started; exec \"$0\" \"$@\"", path]).stdin(Stdio::null())
            }
            None => command.args([SCRIPT, "sh"]).stdin(File::open("/proc/self/exe")?),
        };
        command.args(["fleet", &format!("--this-node={}", target.name)]).args(&options.node_flags);
        let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
        // Ctrl-C is for gpuwhy, which then ends each in order.
        command.stdout(output.try_clone()?).stderr(errors.try_clone()?).process_group(0);
        signals.restore_in(&mut command);
        let srun = command
            .spawn()
            .map_err(|error| io::Error::other(format!("cannot run Slurm's srun: {error}")))?;
        let asked = Instant::now();
        Ok(Self {
            node: target.name,
            is_busy: target.is_busy,
            job_name,
            srun,
            status: None,
            output,
            errors,
            asked,
            since: asked,
            has_started: false,
            given_up: None,
        })
    }

    fn said(&self) -> String {
        String::from_utf8_lossy(&last_bytes(&self.errors, ERROR_BYTES)).into_owned()
    }

    fn is_queued(&self) -> bool {
        length(&self.output) == 0 && {
            let said = self.said();
            QUEUED.iter().any(|words| said.contains(words))
                && !ALLOCATED.iter().any(|words| said.contains(words))
        }
    }

    /// Whether Slurm may not have seen the request yet.
    pub(crate) fn is_fresh(&self) -> bool {
        self.asked.elapsed() < SUBMISSION && length(&self.output) + length(&self.errors) == 0
    }

    pub(crate) fn give_up(&mut self, absence: Absence) {
        self.given_up.get_or_insert((absence, Instant::now(), 0));
    }

    /// Keeps the deadlines, and says whether srun has ended.
    pub(crate) fn has_ended(&mut self, options: &Options) -> bool {
        if let Some(ending) = self.srun.try_wait().transpose() {
            self.status = ending.ok().and_then(|status| status.code());
            return true;
        }
        let limit = |time: Duration| format!("{:.0} s", time.as_secs_f64().ceil());
        if !self.has_started && length(&self.output) > 0 {
            (self.has_started, self.since) = (true, Instant::now());
        }
        if self.is_queued() {
            self.since = Instant::now();
            if self.asked.elapsed() > options.wait {
                self.give_up(Absence::excused(format!(
                    "still waiting in the queue after {}; --wait allows longer",
                    limit(options.wait)
                )));
            }
        } else if self.since.elapsed() > options.deadline {
            let (stage, hint) = match self.has_started {
                true => ("finish", ""),
                false => ("start the job", "; a slow prolog needs a longer --deadline"),
            };
            self.give_up(Absence::unreachable(format!(
                "it did not {stage} within {}{hint}",
                limit(options.deadline)
            )));
        } else if length(&self.output).max(length(&self.errors)) > MAX_REPORT_BYTES as u64 {
            self.give_up(Absence::unreachable("its answer is past the limit of 32 MiB"));
        }
        if let Some((_, since, sent)) = &mut self.given_up
            && let Some((signal, _)) =
                ENDINGS.get(*sent).filter(|(_, after)| since.elapsed() >= *after)
        {
            let _ = kill_process(Pid::from_child(&self.srun), *signal);
            *sent += 1;
        }
        false
    }

    /// The job's name, if srun was killed before it could cancel it.
    pub(crate) fn abandoned_job(&self) -> Option<&str> {
        self.given_up
            .as_ref()
            .filter(|(.., sent)| *sent == ENDINGS.len())
            .map(|_| self.job_name.as_str())
    }

    pub(crate) fn answer(&self) -> Vec<u8> {
        last_bytes(&self.output, MAX_REPORT_BYTES as u64)
    }

    /// For one whose answer held no report.
    pub(crate) fn absence(&self) -> Absence {
        if let Some((absence, ..)) = &self.given_up {
            return absence.clone();
        }
        let (said, answer) = (self.said(), last_bytes(&self.output, 1024));
        if answer.is_empty() {
            let is_error = |line: &&str| line.contains("error") || line.contains("option");
            let line = said.lines().find(is_error).or(said.lines().last()).unwrap_or_default();
            let is_unreachable = NODE_FAULTS.iter().any(|words| said.contains(words))
                && !said.contains("slurm controller");
            return Absence { is_unreachable, ..rubbish("srun could not start the job", line) };
        }
        let answer = String::from_utf8_lossy(&answer);
        let own = said
            .lines()
            .rfind(|line| !line.starts_with("srun:") && !line.starts_with("slurmstepd:"));
        let printed = answer.lines().rfind(|line| *line != "started" && !line.contains(GREETING));
        let line = own.or(printed).or(said.lines().last()).unwrap_or_default();
        let excuse = match self.status.filter(|_| !answer.contains(GREETING)) {
            Some(NOT_FOUND) => "gpuwhy, or a library that it needs, was not found there",
            Some(CANNOT_EXECUTE) => "gpuwhy cannot be executed there",
            _ => return rubbish(NO_REPORT, line),
        };
        Absence { is_unreachable: false, ..rubbish(excuse, line) }
    }
}
