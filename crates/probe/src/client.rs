//! Sends tasks to the worker process, and replaces it when it hangs, crashes or fails.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use gpuwhy_evidence::{Failure, FailureKind, Reading, TestResults, WrongData};
use gpuwhy_host::PROBE_WORKER_NAME;
use gpuwhy_profile_protocol::INJECTION_VARIABLE;
use gpuwhy_sys::signals::Signals;
use gpuwhy_sys::{Machine, process};

use crate::ProbeError;
use crate::protocol::{Event, Observation, Task, WORKER_COMMAND};

/// A start-up step may wake a GPU, read a gigabyte from a network disk, or compile a library's PTX.
const START_TIMEOUT_FACTOR: u32 = 4;
const POLL: Duration = Duration::from_millis(50);
/// These would keep the kernels from loading, or distort their times.
const REMOVED_VARIABLES: [&str; 4] =
    ["CUDA_DISABLE_PTX_JIT", "CUDA_DISABLE_JIT", "CUDA_LAUNCH_BLOCKING", INJECTION_VARIABLE];

type Received = Result<Event, RecvTimeoutError>;

/// All that the worker reported for one task.
#[derive(Default)]
pub(crate) struct Reply {
    pub results: TestResults,
    pub observations: Vec<Observation>,
    /// The status code of the call that failed.
    pub status: Option<u32>,
    /// Something other than gpuwhy sent it SIGKILL, which a GPU fault never does.
    pub was_killed: bool,
}

pub(crate) struct WorkerClient {
    signals: Signals,
    timeout: Duration,
    library_path: Option<OsString>,
    process: Option<(Child, Receiver<Event>)>,
    /// A worker has survived SIGKILL. A new one would only get stuck too.
    pub is_stuck: bool,
    /// The signal that asked gpuwhy to end.
    signal: Option<i32>,
}

impl WorkerClient {
    pub(crate) fn new(machine: &Machine, signals: Signals, library_path: Option<OsString>) -> Self {
        let timeout = machine.deadline();
        Self { signals, timeout, library_path, process: None, is_stuck: false, signal: None }
    }

    fn spawn(&self) -> io::Result<(Child, Receiver<Event>)> {
        let mut command = process::helper(WORKER_COMMAND, PROBE_WORKER_NAME)?;
        REMOVED_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(self.library_path.iter().map(|path| ("LD_LIBRARY_PATH", path)));
        // In its own process group, Ctrl-Z cannot stop it and make it look hung.
        let mut child = command.stdin(Stdio::piped()).process_group(0).spawn()?;
        log::debug!("started the probe worker, process {}", child.id());
        process::messages(&mut child).map(|events| (child, events))
    }

    pub(crate) fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// A task that fails is not an error: the failure is in the reply's results.
    pub(crate) fn run(&mut self, task: &Task) -> Result<Reply, ProbeError> {
        let running = self.process.take().map_or_else(|| self.spawn(), Ok);
        let (mut child, events) = running.map_err(ProbeError::Worker)?;
        process::tell(&mut child, task);
        let (mut reply, mut step, mut at_start) = (Reply::default(), "its start".to_owned(), true);
        let failure = loop {
            let timeout = self.timeout * if at_start { START_TIMEOUT_FACTOR } else { 1 };
            match self.next_event(&events, timeout) {
                Ok(Event::Step { name, is_start }) => (step, at_start) = (name, is_start),
                Ok(Event::Started(start)) => reply.results.starts.push(start),
                Ok(Event::Measured(metric, value)) => {
                    reply.results.readings.insert(metric, Reading { value, ..Reading::default() });
                }
                Ok(Event::Verified { words, wrong }) => {
                    count(&mut reply.results, &step, words, wrong)
                }
                Ok(Event::Observed(observation)) => reply.observations.push(observation),
                Ok(Event::Done) => {
                    self.process = Some((child, events));
                    break None;
                }
                Ok(Event::Failed { status, text }) => {
                    reply.status = status;
                    self.kill(&mut child);
                    break Some((FailureKind::Error, text));
                }
                Err(RecvTimeoutError::Disconnected) => {
                    let status = self.end(child);
                    reply.was_killed = status.and_then(|s| s.signal()) == Some(libc::SIGKILL);
                    break Some((FailureKind::Crash, describe(status)));
                }
                Err(RecvTimeoutError::Timeout) => {
                    self.kill(&mut child);
                    let stuck = self.is_stuck.then_some(" from a process that cannot be killed");
                    let text = format!("no answer in {} s", timeout.as_secs_f32());
                    break Some((FailureKind::Hang, text + stuck.unwrap_or_default()));
                }
            }
        };
        reply.results.failure =
            failure.map(|(kind, detail)| Failure { step, at_start, kind, detail, error: None });
        self.signal.map_or(Ok(reply), |signal| Err(ProbeError::Interrupted { signal }))
    }

    /// The timeout is counted in polls, so that time for which gpuwhy was suspended does not count.
    fn next_event(&mut self, events: &Receiver<Event>, timeout: Duration) -> Received {
        for _ in 0..=timeout.as_millis() / POLL.as_millis() {
            self.signal = self.signal.or_else(|| self.signals.request_to_end());
            if self.signal.is_some() {
                break;
            }
            match events.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) => {}
                other => return other,
            }
        }
        Err(RecvTimeoutError::Timeout)
    }

    /// Ends the worker and waits for it, so that the GPUs are free again.
    pub(crate) fn stop(&mut self) {
        self.process.take().and_then(|(child, _events)| self.end(child));
    }

    fn end(&mut self, mut child: Child) -> Option<ExitStatus> {
        self.wait(&mut child).or_else(|| self.kill(&mut child))
    }

    fn kill(&mut self, child: &mut Child) -> Option<ExitStatus> {
        log::debug!("killing the probe worker, process {}", child.id());
        drop(child.kill());
        self.wait(child)
    }

    /// Closes the worker's input, at which it exits, and waits until the timeout.
    fn wait(&mut self, child: &mut Child) -> Option<ExitStatus> {
        drop(child.stdin.take());
        let status = process::wait_for(child, self.timeout);
        self.is_stuck = status.is_none();
        status
    }
}

fn describe(status: Option<ExitStatus>) -> String {
    match status.map(|status| (status.signal(), status.code())) {
        Some((Some(signal), _)) => format!("signal {signal}"),
        Some((_, Some(code))) => format!("exit status {code}"),
        _ => "no exit status".to_owned(),
    }
}

/// Adds the result of a verification. A step is listed from its first wrong word on.
fn count(results: &mut TestResults, step: &str, words: u64, wrong_words: u64) {
    results.verified_bytes += 4 * words;
    if let Some(listed) = results.wrong.iter_mut().find(|listed| listed.step == step) {
        listed.words += words;
        listed.wrong_words += wrong_words;
    } else if wrong_words > 0 {
        results.wrong.push(WrongData { step: step.into(), wrong_words, words });
    }
}
