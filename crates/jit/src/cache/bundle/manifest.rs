//! What a bundle says of itself.

use anyhow::{Context, Result, bail};
use gpuwhy_evidence::{Arch, Version};
use serde::{Deserialize, Serialize};

pub(crate) const NAME: &str = "manifest.json";
pub(crate) const MAX_BYTES: u64 = 256 << 20;
/// Raised only for a change that an older reader would misread.
const FORMAT: u64 = 1;

/// A machine, as far as it is known.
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
pub(crate) struct Manifest {
    gpuwhy_cache_bundle: u64,
    #[serde(flatten)]
    pub origin: Origin,
    pub entries: Vec<Listed>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Listed {
    pub name: String,
    pub bytes: u64,
    pub sha256: String,
    /// These two are for people. An import reads them from the entry.
    pub compiler: Option<String>,
    pub target: Option<Arch>,
}

impl Manifest {
    pub(crate) fn new(origin: Origin, entries: Vec<Listed>) -> Self {
        Self { gpuwhy_cache_bundle: FORMAT, origin, entries }
    }

    pub(crate) fn parse(text: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            gpuwhy_cache_bundle: u64,
        }
        const DAMAGED: &str = "its manifest is damaged";
        let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
        match serde_json::from_slice::<Versioned>(text).context(DAMAGED)?.gpuwhy_cache_bundle {
            ..=FORMAT => serde_json::from_slice(text).context(DAMAGED),
            newer => bail!(
                "it is in format {newer}, and this release reads format {FORMAT}: upgrade gpuwhy"
            ),
        }
    }
}

impl Origin {
    /// `NVIDIA H200 (sm_90) and sm_80`.
    pub(crate) fn gpu_names(&self) -> String {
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
