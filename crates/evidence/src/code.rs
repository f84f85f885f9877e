//! The GPU code in files, and the container images that hold them.

use std::collections::BTreeMap;

use crate::json::{apply, json_enum, json_struct, required_json};
use crate::{Arch, Version};

/// Inside a folder or an archive, only files named like these are opened as archives. Checkpoints
/// and data sets are zip and gzip files too.
const ARCHIVE_ENDINGS: [&str; 17] = [
    ".whl", ".egg", ".jar", ".war", ".aar", ".nupkg", ".zip", ".conda", ".tar", ".tgz", ".tar.gz",
    ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tar.zst", ".tzst",
];

/// A file with GPU code.
#[apply(json_struct!)]
pub struct Binary {
    /// `!` separates an archive from its member.
    pub path: String,
    /// The folder, archive or image in which it was found. Absent if the user named the file.
    pub found_in: Option<String>,
    /// A program or shared library, as opposed to an object, a static library or bare code.
    pub loadable: bool,
    /// How many cubins (machine code) the loadable section has, as cuobjdump counts them.
    pub cubin: BTreeMap<Arch, u32>,
    /// The same for PTX.
    pub ptx: BTreeMap<Arch, u32>,
    /// The cubins elsewhere in the file. This may be incomplete unless `searched_everywhere`.
    pub other_cubin: BTreeMap<Arch, u32>,
    pub other_ptx: BTreeMap<Arch, u32>,
    pub searched_everywhere: bool,
    /// The newest CUDA toolkit that built a part of it.
    pub toolkit: Option<Version>,
    /// The oldest Linux driver on which a program built with that toolkit starts.
    pub minimum_driver: Option<Version>,
    pub verdicts: BTreeMap<Arch, Verdict>,
    /// The numbers behind each verdict.
    // Boxed, since a BTreeMap allocates room for eleven values at once.
    pub coverage: BTreeMap<Arch, Box<Coverage>>,
    /// The modules that have kernels, grouped by the architectures that they have code for.
    pub modules: Vec<Modules>,
    /// The scan can hand a file's PTX to its caller. This is the index under which it did.
    #[serde(skip)]
    pub spool_id: Option<usize>,
}

impl Binary {
    /// Whether a path is in the download cache of pip, uv or conda, from which nothing is loaded.
    pub fn is_in_package_cache(path: &str) -> bool {
        [".cache/pip/", ".cache/uv/", "/pkgs/"].iter().any(|folder| path.contains(folder))
    }

    pub fn is_named_like_an_archive(name: &str) -> bool {
        ARCHIVE_ENDINGS.iter().any(|ending| name.ends_with(ending))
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

#[apply(json_enum!)]
#[derive(strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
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
        self.into()
    }
}

/// How many of a file's modules have machine code, only PTX, or no code for one GPU.
#[apply(json_struct!)]
pub struct Coverage {
    pub native_modules: u64,
    pub jit_modules: u64,
    pub missing_modules: u64,
    /// The PTX that would be compiled if every module were used.
    pub ptx_bytes: u64,
    /// The newest ISA version of that PTX.
    pub ptx_version: Option<Version>,
    /// The estimated shortest and longest time to compile that PTX.
    pub compile_seconds: Option<[f64; 2]>,
    /// Whether the result fits into the JIT cache. Absent when the cache is switched off.
    pub fits_cache: Option<bool>,
}

#[apply(json_enum!)]
#[derive(Default)]
pub enum CodeSection {
    /// The section from which the driver loads code.
    #[default]
    Loadable,
    /// Code that the driver can compile and link when no linked code fits.
    Relocatable,
    /// Code that the library selects and loads by itself.
    #[serde(other)]
    Elsewhere,
}

/// A group of modules with code for the same architectures.
#[apply(json_struct!)]
pub struct Modules {
    pub place: CodeSection,
    pub count: u64,
    pub cubin: Vec<Arch>,
    pub ptx: Vec<Ptx>,
    /// The modules also hold a kind of code that gpuwhy cannot read.
    pub opaque: bool,
    /// The architectures for which other modules have machine code of all the same kernels.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub same_kernels_for: Vec<Arch>,
}

#[apply(required_json!)]
pub struct Ptx {
    pub arch: Arch,
    pub version: Version,
    /// The total for the group of modules.
    pub bytes: u64,
}

/// What a container image's configuration says.
#[apply(json_struct!)]
pub struct Image {
    /// The image's binaries have this as their `found_in`.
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
    /// The environment variables that control JIT compilation and its cache.
    pub variables: BTreeMap<String, String>,
    pub volumes: Vec<String>,
}

impl Image {
    pub fn holds(&self, binary: &Binary) -> bool {
        binary.found_in.as_ref() == Some(&self.path)
    }
}
