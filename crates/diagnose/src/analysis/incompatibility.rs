//! Finds the scanned files that a program would load, and that do not suit the GPUs or the driver.

use std::collections::{BTreeMap, BTreeSet};

use gpuwhy_evidence::{Arch, Binary, CodeSection, Coverage, Evidence, Quote, Suffix, Verdict};
use itertools::Itertools;

use crate::analysis::{build_advice, code, environment};
use crate::finding::Confidence::{Certain, Likely, Possible};
use crate::finding::Draft;
use crate::finding::Severity::{self, Note, Warning};
use crate::knowledge::{architectures, toolkits};
use crate::words;

/// A number after one of these words marks a build variant, as in `libx_cu121.so`.
const VARIANT_MARKS: [&str; 5] = ["cu", "sm", "compute", "arch", "fa"];
/// NVIDIA's libraries that serve only some GPUs by design, and are not called on the others.
const SELECTIVE_LIBRARIES: [&str; 9] = [
    "cusparseLt",
    "nvshmem",
    "cudnn_engines",
    "cutensor",
    "nvinfer_builder_resource",
    "cufile",
    "nvperf",
    "cupti",
    "pcsampling",
];
/// The driver's own libraries carry code for the driver's use.
const DRIVER_LIBRARIES: [&str; 4] = ["libcuda.so", "libnvidia-", "libcudadebugger", "libnvoptix"];

/// What is wrong with a file, least severe first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Incompatibility {
    Jit,
    SomeKernelsMissing,
    PtxTooNew,
    NoCode,
    DriverTooOld,
}

pub(crate) struct AffectedFile<'a> {
    pub binary: &'a Binary,
    /// Absent when only the driver was given.
    pub gpu: Option<Arch>,
    pub coverage: Coverage,
}

pub(crate) struct AffectedFiles<'a> {
    evidence: &'a Evidence,
    /// One for each file and GPU, the most PTX first.
    pub cases: Vec<AffectedFile<'a>>,
    /// False when all are files that a job may well never load, or that cost it next to nothing.
    pub matters: bool,
    /// If the files do have machine code: the variable that makes the driver ignore it.
    forced_jit: Option<&'static str>,
}

fn kinds_of(evidence: &Evidence, binary: &Binary, gpu: Option<Arch>) -> Vec<Incompatibility> {
    let coverage = gpu.and_then(|gpu| binary.coverage.get(&gpu));
    let verdict = gpu.and_then(|gpu| binary.verdicts.get(&gpu));
    let has_ptx = coverage.is_some_and(|coverage| coverage.ptx_version.is_some());
    let mut all = match verdict {
        Some(Verdict::Jit) => vec![Incompatibility::Jit],
        Some(Verdict::Fails) if has_ptx => vec![Incompatibility::PtxTooNew],
        Some(Verdict::Fails) => vec![Incompatibility::NoCode],
        _ => Vec::new(),
    };
    let versions = binary.toolkit.as_ref().zip(code::driver_limit(evidence, binary));
    let too_old = versions.is_some_and(|(toolkit, limit)| !toolkits::starts_on(toolkit, &limit));
    let is_incomplete = gpu.zip(coverage).is_some_and(|(gpu, coverage)| {
        matches!(verdict, Some(Verdict::Partial | Verdict::Jit))
            && code::lacks_kernels(evidence, binary, gpu, coverage)
            && !code::picks_kernels_by_gpu(binary)
    });
    all.extend(is_incomplete.then_some(Incompatibility::SomeKernelsMissing));
    all.extend(too_old.then_some(Incompatibility::DriverTooOld));
    all
}

/// The path with its variant numbers taken out: `libx_cuda121.so` and `libx_cuda128.so` share one.
fn family(binary: &Binary) -> String {
    let inner = binary.found_in.as_deref().and_then(|input| binary.path.strip_prefix(input));
    let Some(inner) = inner else { return binary.path.clone() };
    let (mut family, mut rest) = (binary.path[..binary.path.len() - inner.len()].to_owned(), inner);
    while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
        let (before, number) = rest.split_at(start);
        let length = number.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(number.len());
        let mut words =
            before.trim_end_matches(['_', '-']).rsplit(|c: char| !c.is_ascii_alphabetic());
        let word = words.next().unwrap_or_default();
        family += before;
        rest = &number[length..];
        if VARIANT_MARKS.contains(&word) || word.ends_with("cuda") || before.ends_with("cuda_v") {
            let has_suffix = !number[..length].ends_with('.') && rest.starts_with(['a', 'f']);
            rest = &rest[usize::from(has_suffix)..];
        } else {
            family += &number[..length];
        }
    }
    family + rest
}

