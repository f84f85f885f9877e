//! The little that is kept of each report, so that ten thousand fit in memory.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use gpuwhy_evidence::{Evidence, FindingId, Skipped};

use crate::Finding;
use crate::analysis::attributes::{self, Attribute, Layer};
use crate::analysis::metrics::{self, Reading};

/// These belong to the job or the container in which the report was made.
const NOT_THE_NODES: [&str; 6] = [
    attributes::GPUS_USED,
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "CUDA_CACHE_PATH",
    "CPU cores",
    "container",
];

/// A report that is so much older than the node's newest says nothing about it now.
const STALE_SECONDS: u64 = 7 * 24 * 3600;
/// These look at the whole machine.
const OF_MACHINES: [&str; 2] = ["check", "probe"];

pub struct Node {
    pub command: String,
    /// When its report was made, in seconds since 1970.
    pub time: u64,
    /// How many GPUs the scheduler says that it has.
    pub listed_gpus: usize,
    pub findings: Vec<Finding>,
    pub(super) skipped: Vec<Skipped>,
    pub(super) model: String,
    pub(super) gpus: usize,
    pub(super) traits: Vec<Attribute>,
    pub(super) readings: Vec<Reading>,
    /// Its variables and installed libraries were all looked at, so that one not listed is absent.
    pub(super) is_whole: bool,
}

impl Node {
    pub fn new(
        command: String,
        time: u64,
        evidence: &Evidence,
        findings: Vec<Finding>,
        skipped: Vec<Skipped>,
    ) -> Self {
        let mut traits = attributes::of(evidence);
        let mut take =
            |name: &str| Some(traits.remove(traits.iter().position(|own| own.name == name)?).value);
        let model = take(attributes::GPU).unwrap_or_default();
        take(attributes::GPU_COUNT);
        traits.retain(|own| {
            own.layer != Layer::Command && !NOT_THE_NODES.contains(&own.name.as_str())
        });
        let is_late = evidence.skipped.iter().any(|gap| gap.check == FindingId::LibraryConflict);
        Self {
            is_whole: OF_MACHINES.contains(&command.as_str())
                && evidence.host.is_some()
                && !is_late,
            readings: metrics::of_hardware(evidence),
            gpus: evidence.gpus.len(),
            command,
            time,
            listed_gpus: 0,
            findings,
            skipped,
            model,
            traits,
        }
    }

    /// Takes from an older report of another command what this one did not look at.
    fn complete_with(&mut self, older: Self) {
        let is_unseen = |id: &str| self.skipped.iter().any(|own| own.check == id);
        let lacks_figures = self.readings.is_empty() && !older.readings.is_empty();
        let is_kept = |own: &Finding| {
            let is_of_tests =
                own.evidence.iter().any(|quote| quote.source == gpuwhy_evidence::Probe::SOURCE);
            self.findings.iter().all(|new| new.id != own.id)
                && (is_unseen(&own.id) || is_of_tests && self.readings.is_empty())
        };
        let kept: Vec<Finding> =
            older.findings.iter().filter(|own| is_kept(own)).cloned().collect();
        self.findings.extend(kept);
        if lacks_figures {
            self.readings = older.readings;
            self.skipped.retain(|own| older.skipped.iter().any(|old| old.check == own.check));
        }
    }
}

/// One node for each name, and how many reports were passed over for newer ones.
pub(super) fn newest(mut all: Vec<(String, Node)>) -> (BTreeMap<String, Node>, usize) {
    let mut latest = HashMap::new();
    for (name, node) in &all {
        latest
            .entry(name.clone())
            .and_modify(|time: &mut u64| *time = node.time.max(*time))
            .or_insert(node.time);
    }
    all.sort_by_key(|(_, node)| Reverse((OF_MACHINES.contains(&node.command.as_str()), node.time)));
    let (mut nodes, mut seen, mut passed_over) =
        (BTreeMap::<String, Node>::new(), HashSet::new(), 0);
    for (name, node) in all {
        let counts = latest[&name] - node.time <= STALE_SECONDS
            && seen.insert((name.clone(), node.command.clone()));
        match (counts, nodes.get_mut(&name)) {
            (false, _) => passed_over += 1,
            (true, Some(known)) => known.complete_with(node),
            (true, None) => drop(nodes.insert(name, node)),
        }
    }
    (nodes, passed_over)
}
