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

pub use checksum::copy_hashed;
pub use limited_reader::LimitedReader;
pub use machine::Machine;
