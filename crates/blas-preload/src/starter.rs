//! Runs a program without a fork. Before glibc 2.24 std's `Command` forks, which runs the user's
//! fork handlers (OpenBLAS's stops its threads) and can fail in a program that fills the memory.

use std::ffi::{CString, OsStr, c_char, c_int};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

/// How an old glibc says that the program could not be run.
const NOT_RUN: c_int = 127;

fn check(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status)) }
}

fn pointers(strings: &[CString]) -> Vec<*mut c_char> {
    strings.iter().map(|own| own.as_ptr().cast_mut()).chain([std::ptr::null_mut()]).collect()
}

/// Runs it to its end in a process group of its own, without the `unset` variables. `streams` are
/// its input and output.
pub(crate) fn run(
    command: [&OsStr; 3],
    unset: &[&str],
    streams: [BorrowedFd; 2],
) -> io::Result<()> {
    let words = command.iter().map(|word| CString::new(word.as_bytes()));
    let variables = std::env::vars_os()
        .filter(|(name, _)| unset.iter().all(|own| name != own))
        .map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()));
    let (words, variables): (Vec<_>, Vec<_>) =
        (words.collect::<Result<_, _>>()?, variables.collect::<Result<_, _>>()?);
    // A clone is never 0, 1 or 2, which are free in a program that has closed its streams.
    let [input, output] = streams.map(|stream| stream.try_clone_to_owned());
    let (input, output, mut pid) = (input?, output?, 0);
    // SAFETY: both structures are initialised before their use, and only the actions hold memory.
    // The lists end in null, and their strings and the descriptors outlive the call.
    unsafe {
        let (mut attributes, mut actions) = std::mem::zeroed();
        check(libc::posix_spawnattr_init(&mut attributes))?;
        let flags = libc::POSIX_SPAWN_USEVFORK | libc::POSIX_SPAWN_SETPGROUP as libc::c_short;
        check(libc::posix_spawnattr_setflags(&mut attributes, flags))?;
        check(libc::posix_spawn_file_actions_init(&mut actions))?;
        let nowhere = c"/dev/null".as_ptr();
        let added = [
            libc::posix_spawn_file_actions_adddup2(&mut actions, input.as_raw_fd(), 0),
            libc::posix_spawn_file_actions_adddup2(&mut actions, output.as_raw_fd(), 1),
            libc::posix_spawn_file_actions_addopen(&mut actions, 2, nowhere, libc::O_WRONLY, 0),
        ];
        let spawned = added.into_iter().try_for_each(check).and_then(|()| {
            let (words, variables) = (pointers(&words), pointers(&variables));
            let (program, words, variables) = (words[0], words.as_ptr(), variables.as_ptr());
            check(libc::posix_spawnp(&mut pid, program, &actions, &attributes, words, variables))
        });
        libc::posix_spawn_file_actions_destroy(&mut actions);
        spawned?;
    }
    // It stays 0 if the user's program has reaped the child first.
    let mut status = 0;
    // SAFETY: it writes one int.
    while unsafe { libc::waitpid(pid, &mut status, 0) } < 0
        && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
    {}
    match libc::WIFEXITED(status) && libc::WEXITSTATUS(status) == NOT_RUN {
        true => Err(io::Error::other("it is missing, or cannot be run")),
        false => Ok(()),
    }
}
