//! Which file the dynamic loader would pick for a library's name.

use std::path::{Path, PathBuf};

use crate::machine::{Machine, list, read_start};

const CACHE_MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const CACHE_HEADER_BYTES: usize = 48;
const CACHE_ENTRY_BYTES: usize = 24;
const ELF_MACHINE: u16 = if cfg!(target_arch = "aarch64") { 183 } else { 62 };

pub const BY_PRELOAD: &str = "LD_PRELOAD";
pub const BY_LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

pub struct Loader {
    pub preloads: Vec<PathBuf>,
    library_path: Vec<PathBuf>,
    cache: Vec<(String, PathBuf)>,
    defaults: Vec<PathBuf>,
}

impl Loader {
    pub fn new(machine: &Machine) -> Self {
        let split = |name: &str, separators: [char; 2]| -> Vec<PathBuf> {
            let value = machine.variable(name).filter(|value| !value.is_empty());
            let entries = value.iter().flat_map(|value| value.split(separators));
            // An empty entry is the working folder.
            entries.map(|entry| if entry.is_empty() { "." } else { entry }.into()).collect()
        };
        let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
        let defaults = [&multiarch, "lib64", "lib"]
            .map(|lib| [machine.path(lib), machine.path("/usr").join(lib)]);
        let cache = std::fs::read(machine.path("/etc/ld.so.cache")).unwrap_or_default();
        Self {
            preloads: split(BY_PRELOAD, [':', ' ']),
            library_path: split(BY_LIBRARY_PATH, [':', ';']),
            cache: parse_cache(&cache),
            defaults: defaults.concat(),
        }
    }

    /// The name of every file on LD_LIBRARY_PATH or in ld.so.cache.
    pub fn names(&self) -> impl Iterator<Item = String> {
        let on_path = self.library_path.iter().flat_map(|folder| list(folder));
        on_path.chain(self.cache.iter().map(|(name, _)| name.clone()))
    }

    /// The file, and the mechanism that found it, such as `LD_PRELOAD`.
    pub fn find(&self, name: &str) -> Option<(PathBuf, &'static str)> {
        self.find_for(name, &[], &[])
    }

    /// Like `find`, for a dependency of a file that has an RPATH or a RUNPATH.
    pub fn find_for(
        &self,
        name: &str,
        rpath: &[PathBuf],
        runpath: &[PathBuf],
    ) -> Option<(PathBuf, &'static str)> {
        let search = |folders: &[PathBuf], mechanism| {
            let mut files = folders.iter().map(|folder| folder.join(name));
            Some((files.find(|file| is_loadable(file))?, mechanism))
        };
        let preloaded = self.preloads.iter().find(|file| provides(file, name) && is_loadable(file));
        let cached = || self.cache.iter().find(|(key, file)| key == name && is_loadable(file));
        preloaded
            .map(|file| (file.clone(), BY_PRELOAD))
            .or_else(|| search(rpath, "RPATH"))
            .or_else(|| search(&self.library_path, BY_LIBRARY_PATH))
            .or_else(|| search(runpath, "RUNPATH"))
            .or_else(|| cached().map(|(_, file)| (file.clone(), "ld.so.cache")))
            .or_else(|| search(&self.defaults, "system folder"))
    }
}

/// libcublas.so.12.4.5, and a link to it such as libcublas.so, both provide libcublas.so.12.
fn provides(file: &Path, name: &str) -> bool {
    [file, &file.canonicalize().unwrap_or_default()].iter().any(|path| {
        let file_name = path.file_name().unwrap_or_default().to_string_lossy();
        file_name == name || file_name.starts_with(&format!("{name}."))
    })
}

/// The loader skips files for another processor, such as the driver's 32-bit libraries.
fn is_loadable(file: &Path) -> bool {
    // The class is the fifth byte of an ELF file, and the machine ends at the twentieth.
    file.is_file()
        && read_start(file, 20).is_some_and(|header| {
            header.starts_with(b"\x7fELF\x02") && header.ends_with(&ELF_MACHINE.to_le_bytes())
        })
}

/// Parses ld.so.cache into names and files, in the loader's order. After the header, each entry has
/// the offsets of those two strings. A table in an older format may come first.
fn parse_cache(file: &[u8]) -> Vec<(String, PathBuf)> {
    let Some(cache) = memchr::memmem::find(file, CACHE_MAGIC).map(|start| &file[start..]) else {
        return Vec::new();
    };
    let word = |bytes: &[u8], at: usize| {
        Some(u32::from_ne_bytes(bytes.get(at..at + 4)?.try_into().ok()?) as usize)
    };
    let string =
        |at: usize| std::ffi::CStr::from_bytes_until_nul(cache.get(at..)?).ok()?.to_str().ok();
    let entries =
        cache.get(CACHE_HEADER_BYTES..).unwrap_or_default().chunks_exact(CACHE_ENTRY_BYTES);
    let parse = |entry| Some((string(word(entry, 4)?)?.into(), string(word(entry, 8)?)?.into()));
    entries.take(word(cache, CACHE_MAGIC.len()).unwrap_or(0)).filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn picks_the_file_that_the_real_loader_mapped() {
        let (file, _) = Loader::new(&Machine::current()).find("libc.so.6").unwrap();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(maps.contains(file.canonicalize().unwrap().to_str().unwrap()));
        let cache = parse_cache(&std::fs::read("/etc/ld.so.cache").unwrap());
        assert!(cache.iter().any(|(name, path)| name == "libc.so.6" && path.exists()));
    }

    proptest! {
        #[test]
        fn a_damaged_cache_yields_no_more_entries_than_fit(bytes in proptest::collection::vec(0u8..80, 0..300)) {
            prop_assert!(parse_cache(&[CACHE_MAGIC, &bytes].concat()).len() <= bytes.len() / CACHE_ENTRY_BYTES);
        }
    }
}
