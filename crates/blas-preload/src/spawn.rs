//! Starts the GPU process with posix_spawn. Before glibc 2.24 std's `Command` forks, which runs the
//! user's fork handlers (OpenBLAS's stops its threads) and can fail when memory is nearly full.

use std::ffi::{CString, c_char, c_int};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpuwhy_blas_core::protocol::{SERVER_COMMAND, VERSION};
use gpuwhy_blas_core::settings::RECORD;
use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, waitpid};

/// The exit status by which an old glibc reports that exec failed.
const EXEC_FAILED: c_int = 127;

fn check(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status)) }
}

fn pointers(strings: &[CString]) -> Vec<*mut c_char> {
    strings.iter().map(|text| text.as_ptr().cast_mut()).chain([std::ptr::null_mut()]).collect()
}

/// Runs it in a new process group, and waits for it. `stdio` is its standard input and output.
pub(crate) fn run_server(executable: &Path, stdio: [BorrowedFd; 2]) -> io::Result<()> {
    let program = CString::new(executable.as_os_str().as_bytes())?;
    let words = [program, CString::new(SERVER_COMMAND)?, CString::new(VERSION.to_string())?];
    let variables = std::env::vars_os()
        .filter(|(name, _)| name != "LD_PRELOAD" && name != RECORD)
        .map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()))
        .collect::<Result<Vec<_>, _>>()?;
    // A clone is never 0, 1 or 2, so the dup2 calls below cannot overwrite each other's source.
    let [input, output] = stdio.map(|stream| stream.try_clone_to_owned());
    let (input, output, mut pid) = (input?, output?, 0);
    // SAFETY: both structures are initialised before their use, and only the actions hold memory.
    // The lists end in null, and their strings and the descriptors outlive the call.
    unsafe {
        let (mut attributes, mut actions) = std::mem::zeroed();
        check(libc::posix_spawnattr_init(&mut attributes))?;
        let flags = libc::POSIX_SPAWN_USEVFORK | libc::POSIX_SPAWN_SETPGROUP as libc::c_short;
        check(libc::posix_spawnattr_setflags(&mut attributes, flags))?;
        check(libc::posix_spawn_file_actions_init(&mut actions))?;
        let null = c"/dev/null".as_ptr();
        let added = [
            libc::posix_spawn_file_actions_adddup2(&mut actions, input.as_raw_fd(), 0),
            libc::posix_spawn_file_actions_adddup2(&mut actions, output.as_raw_fd(), 1),
            libc::posix_spawn_file_actions_addopen(&mut actions, 2, null, libc::O_WRONLY, 0),
        ];
        let spawned = added.into_iter().try_for_each(check).and_then(|()| {
            let (words, variables) = (pointers(&words), pointers(&variables));
            let (program, words, variables) = (words[0], words.as_ptr(), variables.as_ptr());
            check(libc::posix_spawnp(&mut pid, program, &actions, &attributes, words, variables))
        });
        libc::posix_spawn_file_actions_destroy(&mut actions);
        spawned?;
    }
    // There is no status if the user's program has reaped the child first.
    match retry_on_intr(|| waitpid(Pid::from_raw(pid), WaitOptions::empty())) {
        Ok(Some((_, status))) if status.exit_status() == Some(EXEC_FAILED) => {
            Err(io::Error::other("it is missing, or cannot be run"))
        }
        _ => Ok(()),
    }
}
