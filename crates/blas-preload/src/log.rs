//! The little that the library says.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use gpuwhy_blas_core::Call;
use gpuwhy_blas_core::record::{Event, Outcome};
use once_cell::race::OnceBox;

use crate::settings::Settings;

static ERROR_FILE: OnceBox<(u64, u64)> = OnceBox::new();

/// To the log file, or else to standard error. No descriptor is kept, since programs close them.
fn say(text: &str) {
    let line = format!("[gpuwhy] {}\n", text.replace(char::is_control, " "));
    let open = |file| File::options().append(true).create(true).open(file).ok();
    match Settings::get().log.as_ref().and_then(open) {
        Some(mut file) => drop(file.write_all(line.as_bytes())),
        None => write_error(&line),
    }
}

/// The device and inode of descriptor 2, if it is a file on a disk.
fn error_file() -> Option<(u64, u64)> {
    // SAFETY: zeros are a valid start for what fstat fills.
    let mut status: libc::stat = unsafe { std::mem::zeroed() };
    // SAFETY: a closed descriptor is only an error.
    unsafe { libc::fstat(libc::STDERR_FILENO, &mut status) };
    (status.st_mode & libc::S_IFMT == libc::S_IFREG).then_some((status.st_dev, status.st_ino))
}

pub(crate) fn note_standard_error() {
    error_file().into_iter().for_each(|file| drop(ERROR_FILE.set(Box::new(file))));
}

/// Without std's lock, which a fork could leave held.
fn write_error(line: &str) {
    // A program that has closed its streams gets that number for its next data file.
    if error_file().is_some_and(|file| ERROR_FILE.get() != Some(&file)) {
        return;
    }
    // SAFETY: the address and the length are those of a live string.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

pub(crate) fn complain(text: &str) {
    write_error(&format!("[gpuwhy] {text}\n"));
}

/// Under `blas run`, the report says it instead.
pub(crate) fn advise(text: &str) {
    if crate::record().is_none() || Settings::get().log.is_some() {
        say(text);
    }
}

pub(crate) fn problem(text: &str) {
    crate::record().inspect(|record| record.add(&Event::Problem(text.to_owned())));
    advise(text);
}

pub(crate) fn trace(call: &Call, outcome: Outcome, time: Duration) {
    let (Call { routine, m, n, k, .. }, seconds) = (call, time.as_secs_f64());
    let (side, why) = match outcome {
        Outcome::Gpu => ("gpu", String::new()),
        _ => ("cpu", format!(" ({})", outcome.name())),
    };
    say(&format!("{routine}[{side}]: m={m}, n={n}, k={k}, {seconds:.6} s{why}"));
}
