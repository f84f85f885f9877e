//! Whether a file's GPU code runs on a GPU as it is, must be compiled from PTX first, or fails. A
//! module is one compiled source file, with machine code (cubins) and PTX for some architectures.
//! docs/scan.md gives the reasons for these rules.

use std::collections::BTreeSet;

use gpuwhy_evidence::{
    Arch, Binary, CodeSection, Coverage, Evidence, Modules, Suffix, Verdict, Version,
};

use crate::analysis::{environment, image, storage};
use crate::knowledge::architectures::ptx_compiles;
use crate::knowledge::toolkits;

/// Shown when no GPU is given: Pascal, Volta, Turing, Ampere, Ada, Hopper and both Blackwells.
const COMMON_GPUS: [u32; 8] = [61, 70, 75, 80, 89, 90, 100, 120];
/// Seconds for a megabyte of PTX: ptxas's 10th and 90th percentile, on 30 modules of six libraries.
const SECONDS_PER_MB: [f64; 2] = [1.0, 4.0];
/// A cache entry holds the PTX as its key, and a cubin of about 0.83 times that size.
const CACHE_BYTES_PER_PTX_BYTE: f64 = 1.83;
/// Less PTX than this compiles within a few seconds.
pub(crate) const NOTICEABLE_PTX_BYTES: u64 = 2 << 20;
/// The PTX of a kernel that does nothing, as some libraries launch to test a GPU.
const EMPTY_KERNEL_BYTES: u64 = 200;
const MANY_SETS: usize = 4;
/// What precedes a Python package's name in a path.
pub(crate) const PACKAGE_PARENTS: [&str; 3] = [".whl!", "site-packages/", "dist-packages/"];
const NVIDIA_LIBRARIES: [&str; 15] = [
    "cublas", "cudnn", "cufft", "curand", "cusolver", "cusparse", "cutensor", "cudss", "nccl",
    "npp", "nvjpeg", "nvinfer", "nvshmem", "nvcomp", "cufile",
];

pub(crate) fn is_nvidias(file_name: &str) -> bool {
    NVIDIA_LIBRARIES.iter().any(|start| file_name.trim_start_matches("lib").starts_with(start))
}

/// Whether so much would be compiled that the file does not count as native.
fn jit_matters(file_name: &str, coverage: &Coverage) -> bool {
    let (native, jit) = (coverage.native_modules, coverage.jit_modules);
    let is_noticeable = coverage.ptx_bytes >= NOTICEABLE_PTX_BYTES;
    match native {
        0 => true,
        // NVIDIA's libraries pick kernels by architecture, and never load those for other GPUs.
        _ if is_nvidias(file_name) => is_noticeable && jit > native,
        _ => is_noticeable || jit >= native && coverage.ptx_bytes > EMPTY_KERNEL_BYTES,
    }
}

/// Whether a file counts as native although much of it could be compiled.
pub fn leaves_ptx_unused(file_name: &str, coverage: &Coverage) -> bool {
    coverage.ptx_bytes >= NOTICEABLE_PTX_BYTES && !jit_matters(file_name, coverage)
}

pub(crate) fn compile_seconds(ptx_bytes: u64) -> [f64; 2] {
    SECONDS_PER_MB.map(|rate| (ptx_bytes as f64 / 1e6 * rate * 100.0).round() / 100.0)
}

pub fn cache_bytes(ptx_bytes: u64) -> u64 {
    (ptx_bytes as f64 * CACHE_BYTES_PER_PTX_BYTE) as u64
}

pub(crate) fn fits_cache(evidence: &Evidence, ptx_bytes: u64) -> bool {
    cache_bytes(ptx_bytes) <= storage::limit_bytes(evidence)
}

/// The architectures of the GPUs in the evidence.
pub fn targets(evidence: &Evidence) -> Vec<Arch> {
    let archs = environment::archs(evidence).map(|(_, arch)| Arch::new(arch.number));
    Vec::from_iter(BTreeSet::from_iter(archs))
}

fn shown_targets(evidence: &Evidence) -> Vec<Arch> {
    let targets = targets(evidence);
    if targets.is_empty() { COMMON_GPUS.map(Arch::new).into() } else { targets }
}

/// The newest CUDA release that the driver supports for this file.
pub(crate) fn driver_limit(evidence: &Evidence, binary: &Binary) -> Option<Version> {
    let found = evidence.images.iter().find(|image| image.holds(binary));
    let found = found.filter(|found| image::uses_compat(evidence, found));
    let compat = found.and_then(|found| found.cuda_version.clone());
    environment::driver_cuda(evidence).map(|limit| limit.value).max(compat)
}

