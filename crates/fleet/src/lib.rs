//! Collects many nodes' reports: from files, from a stream, or through Slurm. What a report means
//! is for the caller's `parse` to say.

mod cut_lines;
mod input;
mod saved;
pub mod slurm;
mod stream;

use std::collections::BTreeMap;
use std::fmt::Write;

use gpuwhy_evidence::{Absence, redact};

pub use saved::{Source, read};

/// What a node prints before its work, so that one that never finishes is known by name.
pub const GREETING: &str = "gpuwhy: looking at node ";
/// A report of a thousand libraries is a few megabytes.
const MAX_REPORT_BYTES: usize = 32 << 20;

const NO_REPORT: &str = "its answer is no report";
const INTERRUPTED: &str = "gpuwhy was interrupted first";

/// One JSON value.
pub enum Parsed<T> {
    /// With the node's name, if it has one.
    Report(Option<String>, T),
    /// It is no report, for this reason.
    Rubbish(String),
    /// It is a report that cannot be used here.
    Refused(String),
}

pub struct Collected<T> {
    pub reports: Vec<(String, T)>,
    pub absent: Vec<(String, Absence)>,
    /// The inputs that could not be read, with the reason.
    pub unreadable: Vec<(String, String)>,
    /// Files and pods that hold no report, and may be no node.
    pub strays: Vec<(String, String)>,
    /// Other names of the nodes above: their prefixes in a stream, and their files.
    pub aliases: Vec<String>,
    /// How many GPUs the scheduler gave on each.
    pub listed_gpus: BTreeMap<String, u32>,
    /// The signal that ended it early.
    pub interruption: Option<i32>,
}

impl<T> Default for Collected<T> {
    fn default() -> Self {
        let (reports, absent, unreadable, strays, aliases, listed_gpus) = Default::default();
        Self { reports, absent, unreadable, strays, aliases, listed_gpus, interruption: None }
    }
}

/// `its answer is no report: "…"`.
fn rubbish(what: &str, last_line: &str) -> Absence {
    let (mut reason, masked) = (what.to_owned(), redact::secrets(last_line.trim()));
    if !masked.is_empty() {
        let _ = write!(reason, ": \"{}\"", masked.chars().take(200).collect::<String>());
    }
    Absence::unreachable(reason)
}

/// As process 1 of a container, it would ignore a signal that it does not wait for.
pub fn wait_to_be_ended() {
    let signals = gpuwhy_sys::signals::Signals::hold();
    while signals.next_request_to_end(std::time::Duration::MAX).is_none() {}
}
