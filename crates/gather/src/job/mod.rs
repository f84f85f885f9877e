//! Runs a job, or finds one that runs, and watches it. docs/run.md describes the method.
//!
//! Three threads fill one `Log`: from /proc, from NVML's child process, and from the library that
//! the driver loads into the job. `recording` and `summary` then make evidence of it.

mod gpu;
pub(crate) mod launcher;
mod log;
pub(crate) mod outputs;
pub(crate) mod process;
mod recording;
mod summary;
pub(crate) mod system;
mod timeline;
mod watcher;

pub use gpu::monitor::{MONITOR_COMMAND, serve_monitor};
pub use gpu::readable_kernel_name;
pub use process::Child;
pub use process::relay::{RELAY_COMMAND, serve_relay};
pub use process::signals::{WITNESS_COMMAND, repeat_interrupt_for_a_shell, serve_witness};
pub use watcher::{Options, Watcher};
