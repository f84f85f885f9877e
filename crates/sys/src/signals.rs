//! Blocks gpuwhy's signals, so that it can forward them to a job and still report when the job ends.
#![allow(unsafe_code, reason = "signal masks have no safe interface")]

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use libc::{c_int, sigset_t};
use rustix::process::{Pid, Signal};

use crate::procfs::Stat;

pub const WITNESS_COMMAND: &str = "__signal-witness";
/// Without "gpuwhy" in it, so that `pkill gpuwhy` counts as a signal for gpuwhy alone.
const WITNESS_NAME: &str = "signal-witness";
/// Slurm and systemd signal a job's processes one after another, so the witness may get one late.
const WITNESS_TIMEOUT: Duration = Duration::from_millis(50);
const TERMINATING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
/// All other signals are blocked, and forwarded. The first four are job control, which already
/// reaches the whole process group. The last two are raised by gpuwhy's own writes.
const NOT_FORWARDED: [c_int; 6] =
    [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGCONT, libc::SIGPIPE, libc::SIGXFSZ];

static PIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores SIGPIPE before `main`, so what was inherited is noted earlier still.
// SAFETY: the C library calls each entry as a C function, and this one needs nothing of the runtime.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn note() {
        PIPE_WAS_IGNORED.store(is_ignored(libc::SIGPIPE), Relaxed);
    }
    note
};

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: with no new action it only fills the old one, for which zeros are a valid start.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Makes a write past `ulimit -f` an error, and not gpuwhy's end. Unlike ignoring the signal, a
/// handler is not inherited by a job.
pub fn survive_file_size_limit() {
    extern "C" fn nothing(_: c_int) {}
    if !is_ignored(libc::SIGXFSZ) {
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGXFSZ, nothing as *const () as libc::sighandler_t) };
    }
}

pub fn ends_a_process(signal: Signal) -> bool {
    TERMINATING.contains(&signal)
}

/// In a container a group can have the id 0, which rustix takes for impossible.
pub(crate) fn is_in_our_group(process: Pid) -> bool {
    // SAFETY: it takes a number and returns one.
    unsafe { libc::getpgid(process.as_raw_pid()) == libc::getpgid(0) }
}

fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    // SAFETY: the set is emptied before it is used, and a wrong number is refused.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

fn take(set: &sigset_t, limit: Option<Duration>) -> Option<Signal> {
    let limit = limit.map(|limit| libc::timespec {
        tv_sec: limit.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: limit.subsec_nanos().into(),
    });
    let limit = limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: the set is valid, and the other two may be null.
    let number = unsafe { libc::sigtimedwait(set, std::ptr::null_mut(), limit) };
    // SAFETY: it is a member of the set, to which libc adds none of those that it reserves.
    (number > 0).then(|| unsafe { Signal::from_raw_unchecked(number) })
}

/// Exists once the signals are blocked. It keeps the earlier settings, for the job to inherit.
#[derive(Clone, Copy)]
pub struct Signals {
    blocked: sigset_t,
    inherited: sigset_t,
    child_was_ignored: bool,
}

impl Signals {
    /// It must be called before any thread starts, since threads inherit the mask.
    pub fn hold() -> Self {
        let blocked =
            set_of((1..=libc::SIGRTMAX()).filter(|signal| !NOT_FORWARDED.contains(signal)));
        let (mut inherited, child_was_ignored) = (set_of([]), is_ignored(libc::SIGCHLD));
        // SAFETY: both sets are valid. While SIGCHLD is ignored, the kernel drops exit statuses.
        unsafe {
            libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut inherited);
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        }
        Self { blocked, inherited, child_was_ignored }
    }

    pub fn next(&self, limit: Option<Duration>) -> Option<Signal> {
        take(&self.blocked, limit)
    }

    /// A pending signal that would have ended the process, had it not been blocked.
    pub fn request_to_end(&self) -> Option<c_int> {
        let effective =
            TERMINATING.map(Signal::as_raw).into_iter().filter(|signal| !is_ignored(*signal));
        take(&set_of(effective), Some(Duration::ZERO)).map(Signal::as_raw)
    }

    /// Waits that long for such a signal, or until a child ends.
    pub fn next_request_to_end(&self, limit: Duration) -> Option<Signal> {
        self.next(Some(limit))
            .filter(|signal| ends_a_process(*signal) && !is_ignored(signal.as_raw()))
    }

    /// Gives a child the signal settings that gpuwhy was started with.
    pub fn restore_in(self, job: &mut Command) {
        let ignored = [
            (libc::SIGPIPE, PIPE_WAS_IGNORED.load(Relaxed)),
            (libc::SIGCHLD, self.child_was_ignored),
        ];
        // SAFETY: between fork and exec it makes only calls that are safe in a signal handler.
        unsafe {
            job.pre_exec(move || {
                for (signal, _) in ignored.iter().filter(|(_, was_ignored)| *was_ignored) {
                    libc::signal(*signal, libc::SIG_IGN);
                }
                libc::pthread_sigmask(libc::SIG_SETMASK, &self.inherited, std::ptr::null_mut());
                Ok(())
            });
        }
    }
}

/// A shell ends its loop or script only if the command really died of Ctrl-C, and then shows the same
/// status. Any other parent expects the exit status 130.
pub fn repeat_interrupt_for_a_shell() {
    let parent = rustix::process::getppid().and_then(|pid| Stat::of(pid.as_raw_pid()));
    if parent.is_some_and(|parent| {
        ["sh", "bash", "dash", "zsh", "ksh", "fish"].contains(&parent.name.as_str())
    }) {
        // SAFETY: the set is valid, and the signal goes to this thread alone.
        unsafe {
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &set_of([libc::SIGINT]), std::ptr::null_mut());
            libc::raise(libc::SIGINT);
        }
    }
}

/// An idle process in gpuwhy's process group. A signal does not say whether it was sent to gpuwhy or
/// to the group. If the witness got it too then so did the job, and forwarding it would deliver it
/// twice: a second Ctrl-C or SIGTERM cuts short the saving of a checkpoint.
pub struct Witness(Option<(ChildStdin, ChildStdout)>);

impl Witness {
    /// The witness shows the job's arguments, so that `pkill -f` of them reaches it as it reaches the job.
    pub fn start(_blocked: &Signals, job: &[OsString]) -> Self {
        let child = crate::process::helper(WITNESS_COMMAND, WITNESS_NAME)
            .and_then(|mut helper| helper.arg("--").args(job).stdin(Stdio::piped()).spawn());
        Self(child.ok().and_then(|child| child.stdin.zip(child.stdout)))
    }

    pub(crate) fn also_got(&mut self, signal: Signal) -> bool {
        let mut answer = [0];
        self.0.as_mut().is_some_and(|(questions, answers)| {
            let asked = questions.write_all(&[signal.as_raw() as u8]);
            asked.and_then(|()| answers.read_exact(&mut answer)).is_ok() && answer == [1]
        })
    }
}

/// The witness's main function. It ends when gpuwhy does.
pub fn serve_witness() -> io::Result<()> {
    crate::process::become_helper(WITNESS_NAME);
    let mut answers = io::stdout().lock();
    io::stdin().lock().bytes().try_for_each(|signal| {
        let got = take(&set_of([signal?.into()]), Some(WITNESS_TIMEOUT)).is_some();
        answers.write_all(&[got.into()]).and_then(|()| answers.flush())
    })
}
