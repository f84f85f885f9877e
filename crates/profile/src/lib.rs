//! Runs a job, or finds one that runs, and watches it. docs/run.md describes the method.
//!
//! Three threads fill one `Log`: from /proc, from NVML's child process, and from the library that
//! the driver loads into the job. `recording` and `summary` then make evidence of it.

pub mod experiment;
mod gpu;
mod log;
pub(crate) mod outputs;
mod recording;
mod relay;
mod summary;
pub(crate) mod system;
mod timeline;
mod watcher;

pub use gpu::monitor::{MONITOR_COMMAND, serve_monitor};
pub use gpu::readable_kernel_name;
pub use relay::{RELAY_COMMAND, serve_relay};
pub use watcher::{Options, Watcher};
