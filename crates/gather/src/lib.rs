//! Observes, and never judges: pasted text, files, the live machine and a job all become `Evidence`.

pub mod files;
pub mod host;
pub mod job;
mod snapshots;
pub mod text;
mod variables;

pub use snapshots::Snapshots;
