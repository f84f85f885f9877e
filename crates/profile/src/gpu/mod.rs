//! The two views of the job's GPUs: NVML's samples, and the trace from inside the job.

mod devices;
pub(crate) mod injection;
mod jit;
mod kernels;
mod memory;
pub(crate) mod monitor;
mod operations;
mod owners;
mod traces;

pub(crate) use devices::{Devices, LAG_SECONDS};
pub(crate) use jit::JitLog;
pub use kernels::readable_kernel_name;
pub(crate) use memory::MemoryLog;
pub(crate) use traces::Traces;
