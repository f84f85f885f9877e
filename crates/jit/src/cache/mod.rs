//! `gpuwhy cache`: reads, fills and moves the driver's JIT cache. docs/cache.md gives its format.

pub mod bundle;
mod compiler;
mod entry;
mod index;
mod store;
pub mod warm;
mod worker;

pub use compiler::DriverInfo;
pub use entry::{Entry, Stamp, check_readable, entries};
pub use index::is_indexed;
pub use store::{CacheFull, Store};
pub use worker::{WORKER_COMMAND, serve_worker};
