//! What `fleet` keeps of each node's report: little enough that ten thousand fit in memory.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use gpuwhy_evidence::{Evidence, FindingId, Probe, Skipped};
use itertools::Itertools;

use crate::analysis::attributes::{self, Attribute, Layer};
use crate::analysis::metrics::{self, Samples};
use crate::finding::Finding;

/// These belong to the job or the container in which the report was made.
const JOB_ATTRIBUTES: [&str; 6] = [
    attributes::GPUS_USED,
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "CUDA_CACHE_PATH",
    "CPU cores",
    "container",
];

/// A report that is so much older than the node's newest says nothing about it now.
const STALE_SECONDS: u64 = 7 * 24 * 3600;
/// The commands that examine the whole machine.
const MACHINE_COMMANDS: [&str; 2] = ["check", "probe"];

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
    pub(super) attributes: Vec<Attribute>,
    pub(super) samples: Vec<Samples>,
    /// Whether all its variables and libraries were examined, so that one not listed is absent.
    pub(super) is_complete: bool,
}

impl Node {
    pub fn new(
        command: String,
        time: u64,
        evidence: &Evidence,
        findings: Vec<Finding>,
        skipped: Vec<Skipped>,
    ) -> Self {
        let mut attributes = attributes::of(evidence, evidence.command().cloned());
        let gpu = attributes.iter().find(|attribute| attribute.name == attributes::GPU);
        let model = gpu.map(|gpu| gpu.value.clone()).unwrap_or_default();
        attributes.retain(|Attribute { name, layer, .. }| {
            let is_hardware = name == attributes::GPU || name == attributes::GPU_COUNT;
            *layer != Layer::Command && !is_hardware && !JOB_ATTRIBUTES.contains(&name.as_str())
        });
        // That check is skipped when listing the libraries took too long.
        let timed_out =
            evidence.skipped.iter().any(|skipped| skipped.check == FindingId::LibraryConflict);
        let is_of_machine = MACHINE_COMMANDS.contains(&command.as_str()) && evidence.is_live();
        Self {
            is_complete: is_of_machine && !timed_out,
            samples: metrics::of_hardware(evidence),
            gpus: evidence.gpus.len(),
            command,
            time,
            listed_gpus: 0,
            findings,
            skipped,
            model,
            attributes,
        }
    }

    /// Takes from a report of another command what this one did not check.
    fn complete_with(&mut self, mut older: Self) {
        older.findings.retain(|old| {
            let was_skipped = self.skipped.iter().any(|skipped| skipped.check == old.id);
            let is_from_probe = old.evidence.iter().any(|quote| quote.source == Probe::SOURCE);
            self.findings.iter().all(|new| new.id != old.id)
                && (was_skipped || is_from_probe && self.samples.is_empty())
        });
        self.findings.extend(older.findings);
        if self.samples.is_empty() && !older.samples.is_empty() {
            self.samples = older.samples;
            self.skipped.retain(|new| older.skipped.iter().any(|old| old.check == new.check));
        }
    }
}

/// One node for each name, and how many reports were ignored in favour of newer ones.
pub(crate) fn newest(mut all: Vec<(String, Node)>) -> (BTreeMap<String, Node>, usize) {
    let latest = all.iter().map(|(name, node)| (name.clone(), node.time)).into_grouping_map().max();
    all.sort_by_key(|(_, node)| {
        Reverse((MACHINE_COMMANDS.contains(&node.command.as_str()), node.time))
    });
    let (mut nodes, mut seen, mut outdated) = (BTreeMap::<String, Node>::new(), HashSet::new(), 0);
    for (name, node) in all {
        let counts = latest[&name] - node.time <= STALE_SECONDS
            && seen.insert((name.clone(), node.command.clone()));
        match (counts, nodes.get_mut(&name)) {
            (false, _) => outdated += 1,
            (true, Some(known)) => known.complete_with(node),
            (true, None) => drop(nodes.insert(name, node)),
        }
    }
    (nodes, outdated)
}
