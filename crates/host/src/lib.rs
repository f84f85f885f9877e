//! Inspects the machine that gpuwhy runs on. It changes nothing and needs no root.

mod background;
pub mod caches;
mod check;
mod compiling;
pub mod driver_child;
pub mod driver_query;
mod gpu_code;
pub mod kernel_log;
pub mod libraries;
pub mod nvblas;
pub mod pci;
pub mod python;
pub mod system;

use gpuwhy_evidence::{Evidence, Host};

pub use background::start;
pub use check::{gather, without_code};
pub use compiling::{add_gpus, cache_contents, cache_settings, find_ptxas, gpus, limits};
pub use driver_child::{CHILD_COMMAND, PROBE_WORKER_NAME, serve_driver_query};

/// Partial results. `host` stays apart from `evidence` because several steps fill in its fields.
#[derive(Default)]
pub struct HostEvidence {
    pub evidence: Evidence,
    pub host: Host,
}
