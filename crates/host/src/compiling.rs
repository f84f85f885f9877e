//! The facts that `bake`, `cache` and `scan` need: the GPUs, the JIT cache, and the compilers.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use gpuwhy_evidence::{Evidence, Gpu, Host, Skipped};
use gpuwhy_jit::Limits;
use gpuwhy_sys::cgroup::Cgroup;
use gpuwhy_sys::machine::{Machine, list_paths};
use gpuwhy_sys::ulimit::Needs;
use itertools::Itertools;

use crate::python::Environment;
use crate::{HostEvidence, caches, driver_child, system};

/// One compiler process, with its pipes and the threads that read them.
const COMPILER: Needs = Needs { bytes: 0, files: 4, threads: 4 };
/// Where ptxas is in site-packages: in the wheels of CUDA 11 and 12, of CUDA 13, and of Triton.
const PTXAS_FOLDERS: [&str; 3] =
    ["nvidia/cuda_nvcc/bin", "nvidia/cu13/bin", "triton/backends/nvidia/bin"];
/// Where in the home folder `bake` tells the user to install ptxas wheels.
const SUGGESTED_FOLDER: &str = ".local/share/gpuwhy";

/// The driver's version, and each GPU's name, index and compute capability.
fn identify_gpus(machine: &Machine) -> HostEvidence {
    let mut all = HostEvidence::default();
    all.query_driver(machine, Instant::now() + machine.deadline(), false);
    let mut evidence = Evidence { driver: all.evidence.driver, ..Evidence::default() };
    for Gpu { name, index, compute_capability, quote, .. } in all.evidence.gpus {
        evidence.gpus.push(Gpu { name, index, compute_capability, quote, ..Gpu::default() });
    }
    HostEvidence { evidence, host: all.host }
}

/// The GPUs that are present and their driver, and nothing more.
pub fn gpus(machine: &Machine) -> Evidence {
    let HostEvidence { mut evidence, host } = identify_gpus(machine);
    if let Some(call) = host.hung_call {
        let reason = format!("the driver is not answering ({call}); name the GPU with --gpu");
        evidence.skipped.push(Skipped::new("gpu", reason));
    }
    evidence
}

/// The variables and the JIT cache's location. It makes no call into the driver.
pub fn cache_settings(machine: &Machine) -> Evidence {
    let HostEvidence { evidence, host } = system::gather(machine);
    let hung_call = driver_child::stuck_call(machine);
    let jit_cache = caches::gather(machine).jit_cache;
    Evidence { host: Some(Host { hung_call, jit_cache, ..host }), ..evidence }
}

/// Adds the GPUs that are present, and their driver.
pub fn add_gpus(machine: &Machine, evidence: &mut Evidence) {
    let present = identify_gpus(machine);
    evidence.merge(present.evidence);
    if let Some(host) = &mut evidence.host {
        host.hung_call = present.host.hung_call;
    }
}

/// Reads the JIT cache again, and this time opens every entry.
pub fn cache_contents(machine: &Machine, evidence: &mut Evidence) {
    if let Some(cache) = evidence.host.as_mut().and_then(|host| host.jit_cache.as_mut()) {
        *cache = caches::contents(machine, cache.directory.clone(), u64::MAX);
    }
}

/// What compilers may use: `jobs` or one per core, within the ulimits, and 90% of the free memory.
pub fn limits(machine: &Machine, jobs: Option<NonZeroUsize>) -> Limits {
    let available = Cgroup::of(machine, "self").free_memory_bytes(machine);
    let jobs = jobs.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
    let memory_bytes = available.map_or(u64::MAX, |bytes| bytes / 10 * 9);
    Limits { jobs: COMPILER.max_workers(jobs), memory_bytes }
}

/// Every ptxas in the usual places, without duplicates.
pub fn find_ptxas(machine: &Machine) -> Vec<PathBuf> {
    let search_path =
        |name| machine.search_path(name).into_iter().filter(|path| path.is_absolute());
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].map(|name| machine.folder(name));
    let toolkits =
        named.into_iter().flatten().chain(list_paths(&machine.path("/usr/local"), "cuda"));
    let suggested = machine.folder("HOME").map(|home| home.join(SUGGESTED_FOLDER));
    let mut sites = suggested.map(|folder| list_paths(&folder, "ptxas")).unwrap_or_default();
    sites.extend(Environment::active(machine).into_iter().flat_map(|python| python.site_packages));
    sites.extend(search_path("PYTHONPATH"));
    let in_wheels = sites.iter().flat_map(|site| PTXAS_FOLDERS.map(|folder| site.join(folder)));
    let folders = search_path("PATH").chain(toolkits.map(|home| home.join("bin"))).chain(in_wheels);
    let files = folders.map(|folder| folder.join("ptxas")).filter(|file| file.exists());
    files.unique_by(|file| file.canonicalize().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_kernels_free_memory_includes_its_page_cache() {
        let meminfo =
            "MemFree: 500 kB\nActive: 9000 kB\nActive(file): 300 kB\nInactive(file): 200 kB";
        let (_root, machine) = Machine::with_files(&[("/proc/meminfo", meminfo)]);
        assert_eq!(limits(&machine, None).memory_bytes, 900 << 10);
    }
}
