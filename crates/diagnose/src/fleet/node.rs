//! The little that is kept of each report, so that ten thousand fit in memory.

use std::collections::BTreeMap;

use gpuwhy_evidence::{Evidence, Skipped};

use crate::Finding;
use crate::quantities::{self, Reading};
use crate::traits::{self, Layer, Trait};

/// These belong to the job or the container in which the report was made.
const NOT_THE_NODES: [&str; 5] =
    ["CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "CUDA_CACHE_PATH", "CPU cores", "container"];

pub struct Node {
    pub command: String,
    /// In RFC 3339 and UTC, so that text order is time order.
    pub time: String,
    pub findings: Vec<Finding>,
    pub(super) skipped: Vec<Skipped>,
    pub(super) model: String,
    pub(super) gpus: usize,
    pub(super) traits: Vec<Trait>,
    pub(super) readings: Vec<Reading>,
    /// Its variables and installed libraries were all looked at, so that one not listed is absent.
    pub(super) is_whole: bool,
}

impl Node {
    pub fn new(
        command: String,
        time: String,
        evidence: &Evidence,
        findings: Vec<Finding>,
        skipped: Vec<Skipped>,
    ) -> Self {
        let mut traits = traits::of(evidence);
        let mut take =
            |name: &str| Some(traits.remove(traits.iter().position(|own| own.name == name)?).value);
        let model = take(traits::GPU).unwrap_or_default();
        take(traits::GPU_COUNT);
        traits.retain(|own| {
            own.layer != Layer::Command && !NOT_THE_NODES.contains(&own.name.as_str())
        });
        let is_late = evidence.gaps.iter().any(|gap| gap.check == "library-conflict");
        Self {
            is_whole: ["check", "probe"].contains(&command.as_str())
                && evidence.host.is_some()
                && !is_late,
            readings: quantities::of_hardware(evidence),
            gpus: evidence.gpus.len(),
            command,
            time,
            findings,
            skipped,
            model,
            traits,
        }
    }

    /// Takes from an older report of another command what this one did not look at.
    fn complete_with(&mut self, older: Self) {
        let is_unseen =
            |id: &str| self.skipped.iter().any(|own| own.check == id) || older.command == "run";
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
    // What looked at the whole machine leads, however old.
    all.sort_by(|(_, a), (_, b)| (b.is_whole, &b.time).cmp(&(a.is_whole, &a.time)));
    let (mut nodes, mut seen, mut passed_over) =
        (BTreeMap::<String, Node>::new(), std::collections::HashSet::new(), 0);
    for (name, node) in all {
        match (seen.insert((name.clone(), node.command.clone())), nodes.get_mut(&name)) {
            (false, _) => passed_over += 1,
            (true, Some(known)) => known.complete_with(node),
            (true, None) => drop(nodes.insert(name, node)),
        }
    }
    (nodes, passed_over)
}
