//! Which files are in trouble on the GPUs, leaving out those that a program would never load there.

use std::collections::BTreeMap;

use gpuwhy_evidence::{Arch, Binary, Coverage, Evidence, Place, Quote, Suffix, Verdict};

use crate::analysis::{build_advice, code, environment};
use crate::finding::{Confidence, Draft, Severity};
use crate::knowledge::{architectures, toolkits};
use crate::words;

/// After one of these words, a number tells a package's alternative builds apart.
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

/// Mildest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Trouble {
    Jit,
    SomeKernelsMissing,
    PtxTooNew,
    NoCode,
    DriverTooOld,
}

pub(crate) struct Case<'a> {
    pub binary: &'a Binary,
    /// Absent when only the driver was given.
    pub gpu: Option<Arch>,
    pub coverage: Coverage,
}

pub(crate) struct Incompatibility<'a> {
    pub cases: Vec<Case<'a>>,
    /// False when all are files that a job may well never load, or that cost it next to nothing.
    pub matters: bool,
    is_live: bool,
    /// How to unset CUDA_FORCE_PTX_JIT, when that is what keeps all these files from their machine code.
    unforce: Option<String>,
}

fn troubles(evidence: &Evidence, binary: &Binary, gpu: Option<Arch>) -> Vec<Trouble> {
    let has_ptx = gpu
        .and_then(|gpu| binary.coverage.get(&gpu))
        .is_some_and(|coverage| coverage.ptx_version.is_some());
    let of_code = match gpu.and_then(|gpu| binary.verdicts.get(&gpu)) {
        Some(Verdict::Jit) => Some(Trouble::Jit),
        Some(Verdict::Fails) => Some(if has_ptx { Trouble::PtxTooNew } else { Trouble::NoCode }),
        _ => None,
    };
    let versions = binary.toolkit.as_ref().zip(code::driver_limit(evidence, binary));
    let too_old = versions.is_some_and(|(toolkit, limit)| !toolkits::starts_on(toolkit, &limit));
    let is_incomplete = gpu.is_some_and(|gpu| {
        matches!(binary.verdicts.get(&gpu), Some(Verdict::Partial | Verdict::Jit))
            && binary
                .coverage
                .get(&gpu)
                .is_some_and(|coverage| code::lacks_kernels(evidence, binary, gpu, coverage))
            && !code::has_gaps_by_design(binary)
    });
    let of_kernels = is_incomplete.then_some(Trouble::SomeKernelsMissing);
    of_code.into_iter().chain(of_kernels).chain(too_old.then_some(Trouble::DriverTooOld)).collect()
}

/// The path with its variant numbers taken out: `libx_cuda121.so` and `libx_cuda128.so` share one.
fn family(binary: &Binary) -> String {
    let Some(inner) =
        binary.found_in.as_ref().and_then(|input| binary.path.strip_prefix(input.as_str()))
    else {
        return binary.path.clone();
    };
    let (mut family, mut rest) = (binary.path[..binary.path.len() - inner.len()].to_owned(), inner);
    while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
        let (before, number) = rest.split_at(start);
        let length = number.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(number.len());
        let word = before
            .trim_end_matches(['_', '-'])
            .rsplit(|c: char| !c.is_ascii_alphabetic())
            .next()
            .unwrap_or_default();
        family += before;
        rest = &number[length..];
        if VARIANT_MARKS.contains(&word) || word.ends_with("cuda") || before.ends_with("cuda_v") {
            rest = rest
                .strip_prefix(['a', 'f'])
                .filter(|_| !number[..length].ends_with('.'))
                .unwrap_or(rest);
        } else {
            family += &number[..length];
        }
    }
    family + rest
}

/// The folder of the Python package that holds a file.
fn package_of(path: &str) -> Option<&str> {
    let start = code::PACKAGE_PLACES
        .iter()
        .filter_map(|place| Some(path.rfind(place)? + place.len()))
        .max()?;
    Some(&path[..=start + path[start..].find('/')?])
}

/// A package such as vLLM has a library for each of some GPUs, beside one that serves them all.
fn is_for_other_gpus(evidence: &Evidence, case: &Case) -> bool {
    let mut cubins = case.binary.modules.iter().flat_map(|modules| &modules.cubin);
    let serves = |other: &Binary| {
        case.gpu
            .and_then(|gpu| other.verdicts.get(&gpu))
            .is_some_and(|verdict| *verdict < Verdict::Fails)
    };
    cubins.all(|code| code.suffix != Suffix::Plain)
        && package_of(&case.binary.path).is_some_and(|package| {
            evidence.binaries.iter().any(|other| other.path.starts_with(package) && serves(other))
        })
}

