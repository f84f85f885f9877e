//! Checks the NVBLAS preload and configuration that a program started from this shell would get.

use std::fs::File;
use std::path::{Path, PathBuf};

use gpuwhy_blas_core::nvblas::{Config, DEFAULT_FILE, FILE_VARIABLE};
use gpuwhy_evidence::{MAX_PER_KIND, Nvblas, Quote};
use gpuwhy_sys::Machine;
use gpuwhy_sys::loader::{BY_PRELOAD, Loader};
use gpuwhy_sys::replace::folder_of;
use object::{Object, ObjectSymbol};
use rustix::fs::Access;

const GLOBAL_PRELOAD: &str = "/etc/ld.so.preload";

/// `None` if NVBLAS is neither preloaded nor configured.
pub fn gather(machine: &Machine) -> Option<Nvblas> {
    let (variable, global) = (machine.variable(BY_PRELOAD), machine.read(GLOBAL_PRELOAD));
    let lists = [(BY_PRELOAD, variable), (GLOBAL_PRELOAD, global)];
    let preload = lists.iter().find_map(|(source, list)| {
        let lines = list.as_ref()?.lines().filter(|line| !line.trim_start().starts_with('#'));
        let mut entries = lines.flat_map(|line| line.split([':', ' ', '\t']));
        Some(Quote::new(*source, entries.find(|entry| entry.contains("libnvblas.so"))?))
    });
    let here = || Some(PathBuf::from(DEFAULT_FILE)).filter(|file| file.exists());
    let file = machine.folder(FILE_VARIABLE).or_else(here);
    if preload.is_none() && file.is_none() {
        return None;
    }
    let loader = Loader::new(machine);
    let locate = |name: &str| match name.contains('/') {
        true => Some(PathBuf::from(name)).filter(|file| file.is_file()),
        false => loader.find(name).map(|(file, _)| file).filter(|file| file.is_file()),
    };
    let preload_is_missing = preload.as_ref().is_some_and(|entry| locate(&entry.text).is_none());
    let mut found = Nvblas { preload, preload_is_missing, ..Nvblas::default() };
    let Some(file) = file else { return Some(found) };
    let path = std::path::absolute(&file).unwrap_or(file).display().to_string();
    found.file = Some(path.clone());
    let config = match Config::read(Path::new(&path)) {
        Ok(config) => config,
        Err(error) => return Some(Nvblas { file_fault: Some(error.to_string()), ..found }),
    };
    let fault = |name: &String| match locate(name).map(|file| defines_dgemm(&file)) {
        _ if name.contains("libnvblas") => Some("it is NVBLAS itself"),
        None => Some("there is no such file"),
        Some(None) => Some("it is not a shared library"),
        Some(Some(defines)) => (!defines).then_some("it does not define dgemm_"),
    };
    let quote = |(number, text): &(usize, String)| Quote {
        line: Some(*number as _),
        ..Quote::new(&path, text)
    };
    Some(Nvblas {
        cpu_library_fault: config.cpu_library.as_ref().and_then(fault).map(str::to_owned),
        log_is_unwritable: config.log_file.as_ref().is_some_and(|file| !is_writable(file.as_ref())),
        disabled_routines: config.disabled.iter().map(ToString::to_string).collect(),
        bad_lines: config.bad_lines.iter().take(MAX_PER_KIND).map(quote).collect(),
        cpu_library: config.cpu_library,
        gpus: config.gpus,
        lists_all_gpus: config.lists_all_gpus,
        log_file: config.log_file,
        tuning: config.tuning,
        ..found
    })
}

/// `None` if it is not a shared library. An imported `dgemm_` counts, since a dependency provides it.
fn defines_dgemm(file: &Path) -> Option<bool> {
    let bytes = object::ReadCache::new(File::open(file).ok()?);
    let library = object::File::parse(&bytes).ok()?;
    let mut symbols = library.dynamic_symbols().peekable();
    symbols.peek()?;
    Some(symbols.any(|symbol| symbol.name().is_ok_and(|name| name == "dgemm_")))
}

fn is_writable(file: &Path) -> bool {
    rustix::fs::access(if file.exists() { file } else { folder_of(file) }, Access::WRITE_OK).is_ok()
}
