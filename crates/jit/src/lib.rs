//! Removes JIT compilation from a program's start-up: [`cache`] fills and moves the driver's cache,
//! and [`bake`] adds machine code to the program itself.
//!
//! This crate changes a user's files. Each result is written in a scratch folder on the same file
//! system, checked, and then renamed into place.

pub mod bake;
pub mod cache;
mod child;
mod queue;
mod scratch;
mod spool;
mod targets;

use std::fs::File;
use std::io;
use std::path::Path;

use gpuwhy_sys::{lock, read_up_to};

pub use queue::{Limits, Progress};
pub use spool::Spool;
pub use targets::{Targets, arch_of};

fn sha256_of(file: &Path) -> io::Result<String> {
    Ok(gpuwhy_sys::copy_hashed(&mut File::open(file)?, &mut io::sink())?.1)
}
