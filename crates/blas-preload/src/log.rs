//! The library's messages, which go to the log file or else to standard error.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use gpuwhy_blas_core::record::Event;
use gpuwhy_blas_core::{Call, Outcome};
use once_cell::race::OnceBox;
use rustix::fs::FileType;
use rustix::stdio::stderr;

use crate::settings::Settings;

/// What `stderr_file` returned when the library was loaded.
static STDERR_AT_LOAD: OnceBox<Option<(u64, u64)>> = OnceBox::new();

/// The log file is opened for each line, since programs close descriptors that they did not open.
fn write_line(text: &str) {
    let line = format!("[gpuwhy] {}\n", text.replace(char::is_control, " "));
    let open = |file| File::options().append(true).create(true).open(file).ok();
    match Settings::get().log.as_ref().and_then(open) {
        Some(mut file) => drop(file.write_all(line.as_bytes())),
        None => to_stderr(&line),
    }
}

/// The device and inode of descriptor 2, if it is a regular file.
fn stderr_file() -> Option<(u64, u64)> {
    let status = rustix::fs::fstat(stderr()).ok()?;
    FileType::from_raw_mode(status.st_mode).is_file().then_some((status.st_dev, status.st_ino))
}

/// So that `to_stderr` can tell if the program has replaced it.
pub(crate) fn remember_stderr() {
    drop(STDERR_AT_LOAD.set(Box::new(stderr_file())));
}

/// Avoids std's lock on stderr, which a fork could leave held.
fn to_stderr(line: &str) {
    // If the program has closed stderr, descriptor 2 may now be one of its data files.
    if stderr_file().is_none_or(|file| STDERR_AT_LOAD.get() == Some(&Some(file))) {
        let _ = rustix::io::write(stderr(), line.as_bytes());
    }
}

/// Under `blas run` it is in the report, so it is kept off standard error.
pub(crate) fn problem(text: &str) {
    crate::record_event(|| Event::Problem(text.to_owned()));
    if crate::record().is_none() || Settings::get().log.is_some() {
        write_line(text);
    }
}

/// For a call that nothing can compute. The loader exits the same way for a missing symbol.
pub(crate) fn fatal(text: &str) -> ! {
    to_stderr(&format!("[gpuwhy] {text}\n"));
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(127) }
}

pub(crate) fn trace(call: &Call, outcome: Outcome, time: Duration) {
    let (Call { routine, m, n, k, .. }, seconds) = (call, time.as_secs_f64());
    let (side, why) = match outcome {
        Outcome::Gpu => ("gpu", String::new()),
        _ => ("cpu", format!(" ({})", <&str>::from(outcome))),
    };
    write_line(&format!("{routine}[{side}]: m={m}, n={n}, k={k}, {seconds:.6} s{why}"));
}
