//! A fleet, as reports hold it. The nodes' own evidence is not kept.

use gpuwhy_evidence::Absence;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Severity, Unit, words};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Fleet {
    /// The nodes that answered, the largest group first.
    pub groups: Vec<Group>,
    pub absent: Vec<AbsentNodes>,
}

impl Fleet {
    pub fn answered(&self) -> usize {
        self.groups.iter().map(|group| group.nodes.len()).sum()
    }

    /// Why a gate cannot pass on it.
    pub fn shortfall(&self) -> Option<&'static str> {
        match self.groups.iter().any(|group| group.gpus > 0) {
            true => None,
            false if self.groups.is_empty() => Some("no node answered"),
            false => Some("no node shows a GPU"),
        }
    }
}

/// Nodes with the same hardware.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Group {
    /// Empty for nodes that name none.
    pub model: String,
    /// How many each node usually has.
    pub gpus: usize,
    pub nodes: Vec<String>,
    pub stack: Vec<Usual>,
    pub figures: Vec<UsualFigure>,
    pub oddities: Vec<Outlier>,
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Usual {
    pub name: String,
    pub usual: String,
    /// How many have it.
    pub nodes: usize,
}

/// The median over the nodes of each one's worst GPU or pair.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct UsualFigure {
    pub name: String,
    pub title: String,
    pub unit: Unit,
    pub median: f64,
}

/// One way in which some nodes are unlike their group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Outlier {
    pub nodes: Vec<String>,
    /// Of the setting or the figure, or the id of the finding.
    pub name: String,
    /// What these nodes have, and what is usual.
    pub description: String,
    pub severity: Severity,
    /// As many nodes have this as have what is called usual.
    pub is_tie: bool,
    /// What to do about it.
    pub advice: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AbsentNodes {
    pub nodes: Vec<String>,
    #[serde(flatten)]
    pub absence: Absence,
}