/// Whether a job that uses this input is sure to be hurt by the file's trouble.
fn matters(evidence: &Evidence, case: &Case, trouble: Trouble) -> bool {
    let (binary, name) = (case.binary, case.binary.file_name().trim_start_matches("lib"));
    let Some(input) = &binary.found_in else { return true };
    let picks_its_own = !binary.modules.iter().any(|modules| modules.place == Place::Loadable);
    let is_selective = trouble != Trouble::DriverTooOld
        && (picks_its_own
            || trouble == Trouble::NoCode && is_for_other_gpus(evidence, case)
            || SELECTIVE_LIBRARIES.iter().any(|start| name.starts_with(start)));
    // Healthy environments compile a few tiny modules, as cuDNN does.
    let is_tolerated = evidence.host.is_some() || code::is_nvidias(binary.file_name());
    let is_cheap = trouble == Trouble::Jit
        && is_tolerated
        && case.coverage.ptx_bytes < code::NOTICEABLE_PTX_BYTES;
    let inner = binary.path.strip_prefix(input.as_str()).unwrap_or(&binary.path);
    let is_in_image = evidence.images.iter().any(|image| image.holds(binary));
    let is_not_installed = Binary::is_in_package_cache(inner)
        || is_in_image && [".whl!", ".conda!"].iter().any(|end| inner.contains(end));
    !(code::is_spare(evidence, binary) || is_not_installed || is_selective || is_cheap)
}

/// Whether some files are builds of one thing, of which only the best is judged.
pub fn has_alternatives(evidence: &Evidence) -> bool {
    words::distinct(evidence.binaries.iter().map(family)).len() < evidence.binaries.len()
}

fn is_drivers(binary: &Binary) -> bool {
    binary.found_in.is_some()
        && DRIVER_LIBRARIES.iter().any(|start| binary.file_name().starts_with(start))
}

/// The files whose code a program may hand to the driver.
pub fn in_use(evidence: &Evidence) -> Vec<&Binary> {
    let is_used = |binary: &&Binary| !is_drivers(binary) && !code::is_spare(evidence, binary);
    evidence.binaries.iter().filter(is_used).collect()
}

pub(crate) fn find(evidence: &Evidence, wanted: Trouble) -> Option<Incompatibility<'_>> {
    let targets = code::targets(evidence);
    let gpus: Vec<Option<Arch>> =
        if targets.is_empty() { vec![None] } else { targets.into_iter().map(Some).collect() };
    let judged = || {
        evidence.binaries.iter().filter(|binary| !binary.modules.is_empty() && !is_drivers(binary))
    };
    // Each rule asks for its own trouble, which most files lack, and sorting them is the slow part.
    let has_it = |binary| gpus.iter().any(|gpu| troubles(evidence, binary, *gpu).contains(&wanted));
    judged().any(has_it).then_some(())?;
    let mut families: BTreeMap<String, Vec<&Binary>> = BTreeMap::new();
    for binary in judged() {
        families.entry(family(binary)).or_default().push(binary);
    }
    let mut cases = Vec::new();
    for (members, &gpu) in
        families.values().flat_map(|members| gpus.iter().map(move |gpu| (members, gpu)))
    {
        // Of alternatives, the one that fares best will be loaded; among equals, the newest.
        let binary = *members.iter().rev().min_by_key(|binary| {
            troubles(evidence, binary, gpu).into_iter().rev().collect::<Vec<_>>()
        })?;
        if troubles(evidence, binary, gpu).contains(&wanted) {
            let coverage =
                gpu.and_then(|gpu| binary.coverage.get(&gpu)).cloned().unwrap_or_default();
            cases.push(Case { binary, gpu, coverage: *coverage });
        }
    }
    let any_matters = cases.iter().any(|case| matters(evidence, case, wanted));
    cases.retain(|case| !any_matters || matters(evidence, case, wanted));
    cases.sort_by_key(|case| std::cmp::Reverse(case.coverage.ptx_bytes));
    let is_forced = evidence.switch(code::FORCE_JIT).is_some()
        && cases.iter().all(|case| {
            case.gpu.is_some_and(|gpu| code::has_machine_code(evidence, case.binary, gpu))
        });
    (!cases.is_empty()).then_some(Incompatibility {
        unforce: is_forced.then(|| environment::unset(evidence, code::FORCE_JIT)),
        cases,
        matters: any_matters,
        is_live: evidence.host.is_some(),
    })
}

