//! Tests each GPU and each pair of GPUs, for `gpuwhy probe`.
//!
//! The parent process chooses the tests (`plan`) and writes each to a `journal` before it starts.
//! A `worker` process makes all the calls to the driver, since any of them can hang.

mod client;
mod journal;
mod libraries;
mod monitor;
mod plan;
mod protocol;
mod skip;
mod worker;

use std::io;
use std::path::PathBuf;

use gpuwhy_evidence::{Evidence, ProbedGpu, Route};

pub use plan::gather;
pub use protocol::WORKER_COMMAND;
pub use worker::serve;

pub struct Options {
    pub include_busy: bool,
    pub risky_pairs: bool,
    pub load_seconds: f64,
    pub data: Option<PathBuf>,
    pub journal: Option<PathBuf>,
    /// Says how two GPUs are connected, and whether direct traffic between them is safe to try.
    pub route: fn(&Evidence, &ProbedGpu, &ProbedGpu) -> Route,
}

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("interrupted")]
    Interrupted { signal: i32 },
    #[error("cannot keep a journal in {}: {cause}; name another folder with --journal", folder.display())]
    Journal { folder: PathBuf, cause: io::Error },
    #[error("cannot start the process that runs the tests: {0}")]
    Worker(io::Error),
}
