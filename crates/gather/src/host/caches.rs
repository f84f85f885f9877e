//! The driver's JIT cache and the frameworks' own: where they are, and on what kind of storage.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::path::{Path, PathBuf};

use gpuwhy_evidence::{CacheBuild, Directory, Host, JitCache};
use rustix::fs::Access;

use super::machine::{Machine, list, read_start};

/// The owner, its variable, and its place in the home folder.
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
const ENTRY_MAGIC: [u8; 4] = [0x41, 0, 0, 0];
const KEY_OFFSET: usize = 28;

pub fn gather(machine: &Machine) -> Host {
    let mounts = machine.read("/proc/self/mountinfo").unwrap_or_default();
    let place = |owner: &str, variable: &str, default: Option<PathBuf>| {
        let path = std::path::absolute(machine.folder(variable).or(default)?).ok()?;
        Some(directory(owner, variable, &path, &mounts))
    };
    let in_home = |relative: &str| machine.folder("HOME").map(|home| home.join(relative));
    let temporary = machine.folder("TMPDIR").unwrap_or_else(|| "/tmp".into());
    let inductor = user_name(machine).map(|user| temporary.join(format!("torchinductor_{user}")));
    let frameworks = COMPILE_CACHES
        .iter()
        .map(|(owner, variable, relative)| place(owner, variable, in_home(relative)));
    let others =
        [place("torch.compile", INDUCTOR_VARIABLE, inductor), place("JAX", JAX_VARIABLE, None)];
    let frameworks = frameworks.chain(others).flatten();
    let is_used = |cache: &Directory| {
        std::fs::read_dir(&cache.path).is_ok_and(|mut entries| entries.next().is_some())
    };
    Host {
        jit_cache: place("the driver", "CUDA_CACHE_PATH", in_home(".nv/ComputeCache"))
            .map(contents),
        compile_caches: frameworks.filter(is_used).collect(),
        ..Host::default()
    }
}

/// The variables that move the frameworks' caches.
pub fn variables() -> impl Iterator<Item = &'static str> {
    COMPILE_CACHES.iter().map(|(_, variable, _)| *variable).chain([INDUCTOR_VARIABLE, JAX_VARIABLE])
}

/// As Python's getpass finds it. Containers seldom set the variables.
fn user_name(machine: &Machine) -> Option<String> {
    ["LOGNAME", "USER"].iter().find_map(|name| machine.variable(name)).or_else(|| {
        let (users, id) = (machine.read("/etc/passwd")?, rustix::process::getuid().as_raw());
        let line = users.lines().find(|line| line.split(':').nth(2) == Some(&id.to_string()))?;
        line.split(':').next().map(str::to_owned)
    })
}

fn directory(owner: &str, variable: &str, path: &Path, mounts: &str) -> Directory {
    // A cache that does not exist yet will be made in its nearest existing ancestor.
    let existing =
        path.ancestors().find_map(|ancestor| ancestor.canonicalize().ok()).unwrap_or_default();
    let mount = mount_of(&existing, mounts);
    Directory {
        owner: owner.to_owned(),
        variable: variable.to_owned(),
        path: path.display().to_string(),
        file_system: mount.as_ref().map(|(_, kind)| (*kind).to_owned()),
        mount_point: mount.map(|(point, _)| point),
        writable: existing.is_dir()
            && rustix::fs::access(&existing, Access::WRITE_OK | Access::EXEC_OK).is_ok(),
    }
}

/// The mount point and the file system's type. Of two mounts at one point, the later is on top.
fn mount_of<'a>(path: &Path, mounts: &'a str) -> Option<(String, &'a str)> {
    let mount = |line: &'a str| {
        let (place, kind) = line.split_once(" - ")?;
        Some((place.split(' ').nth(4)?.replace(r"\040", " "), kind.split(' ').next()?))
    };
    mounts
        .lines()
        .filter_map(mount)
        .filter(|(point, _)| path.starts_with(point))
        .max_by_key(|(point, _)| point.len())
}

/// The files of a JIT cache are `X/Y/ZZZ...`, named by a hash in hex.
pub fn entries(cache: &str) -> impl Iterator<Item = (PathBuf, Metadata)> + use<> {
    let children = |folder: PathBuf| list(&folder).into_iter().map(move |name| folder.join(name));
    let is_bucket = |folder: &PathBuf| folder.file_name().is_some_and(|name| name.len() == 1);
    children(PathBuf::from(cache))
        .filter(is_bucket)
        .flat_map(children)
        .filter(is_bucket)
        .flat_map(children)
        .filter_map(|file| {
            file.metadata().ok().filter(Metadata::is_file).map(|found| (file, found))
        })
}

fn contents(directory: Directory) -> JitCache {
    let mut cache = JitCache { directory: directory.clone(), ..JitCache::default() };
    let mut builds: BTreeMap<String, CacheBuild> = BTreeMap::new();
    for (file, metadata) in entries(&directory.path) {
        cache.entries += 1;
        cache.size_bytes += metadata.len();
        if let Some(date) =
            (cache.entries <= MAX_OPENED_ENTRIES).then(|| compiler_date(&file)).flatten()
        {
            let build = builds
                .entry(date.clone())
                .or_insert_with(|| CacheBuild { compiler_date: date, ..CacheBuild::default() });
            build.entries += 1;
            build.size_bytes += metadata.len();
        }
    }
    cache.builds = builds.into_values().collect();
    cache
}

/// About how much PTX an entry was compiled from. Its key is that, and a few words.
pub fn ptx_bytes(entry: &Path) -> Option<u64> {
    const WORDS_BYTES: u64 = 32;
    let header = read_start(entry, 12).filter(|header| header.starts_with(&ENTRY_MAGIC))?;
    gpuwhy_fatbin::number(&header, 4, 8).checked_sub(WORDS_BYTES)
}

/// An entry's key starts with the compiler's `__DATE__`: `Jul  7 2026`.
fn compiler_date(entry: &Path) -> Option<String> {
    let header = read_start(entry, KEY_OFFSET as u64 + 11)
        .filter(|header| header.starts_with(&ENTRY_MAGIC))?;
    let mut words = str::from_utf8(header.get(KEY_OFFSET..)?).ok()?.split_ascii_whitespace();
    let name = words.next()?;
    let month = (1..).zip(crate::text::MONTHS).find(|(_, known)| *known == name)?.0;
    let (day, year): (u8, u16) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
    Some(format!("{year}-{month:02}-{day:02}"))
}
