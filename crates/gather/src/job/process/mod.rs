//! Runs the job so that it cannot tell: with its own streams, terminal, signals and exit status.

pub(crate) mod relay;
pub(crate) mod signals;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use gpuwhy_evidence::Ending;
use gpuwhy_jit::json_lines;
use rustix::process::{self as system, Pid, Signal, WaitOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;

use signals::{Signals, Witness};

/// A key that is pressed twice to end the job must not cost the report.
const REPORT_GRACE: Duration = Duration::from_secs(5);

/// Gpuwhy again, as one of its helpers. It inherits the blocked signals, and so survives Ctrl-C.
pub(crate) fn helper(subcommand: &str, name: &str) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0(name).arg(subcommand).stdin(Stdio::null()).stderr(Stdio::null());
    command.stdout(Stdio::piped());
    Ok(command)
}

/// The first thing that a helper does.
pub(crate) fn become_helper(name: &str) {
    crate::host::driver_child::close_inherited_descriptors();
    drop(std::fs::write("/proc/self/comm", name));
}

/// A helper's messages, which can then be waited for with a deadline.
pub(crate) fn messages<T: DeserializeOwned + Send + 'static>(
    helper: &mut std::process::Child,
) -> io::Result<Receiver<T>> {
    let output = helper.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let (sender, messages) = mpsc::channel();
    std::thread::Builder::new()
        .spawn(move || json_lines::receive(output).all(|message| sender.send(message).is_ok()))?;
    Ok(messages)
}

/// If the helper has died, its silence says so.
pub(crate) fn tell(helper: &mut std::process::Child, message: &impl Serialize) {
    let line = serde_json::to_string(message).unwrap_or_default() + "\n";
    drop(helper.stdin.as_mut().map(|input| input.write_all(line.as_bytes())));
}

pub struct Child {
    pub pid: u32,
    endings: Receiver<Ending>,
    ending: Option<Ending>,
}

impl Child {
    /// It stays in gpuwhy's process group, where the terminal and the shell expect it.
    pub fn spawn(mut job: Command, signals: Signals, witness: Witness) -> io::Result<Self> {
        let (sender, endings) = mpsc::channel();
        let (announce, announced) = mpsc::channel();
        // The thread comes first, since a job that has started must be looked after.
        std::thread::Builder::new().spawn(move || {
            let Ok(pid) = announced.recv() else { return };
            let _ = sender.send(supervise(pid, signals, witness));
            let ended = Instant::now();
            loop {
                let signal = signals.next(None);
                if signal.is_some_and(signals::ends_a_process) && ended.elapsed() > REPORT_GRACE {
                    std::process::exit(128 + signal.map_or(0, Signal::as_raw));
                }
            }
        })?;
        signals.restore_in(&mut job);
        let child = job.spawn()?;
        let _ = announce.send(Pid::from_child(&child));
        Ok(Self { pid: child.id(), endings, ending: None })
    }

    /// `None` if it still runs after `limit`.
    pub fn wait(&mut self, limit: Option<Duration>) -> Option<Ending> {
        let receive = || self.endings.recv_timeout(limit.unwrap_or(Duration::MAX)).ok();
        self.ending = self.ending.or_else(receive);
        self.ending
    }
}

pub(crate) fn command(arguments: &[OsString]) -> Command {
    let mut command = Command::new(arguments.first().cloned().unwrap_or_default());
    command.args(arguments.iter().skip(1));
    command
}

pub(crate) fn words(arguments: &[OsString]) -> Vec<String> {
    arguments.iter().map(|word| word.to_string_lossy().into()).collect()
}

fn supervise(job: Pid, signals: Signals, mut witness: Witness) -> Ending {
    loop {
        // As process 1 of a container, gpuwhy inherits every orphan, and reaps them all.
        while let Ok(Some((pid, status))) =
            system::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)
        {
            // The shell takes its terminal back only when it sees gpuwhy stop as well.
            if pid == job
                && status.stopping_signal() == Some(Signal::TSTP.as_raw())
                && io::stdin().is_terminal()
            {
                let _ = system::kill_process(system::getpid(), Signal::TSTP);
            }
            let signal = status.terminating_signal().map(|signal| Ending::Signal(signal as u8));
            let exit = status.exit_status().map(|code| Ending::ExitStatus(code as u8));
            if let Some(ending) = signal.or(exit).filter(|_| pid == job) {
                return ending;
            }
        }
        let Some(signal) = signals.next(None).filter(|signal| *signal != Signal::CHILD) else {
            continue;
        };
        if !(witness.also_got(signal) && signals::is_in_our_group(job)) {
            let _ = system::kill_process(job, signal);
        }
    }
}
