//! Runs the driver's calls in a child process, which is abandoned if it does not answer.

use std::collections::BTreeMap;
use std::io;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use gpuwhy_evidence::{Evidence, FindingId, Skipped};
use gpuwhy_sys::json_lines;
use serde::{Deserialize, Serialize};

use super::{Observed, driver_query};
use gpuwhy_sys::machine::DEADLINE;
use gpuwhy_sys::machine::Machine;
use gpuwhy_sys::process;
use gpuwhy_sys::procfs;
use gpuwhy_sys::procfs::Stat;

/// The hidden subcommand that the child runs.
pub const CHILD_COMMAND: &str = "__driver-query";
const CHILD_NAME: &str = "gpuwhy-driver";
const CHECK: FindingId = FindingId::DriverNotLoaded;

/// The two libraries are asked at the same time, since each takes a while to start.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Library {
    Cuda,
    Nvml,
}

/// A line from the child. Each answer is sent at once, so that a later hang loses nothing.
#[derive(Serialize, Deserialize)]
pub enum Event {
    Calling(Library, String),
    Saw(Box<Evidence>),
    CudaDevices(u32),
    Finished(Library),
}

impl Event {
    pub fn send(&self) {
        // If the write fails, the parent is gone.
        drop(json_lines::send(self));
    }
}

pub fn ask(machine: &Machine, deadline: Instant, libraries: &[Library]) -> Observed {
    let mut observed = Observed::default();
    if let Some(call) = stuck_call(machine) {
        observed.host.hung_call = Some(call);
    } else if let Err(error) = listen(machine, deadline, libraries, &mut observed) {
        observed
            .evidence
            .skipped
            .push(Skipped::new(CHECK, format!("the driver could not be asked: {error}")));
    }
    observed
}

fn listen(
    machine: &Machine,
    deadline: Instant,
    libraries: &[Library],
    observed: &mut Observed,
) -> io::Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    for name in ["CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"] {
        match machine.raw_variable(name) {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let mut child = command
        .env_remove(gpuwhy_profile_protocol::INJECTION_VARIABLE)
        .arg(CHILD_COMMAND)
        .args(libraries.contains(&Library::Cuda).then_some("--with-cuda"))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let events = process::messages(&mut child)?;

    let mut calls: BTreeMap<_, _> =
        libraries.iter().map(|library| (*library, "loading the driver".to_owned())).collect();
    while let Some(call) = calls.values().next().cloned() {
        match events.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(Event::Calling(library, call)) => drop(calls.insert(library, call)),
            Ok(Event::Saw(evidence)) => observed.evidence.merge(*evidence),
            Ok(Event::CudaDevices(count)) => observed.host.cuda_devices = Some(count),
            Ok(Event::Finished(library)) => drop(calls.remove(&library)),
            Err(RecvTimeoutError::Timeout) => {
                observed.host.hung_call = Some(call);
                // Never waited for: a process that is stuck in the kernel outlives SIGKILL.
                return child.kill();
            }
            Err(RecvTimeoutError::Disconnected) => {
                observed.host.crashed_call = Some(call);
                break;
            }
        }
    }
    Ok(())
}

pub fn stuck_call(machine: &Machine) -> Option<String> {
    stuck_child(machine).map(|pid| format!("a call by an earlier gpuwhy (process {pid})"))
}

/// A child of an earlier run that has outlived its deadline. Another would only stick beside it.
pub fn stuck_child(machine: &Machine) -> Option<u32> {
    // Without a driver nothing can be stuck in it, and /proc can be long.
    machine.path("/proc/driver/nvidia").exists().then_some(())?;
    let is_stuck = |pid: u32| {
        let stat = Stat::on(machine, pid).filter(|stat| !stat.has_ended())?;
        match stat.name.as_str() {
            CHILD_NAME => Some(stat.age_seconds(machine)? > DEADLINE.as_secs_f64()),
            // It may rightly run for minutes, but not after it was killed.
            crate::PROBE_WORKER_NAME => has_been_killed(machine, pid),
            _ => None,
        }
    };
    procfs::ids(machine.path("/proc")).into_iter().find(|pid| is_stuck(*pid) == Some(true))
}

fn has_been_killed(machine: &Machine, pid: u32) -> Option<bool> {
    let status = machine.read(&format!("/proc/{pid}/status"))?;
    let pending = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"))?;
    Some(u64::from_str_radix(pending.trim(), 16).ok()? >> (libc::SIGKILL - 1) & 1 == 1)
}

/// The child's whole life.
pub fn serve_driver_query(with_cuda: bool) {
    process::become_helper(CHILD_NAME);
    let (sender, finished) = mpsc::channel();
    let mut queries = vec![(Library::Nvml, driver_query::nvml as fn())];
    queries.extend(with_cuda.then_some((Library::Cuda, driver_query::cuda as fn())));
    for &(library, query) in &queries {
        let sender = sender.clone();
        let ask = move || {
            query();
            Event::Finished(library).send();
            sender.send(()).ok()
        };
        // A panic for want of a thread would be taken for a crash of the driver.
        if std::thread::Builder::new().spawn(ask.clone()).is_err() {
            ask();
        }
    }
    // If the parent was interrupted, nobody else will end this process.
    let deadline = Instant::now() + DEADLINE + Duration::from_secs(1);
    if queries
        .iter()
        .any(|_| finished.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_err())
    {
        let _ =
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    }
}
