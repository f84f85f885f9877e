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
    preloads: Vec<PathBuf>,
    library_path: Vec<PathBuf>,
    cache: Vec<(String, PathBuf)>,
    defaults: Vec<PathBuf>,
}

impl Loader {
    pub fn new(machine: &Machine) -> Self {
        let split = |name: &str, separators: [char; 2]| -> Vec<PathBuf> {
            let value = machine.variable(name).filter(|value| !value.is_empty());
            // An empty entry is the working folder.
            let entries = value.iter().flat_map(|value| value.split(separators));
            entries.map(|entry| if entry.is_empty() { "." } else { entry }.into()).collect()
        };
        let multiarch = format!("{}-linux-gnu", std::env::consts::ARCH);
        let defaults = [
            &format!("/lib/{multiarch}"),
            &format!("/usr/lib/{multiarch}"),
            "/lib64",
            "/usr/lib64",
            "/lib",
            "/usr/lib",
        ];
        Self {
            preloads: split(BY_PRELOAD, [':', ' ']),
            library_path: split(BY_LIBRARY_PATH, [':', ';']),
            cache: parse_cache(
                &std::fs::read(machine.path("/etc/ld.so.cache")).unwrap_or_default(),
            ),
            defaults: defaults.iter().map(|folder| machine.path(folder)).collect(),
        }
    }

    /// Every name that the path or the cache offers.
    pub fn names(&self) -> impl Iterator<Item = String> {
        let on_path = self.library_path.iter().flat_map(|folder| list(folder));
        on_path.chain(self.cache.iter().map(|(name, _)| name.clone()))
    }

    /// The file, and what put it first.
    pub fn find(&self, name: &str) -> Option<(PathBuf, &'static str)> {
        self.find_for(name, &[], &[])
    }

    pub fn preloads(&self) -> &[PathBuf] {
        &self.preloads
    }

    /// The same for a file that has search paths of its own.
    pub fn find_for(
        &self,
        name: &str,
        rpath: &[PathBuf],
        runpath: &[PathBuf],
    ) -> Option<(PathBuf, &'static str)> {
        let by_rpath = rpath.iter().map(|folder| (folder.join(name), "RPATH"));
        let by_runpath = runpath.iter().map(|folder| (folder.join(name), "RUNPATH"));
        let provides = |file: &&PathBuf| {
            let own = file.file_name().unwrap_or_default().to_string_lossy();
            // libcublas.so.12.4.5 and libcublas.so both go by the name libcublas.so.12.
            let real = file
                .canonicalize()
                .ok()
                .and_then(|real| Some(real.file_name()?.to_string_lossy().into_owned()));
            [Some(own.into_owned()), real]
                .iter()
                .flatten()
                .any(|own| own == name || own.starts_with(&format!("{name}.")))
        };
        let preloaded =
            self.preloads.iter().filter(provides).map(|file| (file.clone(), BY_PRELOAD));
        let on_path = self.library_path.iter().map(|folder| (folder.join(name), BY_LIBRARY_PATH));
        let cached = self
            .cache
            .iter()
            .filter(|(key, _)| key == name)
            .map(|(_, file)| (file.clone(), "ld.so.cache"));
        let by_default = self.defaults.iter().map(|folder| (folder.join(name), "system folder"));
        preloaded
            .chain(by_rpath)
            .chain(on_path)
            .chain(by_runpath)
            .chain(cached)
            .chain(by_default)
            .find(|(file, _)| is_loadable(file))
    }
}

/// The loader passes over files for another processor, such as the driver's 32-bit libraries.
fn is_loadable(file: &Path) -> bool {
    file.is_file()
        && read_start(file, 20).is_some_and(|header| {
            header.starts_with(b"\x7fELF\x02") && header.ends_with(&ELF_MACHINE.to_le_bytes())
        })
}

/// Names and files, in the loader's order of preference. An older format may precede this one.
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
    entries
        .take(word(cache, CACHE_MAGIC.len()).unwrap_or(0))
        .filter_map(|entry| {
            Some((string(word(entry, 4)?)?.to_owned(), string(word(entry, 8)?)?.into()))
        })
        .collect()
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
