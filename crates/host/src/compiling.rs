//! What `bake` and the `cache` commands need to know of this machine.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use gpuwhy_evidence::{Evidence, Host};
use gpuwhy_jit::Limits;

use super::python::Environment;
use super::{Observed, caches, driver_child, system};
use gpuwhy_sys::cgroup::{Cgroup, number_after};
use gpuwhy_sys::machine::{Machine, list};
use gpuwhy_sys::ulimit::Needs;

/// A process with its pipes, and the threads that serve them.
const COMPILER: Needs = Needs { bytes: 0, files: 4, threads: 4 };

/// From a folder of Python packages: the wheels of CUDA 11 and 12, those since, and Triton's copy.
const IN_SITE: [&str; 3] =
    ["nvidia/cuda_nvcc/bin", "nvidia/cu13/bin", "triton/backends/nvidia/bin"];
/// Where the command that `bake` prints installs wheels, a folder for each.
const OWN_WHEELS: &str = ".local/share/gpuwhy";

/// The variables and the JIT cache's place. It makes no call into the driver.
pub fn cache_setting(machine: &Machine) -> Evidence {
    let Observed { evidence, host } = system::gather(machine);
    let (hung_call, jit_cache) =
        (driver_child::stuck_call(machine), caches::gather(machine).jit_cache);
    Evidence { host: Some(Host { hung_call, jit_cache, ..host }), ..evidence }
}

/// Adds the GPUs that are present, and their driver.
pub fn add_gpus(machine: &Machine, evidence: &mut Evidence) {
    let present = super::ask_for_gpus(machine);
    evidence.merge(present.evidence);
    if let Some(host) = &mut evidence.host {
        host.hung_call = present.host.hung_call;
    }
}

/// Reads the JIT cache afresh, and every entry of it.
pub fn cache_contents(machine: &Machine, evidence: &mut Evidence) {
    if let Some(cache) = evidence.host.as_mut().and_then(|host| host.jit_cache.as_mut()) {
        *cache = caches::contents(machine, cache.directory.clone(), u64::MAX);
    }
}

/// Those jobs, or one for each core, as far as the user's limits allow; and most of the memory.
pub fn limits(machine: &Machine, jobs: Option<NonZeroUsize>) -> Limits {
    let meminfo = machine.read("/proc/meminfo").unwrap_or_default();
    let bytes = |names: &[&str]| {
        let kib: u64 = names.iter().map(|name| number_after(&meminfo, name)).sum();
        Some(kib << 10).filter(|bytes| *bytes > 0)
    };
    // Kernels before 3.14 make no estimate of their own.
    let available =
        bytes(&["MemAvailable"]).or_else(|| bytes(&["MemFree", "Active(file)", "Inactive(file)"]));
    let room = available.into_iter().chain(Cgroup::of(machine, "self").memory_room_bytes()).min();
    Limits {
        jobs: COMPILER
            .at_once(jobs.or(std::thread::available_parallelism().ok()).map_or(1, usize::from)),
        memory_bytes: room.map_or(u64::MAX, |bytes| bytes / 10 * 9),
    }
}

/// Every ptxas in the usual places, each once.
pub fn assemblers(machine: &Machine) -> Vec<PathBuf> {
    let listed = |name: &str| {
        let folders = machine.raw_variable(name).unwrap_or_default();
        std::env::split_paths(&folders).filter(|folder| folder.is_absolute()).collect::<Vec<_>>()
    };
    let inside = |folder: PathBuf, start: &'static str| {
        let names = list(&folder).into_iter().filter(move |name| name.starts_with(start));
        names.map(move |name| folder.join(name))
    };
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].map(|name| machine.folder(name));
    let toolkits = toolkits.into_iter().flatten().chain(inside(machine.path("/usr/local"), "cuda"));
    let own =
        machine.folder("HOME").into_iter().flat_map(|home| inside(home.join(OWN_WHEELS), "ptxas"));
    let sites = Environment::active(machine).into_iter().flat_map(|found| found.site_packages);
    let in_sites = own
        .chain(sites)
        .chain(listed("PYTHONPATH"))
        .flat_map(|site| IN_SITE.map(|way| site.join(way)));
    let folders =
        listed("PATH").into_iter().chain(toolkits.map(|home| home.join("bin"))).chain(in_sites);
    let mut seen = std::collections::HashSet::new();
    let is_new = |file: &PathBuf| file.canonicalize().is_ok_and(|real| seen.insert(real));
    folders.map(|folder| folder.join("ptxas")).filter(is_new).collect()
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
