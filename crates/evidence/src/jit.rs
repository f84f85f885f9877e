//! What `bake` and the `cache` commands did.

use crate::json::{apply, json_enum, json_struct, required_json, sparse_json_struct};
use crate::{Arch, Version};

#[apply(json_struct!)]
pub struct Bake {
    /// The files that were baked or restored, or that needed baking.
    pub files: Vec<BakedFile>,
    /// The copies of ptxas that were used.
    pub assemblers: Vec<Assembler>,
    /// The path that was written, or the input if nothing was written.
    pub result: String,
    /// The path given to `-o`, if another file appeared there meanwhile and `result` is beside it.
    pub taken_output: Option<String>,
    pub seconds: f64,
}

/// A ptxas.
#[apply(required_json!)]
#[derive(Eq, PartialOrd, Ord)]
pub struct Assembler {
    pub path: String,
    pub version: Version,
}

#[apply(json_struct!)]
pub struct BakedFile {
    /// `!` separates a wheel from its member.
    pub path: String,
    pub outcome: BakeOutcome,
    /// One for each module and GPU.
    pub cubins_added: u64,
    pub bytes_before: u64,
    pub bytes_after: u64,
    pub backup: Option<String>,
    /// The new path of a backup that belonged to an earlier file of the same name.
    pub earlier_backup: Option<String>,
    /// The target, if the file was a symbolic link. The target is unchanged.
    pub was_link_to: Option<String>,
    /// Whether the driver still has to compile some of it.
    pub needs_jit: bool,
    /// Why all or some of it was not baked.
    pub reasons: Vec<String>,
}

#[apply(json_enum!)]
#[derive(Default)]
pub enum BakeOutcome {
    Baked,
    Restored,
    /// Something went wrong, and the file is unchanged.
    Failed,
    /// The file needs no baking, or is of a kind that cannot be baked.
    #[default]
    #[serde(other, rename = "left")]
    Unchanged,
}

#[apply(sparse_json_struct!)]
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
    /// Entries that were not packed or imported: damaged ones, and those for another driver or GPU.
    pub entries_left_out: u64,
    pub seconds: f64,
}

#[apply(json_enum!)]
#[derive(Default)]
pub enum CacheAction {
    Warm,
    Export,
    Import,
    #[default]
    #[serde(other)]
    Status,
}

/// A file given to `cache warm`. Each of its modules is counted once for each kind of GPU.
#[apply(json_struct!)]
pub struct WarmedFile {
    pub path: String,
    pub compiled: u64,
    pub already_cached: u64,
    pub failed: u64,
    pub reasons: Vec<String>,
}

#[apply(json_struct!)]
pub struct PackedEntry {
    /// Its path in the cache.
    pub name: String,
    pub target: Option<Arch>,
    pub size_bytes: u64,
    /// The first kernel in its PTX.
    pub kernel: Option<String>,
    /// The file whose code it holds, if the export was limited to named files.
    pub file: Option<String>,
}
