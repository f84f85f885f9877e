//! Has tasks done by a worker process, which is replaced when it hangs, crashes or fails.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use gpuwhy_evidence::{Failure, FailureKind, Figure, Trial, WrongData};

use super::protocol::{Event, Sight, Task, WORKER_COMMAND, WORKER_NAME};
use gpuwhy_sys::Machine;
use gpuwhy_sys::process::helper;
use gpuwhy_sys::process::messages;
use gpuwhy_sys::process::tell;
use gpuwhy_sys::signals::Signals;

/// A start may wake a GPU, read a gigabyte from a network disk, or compile a library's PTX.
const START_PATIENCE: u32 = 4;
const POLL: Duration = Duration::from_millis(50);
/// These would keep the kernels from loading, or distort their times.
const UNSET: [&str; 4] = [
    "CUDA_DISABLE_PTX_JIT",
    "CUDA_DISABLE_JIT",
    "CUDA_LAUNCH_BLOCKING",
    gpuwhy_profile_protocol::INJECTION_VARIABLE,
];

#[derive(Default)]
pub(crate) struct Answer {
    pub trial: Trial,
    pub sights: Vec<Sight>,
    /// The status code of the call that failed.
    pub status: Option<u32>,
    /// By something else than gpuwhy, which no fault of a GPU does.
    pub was_killed: bool,
}

struct Process {
    child: Child,
    events: Receiver<Event>,
}

pub(crate) struct Worker {
    signals: Signals,
    patience: Duration,
    library_path: Option<OsString>,
    process: Option<Process>,
    /// One has outlived SIGKILL. Another would only stick beside it.
    pub is_stuck: bool,
    /// The signal that asked gpuwhy to end.
    pub interruption: Option<i32>,
}

impl Worker {
    pub(crate) fn new(machine: &Machine, signals: Signals, library_path: Option<OsString>) -> Self {
        let patience = machine.deadline();
        Self { signals, patience, library_path, process: None, is_stuck: false, interruption: None }
    }

    fn spawn(&self) -> io::Result<Process> {
        let mut command = helper(WORKER_COMMAND, WORKER_NAME)?;
        UNSET.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(self.library_path.iter().map(|path| ("LD_LIBRARY_PATH", path)));
        // In a group of its own, Ctrl-Z cannot stop it and make it look hung.
        let mut child = command.stdin(Stdio::piped()).process_group(0).spawn()?;
        Ok(Process { events: messages(&mut child)?, child })
    }

    pub(crate) fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// An error means that no worker could be started.
    pub(crate) fn ask(&mut self, task: &Task) -> io::Result<Answer> {
        let mut process = self.process.take().map_or_else(|| self.spawn(), Ok)?;
        tell(&mut process.child, task);
        let mut answer = Answer::default();
        let mut step =
            Failure { step: "its start".to_owned(), at_start: true, ..Failure::default() };
        let ending = loop {
            let patience = self.patience * if step.at_start { START_PATIENCE } else { 1 };
            match self.next_event(&process, patience) {
                Ok(Event::Step { name, at_start }) => (step.step, step.at_start) = (name, at_start),
                Ok(Event::Done) => {
                    self.process = Some(process);
                    return Ok(answer);
                }
                Ok(Event::Failed { status, text }) => {
                    answer.status = status;
                    self.end(process, true);
                    break (FailureKind::Error, text);
                }
                Ok(event) => answer.absorb(event, &step.step),
                Err(RecvTimeoutError::Disconnected) => {
                    let status = self.end(process, false);
                    answer.was_killed = status.and_then(|own| own.signal()) == Some(libc::SIGKILL);
                    break (FailureKind::Crash, how_it_ended(status));
                }
                Err(RecvTimeoutError::Timeout) => {
                    self.end(process, true);
                    let stuck =
                        if self.is_stuck { " from a process that cannot be killed" } else { "" };
                    let waited = format!("no answer in {} s{stuck}", patience.as_secs_f32());
                    break (FailureKind::Hang, waited);
                }
            }
        };
        answer.trial.failure = Some(Failure { kind: ending.0, detail: ending.1, ..step });
        Ok(answer)
    }

    /// The wait is counted in polls, so that the time for which gpuwhy was suspended does not count.
    fn next_event(
        &mut self,
        process: &Process,
        limit: Duration,
    ) -> Result<Event, RecvTimeoutError> {
        for _ in 0..=limit.as_millis() / POLL.as_millis() {
            self.interruption = self.interruption.or_else(|| self.signals.request_to_end());
            if self.interruption.is_some() {
                break;
            }
            match process.events.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) => {}
                other => return other,
            }
        }
        Err(RecvTimeoutError::Timeout)
    }

    /// Waits until the GPUs are free again.
    pub(crate) fn dismiss(&mut self) {
        if let Some(process) = self.process.take() {
            self.end(process, false);
        }
    }

    fn end(&mut self, Process { mut child, .. }: Process, at_once: bool) -> Option<ExitStatus> {
        drop(child.stdin.take());
        let wait = |child: &mut Child| {
            let deadline = Instant::now() + self.patience;
            loop {
                match child.try_wait() {
                    Ok(None) if Instant::now() < deadline => std::thread::sleep(POLL / 10),
                    status => return status.ok().flatten(),
                }
            }
        };
        let status = if at_once { None } else { wait(&mut child) }.or_else(|| {
            drop(child.kill());
            wait(&mut child)
        });
        self.is_stuck = status.is_none();
        status
    }
}

fn how_it_ended(status: Option<ExitStatus>) -> String {
    match status.map(|status| (status.signal(), status.code())) {
        Some((Some(signal), _)) => format!("signal {signal}"),
        Some((_, Some(code))) => format!("exit status {code}"),
        _ => "no exit status".to_owned(),
    }
}

impl Answer {
    fn absorb(&mut self, event: Event, step: &str) {
        let trial = &mut self.trial;
        match event {
            Event::Started(start) => trial.starts.push(start),
            Event::Measured(metric, value) => {
                trial.figures.insert(metric, Figure { value, ..Figure::default() });
            }
            Event::Verified { words, wrong_words } => {
                trial.verified_bytes += 4 * words;
                match trial.wrong.iter_mut().find(|known| known.step == step) {
                    Some(known) => {
                        known.words += words;
                        known.wrong_words += wrong_words;
                    }
                    None if wrong_words == 0 => {}
                    None => trial.wrong.push(WrongData { step: step.into(), wrong_words, words }),
                }
            }
            Event::Saw(sight) => self.sights.push(sight),
            Event::Step { .. } | Event::Done | Event::Failed { .. } => {}
        }
    }
}
