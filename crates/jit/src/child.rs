//! What the two kinds of compiler process, ptxas and the driver's worker, have in common.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use rustix::process::{Signal, set_parent_process_death_signal};

/// The named compiler died of SIGKILL, which usually comes from the OOM killer.
#[derive(Debug, thiserror::Error)]
#[error("{0} was killed, perhaps for lack of memory")]
pub(crate) struct Killed(pub(crate) &'static str);

pub(crate) fn was_killed(status: ExitStatus) -> bool {
    status.signal() == Some(Signal::KILL.as_raw())
}

/// Has the child killed when the thread that starts it ends, and so also when gpuwhy is killed.
#[allow(unsafe_code)]
pub(crate) fn kill_with_parent(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) }
}
