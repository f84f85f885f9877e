//! Takes JIT compilation out of a program's start: by filling and moving the driver's cache, or by
//! adding machine code to the program.
//!
//! This is the only crate that changes a user's files. Whatever it writes is made in a `Scratch`
//! folder on the same file system, checked, and then renamed into place.

pub mod bake;
pub mod cache;
pub mod json_lines;
mod need;
mod queue;
mod rationed;
pub mod replace;
mod scratch;
mod spool;

use std::fs::File;
use std::io;
use std::path::Path;

use sha2::{Digest, Sha256};

pub use need::{Targets, arch_of};
pub use queue::{Limits, Progress};
pub use rationed::Rationed;
pub use scratch::{SCRATCH_COMMAND, Scratch, serve_scratch};
pub use spool::Spool;

/// Copies all of `from`, and gives its length and its checksum in hex.
pub fn copy_hashed(from: &mut impl io::Read, to: &mut impl io::Write) -> io::Result<(u64, String)> {
    let (mut hasher, mut buffer, mut total) = (Sha256::new(), vec![0; 64 << 10], 0);
    while let length @ 1.. = from.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
        to.write_all(&buffer[..length])?;
        total += length as u64;
    }
    Ok((total, format!("{:x}", hasher.finalize())))
}

fn sha256_of(file: &Path) -> io::Result<String> {
    Ok(copy_hashed(&mut File::open(file)?, &mut io::sink())?.1)
}

/// What a panicking thread left is still sound, and its panic surfaces when it is joined.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(2026);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