/// The folder of the Python package that holds a file.
fn package_of(path: &str) -> Option<&str> {
    let end_of = |parent: &&str| Some(path.rfind(parent)? + parent.len());
    let start = code::PACKAGE_PARENTS.iter().filter_map(end_of).max()?;
    Some(&path[..=start + path[start..].find('/')?])
}

/// Whether another file of the same Python package serves this GPU. vLLM, for one, has libraries
/// for particular GPUs beside one for all.
fn is_for_other_gpus(evidence: &Evidence, case: &AffectedFile) -> bool {
    let mut cubins = case.binary.modules.iter().flat_map(|modules| &modules.cubin);
    let serves = |other: &Binary| {
        let verdict = case.gpu.and_then(|gpu| other.verdicts.get(&gpu));
        verdict.is_some_and(|verdict| *verdict < Verdict::Fails)
    };
    cubins.all(|code| code.suffix != Suffix::Plain)
        && package_of(&case.binary.path).is_some_and(|package| {
            evidence.binaries.iter().any(|other| other.path.starts_with(package) && serves(other))
        })
}

/// Whether a job that uses the scanned input is sure to be affected.
fn matters(evidence: &Evidence, case: &AffectedFile, kind: Incompatibility) -> bool {
    let (binary, name) = (case.binary, case.binary.file_name().trim_start_matches("lib"));
    let Some(input) = &binary.found_in else { return true };
    let loads_code_itself =
        !binary.modules.iter().any(|modules| modules.place == CodeSection::Loadable);
    let is_selective = kind != Incompatibility::DriverTooOld
        && (loads_code_itself
            || kind == Incompatibility::NoCode && is_for_other_gpus(evidence, case)
            || SELECTIVE_LIBRARIES.iter().any(|start| name.starts_with(start)));
    // Healthy environments compile a few tiny modules, as cuDNN does.
    let is_tolerated = evidence.is_live() || code::is_nvidias(binary.file_name());
    let is_cheap = kind == Incompatibility::Jit
        && is_tolerated
        && case.coverage.ptx_bytes < code::NOTICEABLE_PTX_BYTES;
    let inner = binary.path.strip_prefix(input.as_str()).unwrap_or(&binary.path);
    let is_in_image = evidence.images.iter().any(|image| image.holds(binary));
    let is_not_installed = Binary::is_in_package_cache(inner)
        || is_in_image && [".whl!", ".conda!"].iter().any(|end| inner.contains(end));
    !(code::is_object_beside_libraries(evidence, binary)
        || is_not_installed
        || is_selective
        || is_cheap)
}

/// Whether some files are variants of one library, of which only the best is judged.
pub fn has_alternatives(evidence: &Evidence) -> bool {
    words::distinct(evidence.binaries.iter().map(family)).len() < evidence.binaries.len()
}

fn belongs_to_driver(binary: &Binary) -> bool {
    binary.found_in.is_some()
        && DRIVER_LIBRARIES.iter().any(|start| binary.file_name().starts_with(start))
}

/// The files whose code a program may hand to the driver.
pub fn in_use(evidence: &Evidence) -> Vec<&Binary> {
    let is_used = |binary: &&Binary| {
        !belongs_to_driver(binary) && !code::is_object_beside_libraries(evidence, binary)
    };
    evidence.binaries.iter().filter(is_used).collect()
}

pub(crate) fn find(evidence: &Evidence, wanted: Incompatibility) -> Option<AffectedFiles<'_>> {
    let targets = code::targets(evidence);
    let gpus: Vec<Option<Arch>> =
        if targets.is_empty() { vec![None] } else { targets.into_iter().map(Some).collect() };
    let is_judged = |binary: &&Binary| !binary.modules.is_empty() && !belongs_to_driver(binary);
    let judged = || evidence.binaries.iter().filter(is_judged);
    // Most files are fine, so leave early: grouping them into families is the slow part.
    let is_affected =
        |binary| gpus.iter().any(|gpu| kinds_of(evidence, binary, *gpu).contains(&wanted));
    if !judged().any(is_affected) {
        return None;
    }
    let families = BTreeMap::from_iter(judged().into_group_map_by(|binary| family(binary)));
    let mut cases = Vec::new();
    for (members, &gpu) in families.values().cartesian_product(&gpus) {
        // A package loads the variant that suits the GPU best; among equals, the newest.
        let binary = *members.iter().rev().min_by_key(|binary| {
            kinds_of(evidence, binary, gpu).into_iter().rev().collect::<Vec<_>>()
        })?;
        if kinds_of(evidence, binary, gpu).contains(&wanted) {
            let coverage = gpu.and_then(|gpu| binary.coverage.get(&gpu)).cloned();
            cases.push(AffectedFile { binary, gpu, coverage: *coverage.unwrap_or_default() });
        }
    }
    if cases.is_empty() {
        return None;
    }
    let any_matters = cases.iter().any(|case| matters(evidence, case, wanted));
    cases.retain(|case| !any_matters || matters(evidence, case, wanted));
    cases.sort_by_key(|case| std::cmp::Reverse(case.coverage.ptx_bytes));
    let has_machine_code = |case: &AffectedFile| {
        case.gpu.is_some_and(|gpu| code::has_machine_code(evidence, case.binary, gpu))
    };
    let forced_jit =
        code::force_jit_variable(evidence).filter(|_| cases.iter().all(has_machine_code));
    Some(AffectedFiles { evidence, cases, matters: any_matters, forced_jit })
}

