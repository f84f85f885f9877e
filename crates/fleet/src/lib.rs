//! Collects the reports of many nodes: from files, from a stream, or through Slurm. This crate only
//! finds each report and its node. The caller's `parse` function reads what is in it.

mod files;
mod input;
pub mod slurm;
mod srun_label;
mod stream;

use std::collections::BTreeMap;

use gpuwhy_evidence::{Absence, redact};

pub use files::read;
pub use input::Source;

/// A node prints this and its name before it starts work, so that it is known even if it hangs.
pub const START_MARKER: &str = "gpuwhy: looking at node ";
pub const INTERRUPTED: &str = "gpuwhy was interrupted first";
const NO_REPORT: &str = "its answer is not a report";
/// A report of a thousand libraries is a few megabytes.
const MAX_REPORT_BYTES: usize = 32 << 20;

/// Reads the JSON values in some bytes.
pub type Parse<T> = dyn Fn(&[u8]) -> Vec<Parsed<T>> + Send + Sync;

/// The result of parsing one JSON value.
pub enum Parsed<T> {
    /// With the node's name, if the report has one.
    Report(Option<String>, T),
    /// It is damaged or not a report, which counts against the node.
    Invalid(String),
    /// It is a report that this gpuwhy cannot read, which is not the node's fault.
    Unsupported(String),
}

/// In each list, the first string is the name of a node or an input.
pub struct Collected<T> {
    pub reports: Vec<(String, T)>,
    pub absent: Vec<(String, Absence)>,
    /// Inputs that could not be read, with the reason.
    pub unreadable: Vec<(String, String)>,
    /// Files and pods that hold no report and do not count as nodes, with the reason.
    pub ignored: Vec<(String, String)>,
    /// Other names of the nodes above: their line prefixes and their file names.
    pub aliases: Vec<String>,
    /// How many GPUs Slurm lists for each node.
    pub listed_gpus: BTreeMap<String, u32>,
    /// The signal that ended the collection early.
    pub interruption: Option<i32>,
}

// Deriving it would require `T: Default`.
impl<T> Default for Collected<T> {
    fn default() -> Self {
        let (reports, absent, unreadable, ignored, aliases, listed_gpus) = Default::default();
        Self { reports, absent, unreadable, ignored, aliases, listed_gpus, interruption: None }
    }
}

/// An unreachable node, with a line of its output after the reason: `REASON: "LINE"`.
fn unreachable_with_output(reason: &str, line: &str) -> Absence {
    let line: String = redact::secrets(line.trim()).chars().take(200).collect();
    let quoted = if line.is_empty() { line } else { format!(": \"{line}\"") };
    Absence::unreachable(format!("{reason}{quoted}"))
}
