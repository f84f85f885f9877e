//! The libraries that an executable would load, found as the loader finds them. Unlike ldd, this
//! runs nothing.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::path::{Path, PathBuf};

use object::elf::{self, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{LittleEndian, ReadCache, ReadRef};

use super::folder::Entry;
use gpuwhy_sys::Machine;
use gpuwhy_sys::loader::Loader;

/// Real ones are a few kilobytes.
const MAX_DYNAMIC_BYTES: u64 = 1 << 20;

#[derive(Default)]
struct Dynamic {
    is_executable: bool,
    needed: Vec<String>,
    rpath: Vec<PathBuf>,
    runpath: Vec<PathBuf>,
}

/// From the program headers, as the loader reads it: section headers may have been stripped.
fn dynamic(path: &Path) -> Option<Dynamic> {
    let (cache, order) = (ReadCache::new(File::open(path).ok()?), LittleEndian);
    let header = FileHeader64::<LittleEndian>::parse(&cache)
        .ok()
        .filter(|header| header.e_phnum(order) < 1024)?;
    let segments = header.program_headers(order, &cache).ok()?;
    let is_executable = segments.iter().any(|segment| segment.p_type(order) == elf::PT_INTERP);
    let entries = segments
        .iter()
        .filter(|segment| segment.p_filesz(order) <= MAX_DYNAMIC_BYTES)
        .find_map(|segment| segment.dynamic(order, &cache).ok()?)?;
    let values = |tag| {
        entries
            .iter()
            .take_while(|entry| entry.d_tag(order) != elf::DT_NULL)
            .filter(move |entry| entry.d_tag(order) == tag)
            .map(|entry| entry.d_val(order))
    };
    let address = values(elf::DT_STRTAB).next()?;
    let strings_at = segments
        .iter()
        .filter(|segment| segment.p_type(order) == elf::PT_LOAD)
        .find_map(|segment| {
            let within = address
                .checked_sub(segment.p_vaddr(order))
                .filter(|within| *within < segment.p_filesz(order))?;
            segment.p_offset(order).checked_add(within)
        })?;
    let strings = |tag| {
        values(tag).take(4096).filter_map(|offset| {
            let bytes = cache
                .read_bytes_at_until(strings_at.checked_add(offset)?..cache.len().ok()?, 0)
                .ok()?;
            Some(String::from_utf8_lossy(bytes).into_owned())
        })
    };
    // For a program it is the real file's folder, and for a library that of the name it was found by.
    let own = if is_executable { path.canonicalize() } else { std::path::absolute(path) }.ok()?;
    let origin = own.parent()?.display().to_string();
    let folders = |tag| {
        let expanded =
            strings(tag).map(|list| list.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin));
        expanded.flat_map(|list| list.split(':').map(PathBuf::from).collect::<Vec<_>>()).collect()
    };
    Some(Dynamic {
        is_executable,
        needed: strings(elf::DT_NEEDED).collect(),
        rpath: folders(elf::DT_RPATH),
        runpath: folders(elf::DT_RUNPATH),
    })
}

/// The libraries that were found, and the names of those that were not. What a library loads
/// depends on its program, so it is followed only if it is a mere `wrapper`, with no code of its own.
pub(crate) fn of(path: &Path, wrapper: bool) -> (Vec<Entry>, Vec<String>) {
    let (mut found, mut missing) = (Vec::new(), Vec::new());
    let Some(program) = dynamic(path).filter(|program| program.is_executable || wrapper) else {
        return (found, missing);
    };
    let loader = Loader::new(&Machine::current());
    found.extend(loader.preloads().iter().filter_map(|file| Entry::resolved(file)));
    let (mut pending, mut seen) = (VecDeque::from([(program, Vec::new())]), BTreeSet::new());
    while let Some((file, inherited)) = pending.pop_front() {
        // An RPATH also serves the libraries below. A RUNPATH serves only its own file, and silences it.
        let passed_on =
            if file.runpath.is_empty() { [file.rpath, inherited].concat() } else { inherited };
        let rpath = if file.runpath.is_empty() { passed_on.as_slice() } else { &[] };
        for name in file.needed.into_iter().filter(|name| seen.insert(name.clone())) {
            let by_path =
                name.contains('/').then(|| PathBuf::from(&name)).filter(|file| file.is_file());
            match by_path.or_else(|| Some(loader.find_for(&name, rpath, &file.runpath)?.0)) {
                Some(library) => {
                    found.extend(Entry::resolved(&library));
                    pending.extend(dynamic(&library).map(|next| (next, passed_on.clone())));
                }
                // The driver is on the machine that runs the program, and has no code of the program's.
                None if name.starts_with("libcuda.so") || name.starts_with("libnvidia-") => {}
                None => missing.push(name),
            }
        }
    }
    (found, missing)
}
