//! Queries the driver from a child process, which is abandoned if it does not answer in time.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use gpuwhy_evidence::{FindingId, Skipped};
use gpuwhy_sys::machine::{Machine, TIMEOUT};
use gpuwhy_sys::process;
use gpuwhy_sys::procfs::{self, Stat};
use rustix::process::{Signal, getpid, kill_process};

use crate::HostEvidence;
use crate::driver_query::{self, Event, Library};

/// The hidden subcommand that the child runs.
pub const CHILD_COMMAND: &str = "__driver-query";
const CHILD_NAME: &str = "gpuwhy-driver";
/// The process name of `probe`'s worker, which can get stuck in the driver too.
pub const PROBE_WORKER_NAME: &str = "gpuwhy-probe";

impl HostEvidence {
    /// Adds what the libraries report, or the call in which they hung or crashed.
    pub(crate) fn query_driver(&mut self, machine: &Machine, deadline: Instant, with_cuda: bool) {
        if let Some(call) = stuck_call(machine) {
            self.host.hung_call = Some(call);
        } else if let Err(error) = self.ask_child(machine, deadline, with_cuda) {
            let reason = format!("the driver could not be asked: {error}");
            self.evidence.skipped.push(Skipped::new(FindingId::DriverNotLoaded, reason));
        }
    }

    fn ask_child(
        &mut self,
        machine: &Machine,
        deadline: Instant,
        with_cuda: bool,
    ) -> io::Result<()> {
        let mut command = process::helper(CHILD_COMMAND, CHILD_NAME)?;
        // `machine` may hold a job's variables, and the child must see the GPUs as that job does.
        for name in ["CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"] {
            command.env_remove(name).envs(machine.raw_variable(name).map(|value| (name, value)));
        }
        command.env_remove(gpuwhy_profile_protocol::INJECTION_VARIABLE);
        let mut child = command.args(with_cuda.then_some("--with-cuda")).spawn()?;
        log::debug!("process {} queries the driver", child.id());
        let events = process::messages(&mut child)?;

        // The call in progress in each library that has not finished.
        let mut calls: BTreeMap<_, _> = libraries(with_cuda)
            .map(|library| (library, "loading the driver".to_owned()))
            .collect();
        while let Some(call) = calls.values().next().cloned() {
            match events.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Event::Calling(library, call)) => drop(calls.insert(library, call)),
                Ok(Event::Found(evidence)) => self.evidence.merge(*evidence),
                Ok(Event::CudaDevices(count)) => self.host.cuda_devices = Some(count),
                Ok(Event::Finished(library)) => drop(calls.remove(&library)),
                Err(RecvTimeoutError::Timeout) => {
                    log::debug!("the driver timed out in {call}");
                    self.host.hung_call = Some(call);
                    // Do not wait for it: a process that is stuck in the kernel survives SIGKILL.
                    return child.kill();
                }
                Err(RecvTimeoutError::Disconnected) => {
                    self.host.crashed_call = Some(call);
                    break;
                }
            }
        }
        Ok(())
    }
}

fn libraries(with_cuda: bool) -> impl Iterator<Item = Library> {
    [Library::Nvml].into_iter().chain(with_cuda.then_some(Library::Cuda))
}

pub(crate) fn stuck_call(machine: &Machine) -> Option<String> {
    stuck_child(machine).map(|pid| format!("a call by an earlier gpuwhy (process {pid})"))
}

/// Finds a child of an earlier run that is stuck in the driver. A new one would only get stuck too.
pub fn stuck_child(machine: &Machine) -> Option<u32> {
    // Without a driver nothing can be stuck in it, and reading all of /proc takes time.
    if !machine.path("/proc/driver/nvidia").exists() {
        return None;
    }
    let is_stuck = |pid: u32| {
        let stat = Stat::on(machine, pid).filter(|stat| !stat.has_ended())?;
        match stat.name.as_str() {
            CHILD_NAME => Some(stat.age_seconds(machine)? > TIMEOUT.as_secs_f64()),
            // A healthy worker may run for minutes, so its age proves nothing.
            PROBE_WORKER_NAME => has_sigkill_pending(machine, pid),
            _ => None,
        }
    };
    procfs::ids(machine.path("/proc")).into_iter().find(|pid| is_stuck(*pid) == Some(true))
}

fn has_sigkill_pending(machine: &Machine, pid: u32) -> Option<bool> {
    let status = machine.read(&format!("/proc/{pid}/status"))?;
    let pending = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"))?;
    Some(u64::from_str_radix(pending.trim(), 16).ok()? >> (Signal::KILL.as_raw() - 1) & 1 == 1)
}

/// The child's main function. It queries the libraries in parallel, since each is slow to start.
pub fn serve_driver_query(with_cuda: bool) {
    process::become_helper(CHILD_NAME);
    // Nothing is sent. The channel closes when the last query drops its sender.
    let (running, all_done) = mpsc::channel::<()>();
    for library in libraries(with_cuda) {
        let running = running.clone();
        let query = move || {
            driver_query::run(library);
            drop(running);
        };
        // Without a thread, run it here. A panic would look like a crash of the driver.
        if std::thread::Builder::new().spawn(query).is_err() {
            driver_query::run(library);
        }
    }
    drop(running);
    // If the parent was interrupted, nobody else will end this process.
    if all_done.recv_timeout(TIMEOUT + Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
        let _ = kill_process(getpid(), Signal::KILL);
    }
}
