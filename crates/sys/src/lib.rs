//! The process plumbing that the sources of evidence share: helper processes, signals, /proc and
//! resource limits.

pub mod cgroup;
mod checksum;
pub mod json_lines;
pub mod launcher;
mod limited_reader;
pub mod loader;
pub mod machine;
pub mod maps;
pub mod private_folder;
pub mod process;
pub mod procfs;
pub mod signals;
pub mod timing;
pub mod ulimit;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use checksum::copy_hashed;
pub use limited_reader::LimitedReader;
pub use machine::Machine;

/// Ignores poisoning, so that one thread's panic does not spread to the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
