//! What `bake` and the `cache` commands did.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Arch, Version};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Bake {
    /// Those that were baked, restored, or needed baking.
    pub files: Vec<BakedFile>,
    /// Those that were used.
    pub assemblers: Vec<Assembler>,
    /// What was written, or looked at if nothing was.
    pub result: String,
    /// The place that `-o` named, if something else appeared there and `result` is beside it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub taken_output: Option<String>,
    pub seconds: f64,
}

/// A ptxas.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Assembler {
    pub path: String,
    pub version: Version,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BakedFile {
    /// `!` separates a wheel from its member.
    pub path: String,
    pub outcome: BakeOutcome,
    /// One for each module and GPU.
    pub cubins_added: u64,
    pub bytes_before: u64,
    pub bytes_after: u64,
    pub backup: Option<String>,
    /// Where the backup of what had this name before has gone.
    pub earlier_backup: Option<String>,
    /// Where it led, if it was a symbolic link. That file is as it was.
    pub was_link_to: Option<String>,
    /// Whether the driver still has to compile some of it.
    pub needs_jit: bool,
    /// Why all or some of it was not baked.
    pub reasons: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BakeOutcome {
    Baked,
    Restored,
    /// Something went wrong, and the file is as it was.
    Failed,
    /// It is of a kind that cannot be baked.
    #[default]
    #[serde(other)]
    Left,
}

#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    Vec => #[serde(skip_serializing_if = "Vec::is_empty")],
)]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CacheWork {
    pub action: CacheAction,
    pub limit_bytes: u64,
    /// Whether the cache is on a volume; absent outside a container.
    pub outlives_container: Option<bool>,
    pub bundle: Option<String>,
    /// The driver and the GPUs that the bundle is from, in words.
    pub bundle_origin: Option<String>,
    pub warmed: Vec<WarmedFile>,
    pub packed: Vec<PackedEntry>,
    pub entries_added: u64,
    /// A bundle's entries that the cache already had.
    pub entries_present: u64,
    pub entries_evicted: u64,
    /// Those that were not packed or imported, being damaged, or for another driver or GPU.
    pub entries_left_out: u64,
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CacheAction {
    Warm,
    Export,
    Import,
    #[default]
    #[serde(other)]
    Status,
}

/// Counts are of modules, once for each kind of GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WarmedFile {
    pub path: String,
    pub compiled: u64,
    pub already_cached: u64,
    pub failed: u64,
    pub reasons: Vec<String>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PackedEntry {
    /// Its path in the cache.
    pub name: String,
    pub target: Option<Arch>,
    pub size_bytes: u64,
    /// The first kernel in its PTX.
    pub kernel: Option<String>,
    /// The file that it is for, when the bundle was limited to some.
    pub file: Option<String>,
}
