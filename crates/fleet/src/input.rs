//! Works out which node each report in one file or stream belongs to, and which nodes gave none.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use gpuwhy_evidence::Absence;

use crate::stream::Label;
use crate::{Collected, INTERRUPTED, NO_REPORT, Parsed};

/// A report names its node within this many bytes.
const HEAD_BYTES: usize = 4096;
const HOLDS_NO_REPORT: &str = "it holds no report";

#[derive(Clone)]
pub struct Source {
    /// `-` is standard input.
    pub path: PathBuf,
    /// It was given on the command line, and not found in a folder.
    pub is_argument: bool,
}

impl Source {
    pub(crate) fn is_stdin(&self) -> bool {
        self.path == Path::new("-")
    }

    fn name(&self) -> String {
        if self.is_stdin() { "standard input".to_owned() } else { self.path.display().to_string() }
    }

    fn file_name(&self) -> String {
        let file = self.path.file_name().filter(|_| !self.is_stdin());
        file.map_or(self.name(), |name| name.to_string_lossy().into())
    }

    fn node_name(&self) -> String {
        let suffixes = [".gz", ".json", ".jsonl", ".log", ".out", ".txt"];
        suffixes.iter().fold(&*self.file_name(), |name, end| name.trim_end_matches(end)).to_owned()
    }
}

/// Finds the `"node"` of a report that cannot be parsed.
fn node_in(json: &[u8]) -> Option<String> {
    const KEY: &[u8] = b"\"node\":";
    let key = memchr::memmem::find(&json[..json.len().min(HEAD_BYTES)], KEY)?;
    serde_json::Deserializer::from_slice(&json[key + KEY.len()..]).into_iter().next()?.ok()
}

/// What has been read from one source so far.
pub(crate) struct Input<T> {
    reports: Vec<(Option<String>, T)>,
    /// The labels under which some node's report came, usable or not.
    pub answered: BTreeSet<Label>,
    /// The nodes that printed the start marker under each label.
    pub started: BTreeMap<Label, Vec<String>>,
    /// What came under each label in place of a report.
    pub failures: BTreeMap<Label, Absence>,
    /// The nodes that are named in an unusable report.
    absent: Vec<(String, Absence)>,
    pub read_error: Option<String>,
    pub is_complete: bool,
}

impl<T> Input<T> {
    pub(crate) fn new() -> Self {
        let (reports, answered, started, failures, absent) = Default::default();
        Self { reports, answered, started, failures, absent, read_error: None, is_complete: false }
    }

    pub(crate) fn add(&mut self, label: Label, parsed: Parsed<T>, json: &[u8]) {
        match parsed {
            Parsed::Report(name, report) => self.reports.push((name.or(label.clone()), report)),
            Parsed::Invalid(reason) => match node_in(json) {
                Some(node) => self.absent.push((node, Absence::unreachable(reason))),
                None => return drop(self.failures.insert(label, Absence::unreachable(reason))),
            },
            Parsed::Unsupported(reason) => {
                let absence = Absence::skipped("its report cannot be read");
                self.absent.extend(node_in(json).map(|node| (node, absence)));
                self.read_error = Some(reason);
            }
        }
        self.answered.insert(label);
    }

    /// The nodes that are known from a start marker or a label, and may have given no report. The
    /// diagnosis later drops those that did give one.
    fn silent_nodes(&mut self) -> Vec<(String, Absence)> {
        let mut silent = Vec::new();
        for (label, nodes) in &self.started {
            let absence = match self.failures.remove(label).filter(|_| label.is_some()) {
                Some(absence) => absence,
                None if self.is_complete => {
                    Absence::unreachable("it started, and has not finished")
                }
                None => Absence::skipped("it had not finished when gpuwhy was interrupted"),
            };
            silent.extend(nodes.iter().map(|node| (node.clone(), absence.clone())));
        }
        // In plain text, what looks like a label is more likely a time or a line number.
        let has_labels = self.answered.iter().chain(self.started.keys()).any(Option::is_some);
        let failures = self.failures.iter().filter(|(label, _)| !self.answered.contains(label));
        for (label, absence) in failures {
            let node = label.clone().filter(|label| has_labels || label.starts_with("pod/"));
            silent.extend(node.map(|node| (node, absence.clone())));
        }
        silent
    }

    /// `has_reports` says whether any source at all holds a report.
    pub(crate) fn finish(mut self, source: &Source, has_reports: bool, into: &mut Collected<T>) {
        let (file_node, silent) = (source.node_name(), self.silent_nodes());
        if silent.is_empty() && self.answered.is_empty() && self.read_error.is_none() {
            if !self.is_complete {
                into.absent.push((file_node.clone(), Absence::skipped(INTERRUPTED)));
            } else if source.is_stdin() {
                self.read_error = Some(HOLDS_NO_REPORT.to_owned());
            } else if source.file_name().contains(".json") || source.is_argument && has_reports {
                let failure = self.failures.into_values().next();
                let absence = failure.unwrap_or(Absence::unreachable(NO_REPORT));
                into.absent.push((file_node.clone(), absence));
            } else {
                into.ignored.push((source.name(), HOLDS_NO_REPORT.to_owned()));
            }
        }
        into.absent.extend(self.absent.into_iter().chain(silent));
        into.unreadable.extend(self.read_error.map(|reason| (source.name(), reason)));
        into.aliases.extend((self.answered.len() == 1).then(|| file_node.clone()));
        into.aliases.extend(self.answered.into_iter().chain(self.started.into_keys()).flatten());
        let unnamed = self.reports.iter().filter(|(name, _)| name.is_none()).count();
        for (number, (name, report)) in (1..).zip(self.reports) {
            let suffix = if unnamed == 1 { String::new() } else { format!("#{number}") };
            into.reports.push((name.unwrap_or(format!("{file_node}{suffix}")), report));
        }
    }
}
