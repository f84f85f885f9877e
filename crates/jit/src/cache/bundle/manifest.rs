//! A bundle's `manifest.json`: the machine that it was made on, and its entries' checksums.

use anyhow::{Context, Result, ensure};
use gpuwhy_evidence::{Arch, Version};
use serde::{Deserialize, Serialize};

pub(super) const NAME: &str = "manifest.json";
pub(super) const MAX_BYTES: u64 = 256 << 20;
/// Increase it only for a change that an older release would misread.
pub(super) const FORMAT: u64 = 1;

/// A machine's driver and GPUs, as far as they are known.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    pub driver: Option<Version>,
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: Option<String>,
    pub arch: Arch,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub gpuwhy_cache_bundle: u64,
    #[serde(flatten)]
    pub origin: Origin,
    pub entries: Vec<ListedEntry>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ListedEntry {
    pub name: String,
    pub bytes: u64,
    pub sha256: String,
    /// `compiler` and `target` are for people to read. An import takes them from the entry itself.
    pub compiler: Option<String>,
    pub target: Option<Arch>,
}

impl Manifest {
    pub(super) fn parse(text: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            gpuwhy_cache_bundle: u64,
        }
        const DAMAGED: &str = "its manifest is damaged";
        let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
        let format =
            serde_json::from_slice::<Versioned>(text).context(DAMAGED)?.gpuwhy_cache_bundle;
        ensure!(format <= FORMAT, "it has the newer format {format}; upgrade gpuwhy");
        serde_json::from_slice(text).context(DAMAGED)
    }
}

impl Origin {
    /// For example, `NVIDIA H200 (sm_90) and sm_80`.
    pub(super) fn gpu_names(&self) -> String {
        let name = |gpu: &Gpu| match &gpu.name {
            Some(name) => format!("{name} ({})", gpu.arch),
            None => gpu.arch.to_string(),
        };
        self.gpus.iter().map(name).collect::<Vec<_>>().join(" and ")
    }
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.driver {
            Some(version) => write!(f, "{} with driver {version}", self.gpu_names()),
            None => write!(f, "{} with an unknown driver", self.gpu_names()),
        }
    }
}
