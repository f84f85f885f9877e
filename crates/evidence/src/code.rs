//! The GPU code in files, and the container images that hold them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Arch, Version};

/// Inside a folder or an archive, only files named like these are opened as archives. Checkpoints
/// and data sets are zip and gzip files too.
const ARCHIVE_ENDINGS: [&str; 17] = [
    ".whl", ".egg", ".jar", ".war", ".aar", ".nupkg", ".zip", ".conda", ".tar", ".tgz", ".tar.gz",
    ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tar.zst", ".tzst",
];

/// A file with GPU code.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Binary {
    /// `!` separates an archive from its member.
    pub path: String,
    /// The input under which it was found, unless it was named itself.
    pub found_in: Option<String>,
    /// A program or shared library, as opposed to an object, a static library or bare code.
    pub loadable: bool,
    /// The entries of the loadable section, as cuobjdump counts them.
    pub cubin: BTreeMap<Arch, u32>,
    pub ptx: BTreeMap<Arch, u32>,
    /// The entries anywhere else in the file, as far as it was searched.
    pub other_cubin: BTreeMap<Arch, u32>,
    pub other_ptx: BTreeMap<Arch, u32>,
    pub searched_everywhere: bool,
    /// The newest CUDA toolkit that built a part of it.
    pub toolkit: Option<Version>,
    /// The oldest Linux driver on which a program built with that toolkit starts.
    pub minimum_driver: Option<Version>,
    pub verdicts: BTreeMap<Arch, Verdict>,
    /// What lies behind each verdict.
    // Boxed, since a map makes room for eleven values at once.
    pub coverage: BTreeMap<Arch, Box<Coverage>>,
    /// Its modules that have kernels, with those that offer the same code put together.
    pub modules: Vec<Modules>,
    /// Its number with whoever kept its PTX during the scan.
    #[serde(skip)]
    pub kept_as: Option<usize>,
}

impl Binary {
    /// Whether a path is in the download cache of pip, uv or conda, from which nothing is loaded.
    pub fn is_in_package_cache(path: &str) -> bool {
        [".cache/pip/", ".cache/uv/", "/pkgs/"].iter().any(|folder| path.contains(folder))
    }

    pub fn is_named_like_an_archive(name: &str) -> bool {
        ARCHIVE_ENDINGS.iter().any(|exit_status| name.ends_with(exit_status))
    }

    /// The outermost archive or image that it is in. A plain file's name can have a `!` too.
    pub fn archive(&self) -> Option<&str> {
        let mut starts = self.path.match_indices('!').map(|(at, _)| &self.path[..at]);
        let input = self.found_in.as_deref()?;
        starts.find(|start| *start == input || Self::is_named_like_an_archive(start))
    }

    pub fn file_name(&self) -> &str {
        Self::file_name_of(&self.path)
    }

    /// The last part of a path, which may lead into an archive.
    pub fn file_name_of(path: &str) -> &str {
        path.rsplit(['/', '!']).next().unwrap_or_default()
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Native,
    Partial,
    Jit,
    Fails,
    #[serde(other)]
    Unknown,
}

impl Verdict {
    /// As the JSON spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Partial => "partial",
            Self::Jit => "jit",
            Self::Fails => "fails",
            Self::Unknown => "unknown",
        }
    }
}

/// How a file's modules fare on one GPU.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Coverage {
    pub native_modules: u64,
    pub jit_modules: u64,
    pub missing_modules: u64,
    /// The PTX that would be compiled if every module were used.
    pub ptx_bytes: u64,
    /// The newest ISA version of that PTX.
    pub ptx_version: Option<Version>,
    /// An estimate of the least and the most that compiling it takes.
    pub compile_seconds: Option<[f64; 2]>,
    /// Absent when the cache is switched off.
    pub fits_cache: Option<bool>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    /// The driver picks from it.
    #[default]
    Loadable,
    /// The driver can compile and link it when no linked code fits.
    Relocatable,
    /// The library picks from it by rules of its own.
    #[serde(other)]
    Elsewhere,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Modules {
    pub place: Place,
    pub count: u64,
    pub cubin: Vec<Arch>,
    pub ptx: Vec<Ptx>,
    /// They also hold a kind of code that gpuwhy cannot judge.
    pub opaque: bool,
    /// The architectures for which other modules have machine code of all the same kernels.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub same_kernels_for: Vec<Arch>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ptx {
    pub arch: Arch,
    pub version: Version,
    /// In all of these modules together.
    pub bytes: u64,
}

/// What a container image's configuration says.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Image {
    /// It is also the `found_in` of the image's binaries.
    pub path: String,
    pub cuda_version: Option<Version>,
    /// NVIDIA_REQUIRE_CUDA, unless the image disables the check.
    pub requirement: Option<String>,
    /// Whether it carries a forward-compatibility libcuda.
    pub has_compat_driver: bool,
    /// Where the driver will keep its JIT cache.
    pub cache_path: String,
    /// Whether the image already has cache entries there.
    pub cache_is_filled: bool,
    /// Those that steer JIT compilation and its cache.
    pub variables: BTreeMap<String, String>,
    pub volumes: Vec<String>,
}

impl Image {
    pub fn holds(&self, binary: &Binary) -> bool {
        binary.found_in.as_ref() == Some(&self.path)
    }
}