/// Whether it is an object file or a bare cubin beside real libraries, and so not loaded whole.
pub(crate) fn is_object_beside_libraries(evidence: &Evidence, binary: &Binary) -> bool {
    let is_beside = |other: &Binary| other.loadable && other.found_in == binary.found_in;
    binary.found_in.is_some() && !binary.loadable && evidence.binaries.iter().any(is_beside)
}

/// Whether code outside the usual sections could change one of the file's verdicts.
pub fn worth_searching(evidence: &Evidence, binary: &Binary) -> bool {
    !binary.searched_everywhere
        && shown_targets(evidence).into_iter().any(|gpu| match judge(evidence, binary, gpu).0 {
            Verdict::Partial => !picks_kernels_by_gpu(binary),
            verdict => verdict != Verdict::Native,
        })
}

/// Fills in what follows from each file's modules, for the GPUs and the driver in the evidence.
pub fn fill_verdicts(evidence: &mut Evidence) {
    let (mut binaries, targets) = (std::mem::take(&mut evidence.binaries), shown_targets(evidence));
    // A report that another tool wrote may have verdicts but no modules. Those verdicts are kept.
    let can_judge = |binary: &&mut Binary| !binary.modules.is_empty() || binary.verdicts.is_empty();
    for binary in binaries.iter_mut().filter(can_judge) {
        let all_ptx = binary.modules.iter().flat_map(|modules| &modules.ptx);
        let of_ptx = all_ptx.filter_map(|ptx| toolkits::release_of_ptx(&ptx.version));
        binary.toolkit =
            of_ptx.map(|release| release.version.clone()).chain(binary.toolkit.take()).max();
        binary.minimum_driver = binary.toolkit.as_ref().and_then(toolkits::minimum_driver);
        (binary.verdicts, binary.coverage) = Default::default();
        for &gpu in &targets {
            let (verdict, coverage) = judge(evidence, binary, gpu);
            binary.verdicts.insert(gpu, verdict);
            binary.coverage.insert(gpu, coverage.into());
        }
    }
    evidence.binaries = binaries;
}

/// The variable that makes the driver ignore machine code, if it is on. The first that is set decides.
pub fn force_jit_variable(evidence: &Evidence) -> Option<&'static str> {
    let names = ["CUDA_FORCE_PTX_JIT", "CUDA_FORCE_JIT"];
    let name = names.into_iter().find(|name| evidence.variable(name).is_some())?;
    evidence.switch(name).map(|_| name)
}

/// Counts the modules in one section of the file by how they would run on the GPU. The flag says
/// whether any that seem to lack code could not be read.
fn tally(evidence: &Evidence, binary: &Binary, place: CodeSection, gpu: Arch) -> (Coverage, bool) {
    let (mut coverage, mut opaque) = (Coverage::default(), false);
    let uses_machine_code = force_jit_variable(evidence).is_none();
    let machine_code_runs = environment::machine_code_rule(evidence);
    for modules in binary.modules.iter().filter(|modules| modules.place == place) {
        let ptx =
            modules.ptx.iter().filter(|ptx| ptx_compiles(ptx.arch, gpu)).max_by_key(|ptx| ptx.arch);
        let has_machine_code = modules.cubin.iter().any(|code| machine_code_runs(*code, gpu));
        let counter = if uses_machine_code && has_machine_code {
            &mut coverage.native_modules
        } else if let Some(ptx) = ptx {
            coverage.ptx_bytes = coverage.ptx_bytes.saturating_add(ptx.bytes);
            coverage.ptx_version = coverage.ptx_version.take().max(Some(ptx.version.clone()));
            &mut coverage.jit_modules
        } else {
            opaque |= modules.opaque;
            &mut coverage.missing_modules
        };
        *counter = counter.saturating_add(modules.count);
    }
    (coverage, opaque)
}

pub(crate) fn has_machine_code(evidence: &Evidence, binary: &Binary, gpu: Arch) -> bool {
    let machine_code_runs = environment::machine_code_rule(evidence);
    let loadable = binary.modules.iter().filter(|modules| modules.place == CodeSection::Loadable);
    loadable.flat_map(|modules| &modules.cubin).any(|code| machine_code_runs(*code, gpu))
}

/// Whether some kernels have no code for the GPU in any module. It is never said of files that may
/// have a differently named kernel for each GPU: NVIDIA's libraries, files with many sets of
/// architectures, and files with code for this GPU outside the usual sections.
pub(crate) fn lacks_kernels(
    evidence: &Evidence,
    binary: &Binary,
    gpu: Arch,
    coverage: &Coverage,
) -> bool {
    let machine_code_runs = environment::machine_code_rule(evidence);
    let is_lacking = |modules: &Modules| {
        let mut cubins = modules.cubin.iter().chain(&modules.same_kernels_for);
        modules.place == CodeSection::Loadable
            && !modules.opaque
            && !cubins.any(|code| machine_code_runs(*code, gpu))
            && !modules.ptx.iter().any(|ptx| ptx_compiles(ptx.arch, gpu))
    };
    coverage.missing_modules > 0
        && !is_nvidias(binary.file_name())
        && !has_many_sets(binary)
        && binary.modules.iter().any(is_lacking)
        && tally(evidence, binary, CodeSection::Elsewhere, gpu).0.native_modules == 0
}

