//! Finds the driver's JIT cache and the frameworks' compile caches, and the file systems under them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use gpuwhy_evidence::{CacheBuild, Directory, Host, JitCache};
use gpuwhy_jit::cache::{Entry, Stamp, entries, is_indexed};
use gpuwhy_sys::Machine;
use gpuwhy_sys::procfs::Stat;
use procfs_core::process::MountInfo;
use rustix::fs::Access;

/// The framework, the variable that moves its cache, and the default path in the home folder.
const COMPILE_CACHES: [(&str, &str, &str); 4] = [
    ("Triton", "TRITON_CACHE_DIR", ".triton/cache"),
    ("CuPy", "CUPY_CACHE_DIR", ".cupy/kernel_cache"),
    ("PyTorch extensions", "TORCH_EXTENSIONS_DIR", ".cache/torch_extensions"),
    ("vLLM", "VLLM_CACHE_ROOT", ".cache/vllm"),
];
const INDUCTOR_VARIABLE: &str = "TORCHINDUCTOR_CACHE_DIR";
const JAX_VARIABLE: &str = "JAX_COMPILATION_CACHE_DIR";
/// Entries are opened to see which compiler wrote them; past this many they are only counted.
const MAX_OPENED_ENTRIES: u64 = 2000;

pub fn gather(machine: &Machine) -> Host {
    let mounts = machine.read("/proc/self/mountinfo").unwrap_or_default();
    let locate = |owner: &str, variable: &str, default: Option<PathBuf>| {
        let path = std::path::absolute(machine.folder(variable).or(default)?).ok()?;
        Some(directory(owner, variable, &path, &mounts))
    };
    let in_home = |relative: &str| machine.folder("HOME").map(|home| home.join(relative));
    let temporary = machine.folder("TMPDIR").unwrap_or_else(|| "/tmp".into());
    let inductor = user_name(machine).map(|user| temporary.join(format!("torchinductor_{user}")));
    let usual =
        COMPILE_CACHES.map(|(owner, variable, path)| locate(owner, variable, in_home(path)));
    let others =
        [locate("torch.compile", INDUCTOR_VARIABLE, inductor), locate("JAX", JAX_VARIABLE, None)];
    let is_used = |cache: &Directory| {
        std::fs::read_dir(&cache.path).is_ok_and(|mut entries| entries.next().is_some())
    };
    Host {
        jit_cache: locate("the driver", "CUDA_CACHE_PATH", in_home(".nv/ComputeCache"))
            .map(|directory| contents(machine, directory, MAX_OPENED_ENTRIES)),
        compile_caches: usual.into_iter().chain(others).flatten().filter(is_used).collect(),
        ..Host::default()
    }
}

/// The variables that move the frameworks' caches.
pub fn variables() -> impl Iterator<Item = &'static str> {
    COMPILE_CACHES.iter().map(|(_, variable, _)| *variable).chain([INDUCTOR_VARIABLE, JAX_VARIABLE])
}

/// The name that Python's getpass would return. Containers seldom set the variables.
fn user_name(machine: &Machine) -> Option<String> {
    ["LOGNAME", "USER"].iter().find_map(|name| machine.variable(name)).or_else(|| {
        let (users, id) = (machine.read("/etc/passwd")?, rustix::process::getuid().as_raw());
        let line = users.lines().find(|line| line.split(':').nth(2) == Some(&id.to_string()))?;
        line.split(':').next().map(str::to_owned)
    })
}

fn directory(owner: &str, variable: &str, path: &Path, mounts: &str) -> Directory {
    // A cache that does not exist yet will be made in its nearest existing ancestor.
    let existing = path.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default();
    let (mount_point, file_system) = mount_of(&existing, mounts).unzip();
    let writable = existing.is_dir()
        && rustix::fs::access(&existing, Access::WRITE_OK | Access::EXEC_OK).is_ok();
    let (owner, variable, path) = (owner.into(), variable.into(), path.display().to_string());
    Directory { owner, variable, path, file_system, mount_point, writable }
}

/// The mount point and the file system's type. Of two mounts at one point, the later is on top.
fn mount_of(path: &Path, mounts: &str) -> Option<(String, String)> {
    let mounts = mounts.lines().filter_map(|line| MountInfo::from_line(line).ok());
    mounts
        .map(|mount| (mount.mount_point.to_string_lossy().replace(r"\040", " "), mount.fs_type))
        .filter(|(point, _)| path.starts_with(point))
        .max_by_key(|(point, _)| point.len())
}

/// Counts the cache's entries, and groups the first `max_opened` by the compiler that wrote them.
pub(crate) fn contents(machine: &Machine, directory: Directory, max_opened: u64) -> JitCache {
    let folder = PathBuf::from(&directory.path);
    let mut cache = JitCache { directory, ..JitCache::default() };
    let (mut builds, started) = (BTreeMap::new(), first_process_start(machine));
    for entry in entries(&folder) {
        cache.entries += 1;
        cache.size_bytes += entry.size_bytes;
        if entry.modified.zip(started).is_some_and(|(modified, started)| modified < started) {
            cache.inherited_bytes += entry.size_bytes;
        }
        if let Some(stamp) = (cache.entries <= max_opened).then(|| entry.stamp()).flatten() {
            let Stamp { date: compiler_date, time: compiler_time, target, .. } = stamp;
            let key = (compiler_date.clone(), compiler_time.clone(), target);
            let empty = CacheBuild { compiler_date, compiler_time, target, ..Default::default() };
            let build = builds.entry(key).or_insert(empty);
            build.entries += 1;
            build.size_bytes += entry.size_bytes;
        }
    }
    cache.builds = builds.into_values().collect();
    cache.lacks_index = is_indexed(&folder).filter(|_| !cache.builds.is_empty()).map(|has| !has);
    let index = folder.join("index");
    cache.is_index_read_only = match rustix::fs::access(index, Access::READ_OK | Access::WRITE_OK) {
        Err(rustix::io::Errno::NOENT) => !cache.directory.writable,
        other => other.is_err(),
    };
    cache.directory.writable &= !cache.is_index_read_only;
    cache
}

/// When the container started or, outside a container, when the machine booted.
fn first_process_start(machine: &Machine) -> Option<SystemTime> {
    let age = Stat::on(machine, 1)?.age_seconds(machine)?;
    SystemTime::now().checked_sub(Duration::try_from_secs_f64(age).ok()?)
}

/// About how much PTX an entry was compiled from.
pub fn ptx_bytes(entry: &Path) -> Option<u64> {
    Entry::at(entry.to_owned())?.ptx_bytes()
}