impl Incompatibility<'_> {
    pub(crate) fn archs(&self) -> Vec<Arch> {
        let mut archs: Vec<Arch> = self.cases.iter().filter_map(|case| case.gpu).collect();
        archs.sort();
        archs.dedup();
        archs
    }

    /// `the H100 (sm_90) and sm_120`.
    pub(crate) fn gpus(&self, evidence: &Evidence) -> String {
        let named = |arch: Arch| {
            environment::archs(evidence)
                .find(|(gpu, own)| own.number == arch.number && gpu.name.is_some())
        };
        words::list(self.archs().into_iter().map(|arch| {
            named(arch)
                .map_or_else(|| arch.to_string(), |(gpu, _)| environment::describe(gpu, arch))
        }))
    }

    /// `liba.so has`, or `liba.so and 2 other files have`.
    pub(crate) fn subject(&self, one: &str, several: &str) -> String {
        let first = self.cases[0].binary.file_name();
        match words::distinct(self.cases.iter().map(|case| &case.binary.path)).len() - 1 {
            0 => format!("{first} {one}"),
            others => format!("{first} and {} {several}", words::count(others, "other file")),
        }
    }

    /// `no machine code`, unless there is some.
    pub(crate) fn lack(&self) -> &'static str {
        if self.unforce.is_some() {
            "only ignored machine code"
        } else if self.cases.iter().any(|case| case.coverage.native_modules > 0) {
            "modules without machine code"
        } else {
            "no machine code"
        }
    }

    /// How to get machine code, with the toolkits that can make it if the files' own cannot.
    pub(crate) fn rebuild(&self) -> String {
        let is_able = |case: &Case| {
            let known = case.gpu.and_then(architectures::find).zip(case.binary.toolkit.as_ref());
            known.is_some_and(|(arch, toolkit)| arch.is_target_of(toolkit))
        };
        if self.cases.iter().all(is_able) {
            build_advice::settings(&self.archs())
        } else {
            build_advice::rebuild(&self.archs())
        }
    }

    /// For the GPU that needs the most.
    pub(crate) fn ptx_bytes(&self) -> u64 {
        let total = |arch| {
            self.cases
                .iter()
                .filter(|case| case.gpu == Some(arch))
                .map(|case| case.coverage.ptx_bytes)
                .fold(0, u64::saturating_add)
        };
        self.archs().into_iter().map(total).max().unwrap_or(0)
    }

    pub(crate) fn draft(&self, severity: Severity, summary: String, fix: String) -> Draft {
        let fix = match &self.unforce {
            Some(unset) => unset.clone(),
            None if self.matters => fix,
            None => "Nothing, unless your job uses that file. Then get a build of it that suits this GPU and driver.".to_owned(),
        };
        let summary = match self.unforce {
            Some(_) => format!("with {}=1, {summary}", code::FORCE_JIT),
            None => summary,
        };
        let draft = match (self.matters, self.is_live) {
            (false, _) => Draft::new(
                Severity::Note,
                Confidence::Possible,
                summary + "; a job may never load it",
            ),
            // What is installed is not all imported.
            (true, true) => Draft::new(Severity::Warning, Confidence::Likely, summary),
            (true, false) => Draft::new(severity, Confidence::Certain, summary),
        };
        draft
            .fix(fix)
            .subjects(self.cases.iter().map(|case| &case.binary.path))
            .quotes(self.cases.iter().map(|case| contents(case.binary)))
    }
}

fn contents(binary: &Binary) -> Quote {
    let archs = |of: fn(&gpuwhy_evidence::Modules) -> Vec<Arch>| {
        let mut archs: Vec<Arch> = binary.modules.iter().flat_map(of).collect();
        archs.sort();
        Some(words::distinct(archs).join(", "))
            .filter(|list| !list.is_empty())
            .unwrap_or_else(|| "none".to_owned())
    };
    let (machine_code, ptx) = (
        archs(|modules| modules.cubin.clone()),
        archs(|modules| modules.ptx.iter().map(|ptx| ptx.arch).collect()),
    );
    let toolkit = binary
        .toolkit
        .as_ref()
        .map(|version| format!("; built with CUDA {version}"))
        .unwrap_or_default();
    Quote::new(&binary.path, format!("machine code: {machine_code}; PTX: {ptx}{toolkit}"))
}
