//! Takes JIT compilation out of a program's start: by filling and moving the driver's cache, or by
//! adding machine code to the program.
//!
//! This is the only crate that changes a user's files. Whatever it writes is made in a `Scratch`
//! folder on the same file system, checked, and then renamed into place.

pub mod bake;
pub mod cache;
mod need;
mod queue;
pub mod replace;
mod scratch;
mod spool;

use std::fs::File;
use std::io;
use std::path::Path;

use gpuwhy_sys::copy_hashed;

pub use need::{Targets, arch_of};
pub use queue::{Limits, Progress};
pub use scratch::{SCRATCH_COMMAND, Scratch, serve_scratch};
pub use spool::Spool;

fn sha256_of(file: &Path) -> io::Result<String> {
    Ok(copy_hashed(&mut File::open(file)?, &mut io::sink())?.1)
}

/// What a panicking thread left is still sound, and its panic surfaces when it is joined.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
