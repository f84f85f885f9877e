//! The libraries and frameworks that the job really loaded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gpuwhy_evidence::{Evidence, Fact, Library, Quote, Toolkit, ToolkitRole, Version};
use gpuwhy_host::libraries::{self, TOOLKIT_LIBRARIES};
use gpuwhy_host::python::Environment;

const SOURCE: &str = "the job's mappings";
/// The prefixes of the libraries that are reported besides the CUDA toolkit's.
const OTHER_LIBRARIES: [&str; 15] = [
    "libcuda.so",
    "libcutensor.so",
    "libnvinfer.so",
    "libnvblas.so",
    "libblas.so",
    "libcblas.so",
    "libRblas.so",
    "libopenblas",
    "libscipy_openblas",
    "libmkl_rt.so",
    "libmkl_core.so",
    "libblis",
    "libflexiblas.so",
    "libnvpl_blas",
    "libsatlas.so",
];
/// Each framework, its package, and a part of a path that shows it.
const FRAMEWORKS: [(&str, &str, &str); 10] = [
    ("vllm", "vllm", "/vllm/"),
    ("torch", "torch", "/libtorch_cpu.so"),
    ("triton", "triton", "/libtriton.so"),
    ("jax", "jaxlib", "/jaxlib/"),
    ("tensorflow", "tensorflow", "/libtensorflow"),
    ("cupy", "cupy", "/cupy/"),
    ("numba", "numba", "/numba/"),
    ("onnxruntime", "onnxruntime_gpu", "/libonnxruntime_providers_cuda"),
    ("llama.cpp", "llama_cpp_python", "/libggml"),
    ("python", "", "/python3"),
];

/// Returns the frameworks. `open` says where a file of the job's is to be found.
pub(super) fn describe(
    files: &[String],
    open: impl Fn(&str) -> PathBuf,
    evidence: &mut Evidence,
) -> Vec<String> {
    let mut sites: BTreeMap<&Path, Environment> = BTreeMap::new();
    for site in files.iter().filter_map(|file| Environment::site_of(file.as_ref())) {
        let folder = || open(&site.to_string_lossy());
        sites.entry(site).or_insert_with(|| Environment::new(site.to_owned(), vec![folder()]));
    }
    let site_of = |file: &str| sites.get(Environment::site_of(file.as_ref())?);

    for file in files {
        let name = file.rsplit('/').next().unwrap_or_default();
        let toolkit =
            TOOLKIT_LIBRARIES.iter().find(|(stem, _)| name.split(['.', '-']).next() == Some(stem));
        if toolkit.is_none() && !OTHER_LIBRARIES.iter().any(|start| name.starts_with(start)) {
            continue;
        }
        let mut library = libraries::describe(name, file.as_ref(), SOURCE);
        let of_package = toolkit.and_then(|(_, package)| site_of(file)?.version_of(package));
        library.version = of_package.or(library.version).or_else(|| version_in_name(name));
        record_version(&library, evidence);
        evidence.add_library(library);
    }

    let mut frameworks = Vec::new();
    for (name, package, mark) in FRAMEWORKS {
        // A native program may take NVIDIA's libraries from a Python environment.
        let shows_it = |file: &&String| file.contains(mark) && !file.contains("-packages/nvidia/");
        let Some(file) = files.iter().find(shows_it) else { continue };
        frameworks.push(name.to_owned());
        match site_of(file) {
            Some(site) if name == "torch" => libraries::describe_torch(site, evidence),
            Some(site) if let Some(version) = site.version_of(package) => {
                let quote = Quote::new(SOURCE, format!("{name} {version}"));
                evidence.versions.insert(name.to_owned(), Fact::new(version, quote));
            }
            _ => {}
        }
    }
    frameworks
}

/// `libopenblasp-r0.3.21.so`, `libcublas.so.12`.
fn version_in_name(name: &str) -> Option<Version> {
    let before = || name.strip_suffix(".so")?.rsplit_once("-r")?.1.parse().ok();
    before().or_else(|| name.rsplit_once(".so.")?.1.parse().ok())
}

fn record_version(library: &Library, evidence: &mut Evidence) {
    let Some(version) = library.version.clone().filter(|version| version.precision() > 1) else {
        return;
    };
    let fact = Fact::new(version, library.quote.clone());
    match library.stem().trim_start_matches("lib") {
        "cuda" if fact.value.major() >= 100 => evidence.driver.libcuda_version = Some(fact),
        "cudart" => {
            let Fact { value: version, quote } = fact;
            evidence.add_toolkit(Toolkit { version, role: ToolkitRole::Runtime, quote })
        }
        key @ ("cudnn" | "nccl" | "cublas") => drop(evidence.versions.insert(key.to_owned(), fact)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_framework_with_a_fix_is_one_that_is_recognised() {
        let fixes = include_str!("../../../diagnose/data/framework-fixes.tsv");
        for [_, framework, _, _, _] in gpuwhy_evidence::table::rows(fixes) {
            assert!(FRAMEWORKS.iter().any(|(name, ..)| *name == framework), "{framework}");
        }
    }
}