fn sets_of_architectures(binary: &Binary) -> BTreeSet<&Vec<Arch>> {
    let loadable = binary.modules.iter().filter(|modules| modules.place == CodeSection::Loadable);
    loadable.map(|modules| &modules.cubin).collect()
}

/// Many sets of architectures suggest that NVIDIA's libraries are linked in. A file that was linked
/// from the wrong objects has few sets, or one architecture in each.
fn has_many_sets(binary: &Binary) -> bool {
    let sets = sets_of_architectures(binary);
    sets.len() >= MANY_SETS && sets.iter().any(|set| set.len() > 1)
}

/// Whether the file seems to pick its kernels by GPU. Such a build has common code for several
/// architectures, and also code for a single one (suffix `a` or `f`). In a Python package either of
/// the two is enough.
pub(crate) fn picks_kernels_by_gpu(binary: &Binary) -> bool {
    let sets = sets_of_architectures(binary);
    let all: BTreeSet<&Arch> = sets.iter().copied().flatten().collect();
    let has_specific = all.iter().any(|arch| arch.suffix != Suffix::Plain);
    match PACKAGE_PARENTS.iter().any(|place| binary.path.contains(place)) {
        true => has_specific || sets.iter().any(|set| set.len() == all.len()),
        false => has_specific && sets.iter().any(|set| set.len() > 1),
    }
}

fn judge(evidence: &Evidence, binary: &Binary, gpu: Arch) -> (Verdict, Coverage) {
    let (mut coverage, mut opaque) = tally(evidence, binary, CodeSection::Loadable, gpu);
    if coverage.missing_modules > 0 {
        // The driver links again from the objects, but only if each of them has code for the GPU.
        let (objects, objects_opaque) = tally(evidence, binary, CodeSection::Relocatable, gpu);
        opaque |= objects_opaque;
        if objects.missing_modules == 0 && objects.jit_modules.max(objects.native_modules) > 0 {
            coverage.missing_modules -= 1;
            // Linking cubins does not count as compiling.
            let is_native = u64::from(objects.jit_modules == 0);
            coverage.native_modules = coverage.native_modules.saturating_add(is_native);
            coverage.jit_modules = coverage.jit_modules.saturating_add(objects.jit_modules);
            coverage.ptx_bytes = coverage.ptx_bytes.saturating_add(objects.ptx_bytes);
            coverage.ptx_version = coverage.ptx_version.max(objects.ptx_version);
        }
    }
    let (elsewhere, _) = tally(evidence, binary, CodeSection::Elsewhere, gpu);
    coverage.native_modules = coverage.native_modules.saturating_add(elsewhere.native_modules);
    if coverage.native_modules == 0 && coverage.jit_modules == 0 && elsewhere.jit_modules > 0 {
        coverage = Coverage { missing_modules: coverage.missing_modules, ..elsewhere };
    }

    let (native, jit) = (coverage.native_modules, coverage.jit_modules);
    if jit == 0 || !jit_matters(binary.file_name(), &coverage) {
        // Failure is proven only if no code can be hiding elsewhere in the file. A file with
        // machine code gets here when JIT is forced, and then no other code would be used.
        let is_complete = binary.searched_everywhere || has_machine_code(evidence, binary, gpu);
        let is_proven = coverage.missing_modules > 0 && is_complete && !opaque;
        let verdict = match native {
            0 if is_proven => Verdict::Fails,
            0 => Verdict::Unknown,
            _ if lacks_kernels(evidence, binary, gpu, &coverage) => Verdict::Partial,
            _ => Verdict::Native,
        };
        return (verdict, Coverage { ptx_version: None, ..coverage });
    }
    coverage.compile_seconds = Some(compile_seconds(coverage.ptx_bytes));
    let has_cache = evidence.switch("CUDA_CACHE_DISABLE").is_none();
    coverage.fits_cache = has_cache.then(|| fits_cache(evidence, coverage.ptx_bytes));
    let readable = driver_limit(evidence, binary).and_then(|limit| toolkits::release(&limit));
    let too_new =
        readable.is_some_and(|release| coverage.ptx_version.as_ref() > Some(&release.ptx));
    (if too_new { Verdict::Fails } else { Verdict::Jit }, coverage)
}
