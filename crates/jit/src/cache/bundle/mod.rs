//! A bundle carries cache entries to another machine: a gzipped tar of a manifest and the entries.

mod export;
mod import;
mod manifest;

pub use export::export;
pub use import::{Bundle, MAX_BYTES};
pub use manifest::{Gpu, Origin};

/// The folder of the archive that holds the entries.
const FOLDER: &str = "cache/";
