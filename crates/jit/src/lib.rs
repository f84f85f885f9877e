//! Removes JIT compilation from a program's start-up: [`cache`] fills and moves the driver's cache,
//! and [`bake`] adds machine code to the program itself.
//!
//! This crate changes a user's files. Each result is written in a scratch folder on the same file
//! system, checked, and then renamed into place.

pub mod bake;
pub mod cache;
mod child;
mod queue;
pub mod replace;
mod scratch;
mod spool;
mod targets;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use gpuwhy_sys::lock;

pub use queue::{Limits, Progress};
pub use spool::Spool;
pub use targets::{Targets, arch_of};

fn sha256_of(file: &Path) -> io::Result<String> {
    Ok(gpuwhy_sys::copy_hashed(&mut File::open(file)?, &mut io::sink())?.1)
}

fn read_start(reader: impl Read, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    reader.take(max_bytes).read_to_end(&mut start).map(|_| start)
}
