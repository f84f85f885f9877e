//! A fleet, as reports hold it. The nodes' own evidence is not kept.

use gpuwhy_evidence::Absence;
use gpuwhy_evidence::json::{apply, json_struct};

use crate::analysis::Unit;
use crate::finding::Severity;
use crate::words;

#[apply(json_struct!)]
pub struct Fleet {
    /// The nodes that answered, the largest group first.
    pub groups: Vec<Group>,
    pub absent: Vec<AbsentNodes>,
}

impl Fleet {
    pub fn answered(&self) -> usize {
        self.groups.iter().map(|group| group.nodes.len()).sum()
    }

    /// Why `--fail-on` cannot pass on this fleet.
    pub fn why_incomplete(&self) -> Option<&'static str> {
        match self.groups.iter().any(|group| group.gpus > 0) {
            true => None,
            false if self.groups.is_empty() => Some("no node answered"),
            false => Some("no node shows a GPU"),
        }
    }
}

/// Nodes with the same hardware.
#[apply(json_struct!)]
pub struct Group {
    /// The GPU model; empty if the nodes name none.
    pub model: String,
    /// How many GPUs each node usually has.
    pub gpus: usize,
    pub nodes: Vec<String>,
    /// The usual driver, libraries and settings.
    #[serde(rename = "stack")]
    pub environment: Vec<Usual>,
    #[serde(rename = "figures")]
    pub metrics: Vec<UsualMetric>,
    #[serde(rename = "oddities")]
    pub outliers: Vec<Outlier>,
}

impl Group {
    /// `12 nodes with 8 x H100 80GB HBM3`.
    pub fn describe(&self) -> String {
        let hardware = match (self.gpus, self.model.as_str()) {
            (0, _) => "no GPU that answers".to_owned(),
            (count, "") => words::count(count, "unnamed GPU"),
            (count, model) => format!("{count} x {model}"),
        };
        format!("{} with {hardware}", words::count(self.nodes.len(), "node"))
    }
}

#[apply(json_struct!)]
pub struct Usual {
    pub name: String,
    pub usual: String,
    /// How many nodes have the usual value.
    pub nodes: usize,
}

/// The median over the nodes of each one's worst GPU or pair.
#[apply(json_struct!)]
pub struct UsualMetric {
    pub name: String,
    pub title: String,
    pub unit: Unit,
    pub median: f64,
}

/// One way in which some nodes are unlike their group.
#[apply(json_struct!)]
pub struct Outlier {
    pub nodes: Vec<String>,
    /// The name of the attribute or metric, or the id of the finding.
    pub name: String,
    /// What these nodes have, and what is usual.
    pub description: String,
    pub severity: Severity,
    /// Whether as many nodes have this value as have the usual one.
    pub is_tie: bool,
    /// What to do about it.
    pub advice: String,
}

#[apply(json_struct!)]
pub struct AbsentNodes {
    pub nodes: Vec<String>,
    #[serde(flatten)]
    pub absence: Absence,
}
