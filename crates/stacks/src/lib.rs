//! Reads a thread's stack without stopping it, and numbers the stacks that were seen.
//!
//! The agent uses this inside a job, at its CUDA calls, and the recorder from outside. So it must stay
//! small. Every read goes through a [`Memory`], for which a wrong address is an error and no crash.

mod memory;
pub mod native;
pub mod python;
mod table;

pub use memory::{Memory, Snapshot, read_process};
pub use table::{StackTable, mix};