impl AffectedFiles<'_> {
    pub(crate) fn archs(&self) -> Vec<Arch> {
        Vec::from_iter(BTreeSet::from_iter(self.cases.iter().filter_map(|case| case.gpu)))
    }

    /// `the H100 (sm_90) and sm_120`.
    pub(crate) fn gpus(&self) -> String {
        let describe = |arch: Arch| {
            let mut named = environment::archs(self.evidence).filter(|(gpu, _)| gpu.name.is_some());
            let found = named.find(|(_, other)| other.number == arch.number);
            found.map_or_else(|| arch.to_string(), |(gpu, _)| environment::describe(gpu, arch))
        };
        words::list(self.archs().into_iter().map(describe))
    }

    /// `liba.so has`, or `liba.so and 2 other files have`.
    pub(crate) fn subject(&self, one: &str, several: &str) -> String {
        let first = self.cases[0].binary.file_name();
        match words::distinct(self.cases.iter().map(|case| &case.binary.path)).len() - 1 {
            0 => format!("{first} {one}"),
            others => format!("{first} and {} {several}", words::count(others, "other file")),
        }
    }

    /// What the files have for the GPU, to follow `liba.so has`.
    pub(crate) fn lack(&self) -> &'static str {
        if self.forced_jit.is_some() {
            "only ignored machine code"
        } else if self.cases.iter().any(|case| case.coverage.native_modules > 0) {
            "modules without machine code"
        } else {
            "no machine code"
        }
    }

    /// How to get machine code, with the toolkits that can make it if the files' own cannot.
    pub(crate) fn rebuild(&self) -> String {
        let is_able = |case: &AffectedFile| {
            let known = case.gpu.and_then(architectures::find).zip(case.binary.toolkit.as_ref());
            known.is_some_and(|(arch, toolkit)| arch.is_target_of(toolkit))
        };
        let archs = self.archs();
        let is_same_toolkit = self.cases.iter().all(is_able);
        if is_same_toolkit { build_advice::settings(&archs) } else { build_advice::rebuild(&archs) }
    }

    /// How much PTX must be compiled, on the GPU that needs the most.
    pub(crate) fn ptx_bytes(&self) -> u64 {
        let total = |arch| {
            let cases = self.cases.iter().filter(|case| case.gpu == Some(arch));
            cases.map(|case| case.coverage.ptx_bytes).fold(0, u64::saturating_add)
        };
        self.archs().into_iter().map(total).max().unwrap_or(0)
    }

    pub(crate) fn draft(&self, severity: Severity, summary: String, fix: String) -> Draft {
        let fix = match self.forced_jit {
            Some(variable) => environment::unset(self.evidence, variable),
            None if self.matters => fix,
            None => "Nothing, unless your job uses that file. Then get a build of it that suits this GPU and driver.".to_owned(),
        };
        let summary = words::optional("with ", self.forced_jit, "=1, ") + &summary;
        let draft = match (self.matters, self.evidence.is_live()) {
            (false, _) => Draft::new(Note, Possible, summary + "; a job may never load it"),
            // The files were found on a live machine. A job imports only part of what is installed.
            (true, true) => Draft::new(Warning, Likely, summary),
            (true, false) => Draft::new(severity, Certain, summary),
        };
        let files = || self.cases.iter().map(|case| case.binary);
        draft.fix(fix).subjects(files().map(|file| &file.path)).quotes(files().map(contents))
    }
}

fn contents(binary: &Binary) -> Quote {
    let list = |archs: BTreeSet<Arch>| {
        if archs.is_empty() { "none".to_owned() } else { archs.iter().join(", ") }
    };
    let modules = || binary.modules.iter();
    let machine_code = list(modules().flat_map(|modules| modules.cubin.clone()).collect());
    let ptx = list(modules().flat_map(|modules| &modules.ptx).map(|ptx| ptx.arch).collect());
    let toolkit = words::optional("; built with CUDA ", binary.toolkit.as_ref(), "");
    Quote::new(&binary.path, format!("machine code: {machine_code}; PTX: {ptx}{toolkit}"))
}
