//! Finds the libraries that a program would load, as `ldd` does, but without running anything.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::path::{Path, PathBuf};

use gpuwhy_sys::Machine;
use gpuwhy_sys::loader::Loader;
use object::elf::{self, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache, ReadRef};

use crate::folder::Entry;

/// A real dynamic segment has a few kilobytes.
const MAX_DYNAMIC_BYTES: u64 = 1 << 20;

/// What a file's dynamic segment asks of the loader.
struct Dynamic {
    is_executable: bool,
    needed: Vec<String>,
    rpath: Vec<PathBuf>,
    runpath: Vec<PathBuf>,
}

/// Uses only the program headers, as the loader does, since section headers may be stripped.
fn read_dynamic(path: &Path) -> Option<Dynamic> {
    let file = &ReadCache::new(File::open(path).ok()?);
    let header = FileHeader64::<LE>::parse(file).ok().filter(|header| header.e_phnum(LE) < 1024)?;
    let segments = header.program_headers(LE, file).ok()?;
    let of_type = |kind| segments.iter().filter(move |segment| segment.p_type(LE) == kind);
    let dynamic = of_type(elf::PT_DYNAMIC).find(|table| table.p_filesz(LE) <= MAX_DYNAMIC_BYTES)?;
    let entries = dynamic.dynamic(LE, file).ok()??;
    let values = |tag| {
        let entries = entries.iter().take_while(|entry| entry.d_tag(LE) != elf::DT_NULL);
        entries.filter(move |entry| entry.d_tag(LE) == tag).map(|entry| entry.d_val(LE))
    };
    let strings_address = values(elf::DT_STRTAB).next()?;
    let strings_offset = of_type(elf::PT_LOAD).find_map(|segment| {
        let offset = strings_address.checked_sub(segment.p_vaddr(LE))?;
        segment.p_offset(LE).checked_add(offset).filter(|_| offset < segment.p_filesz(LE))
    })?;
    let strings = |tag| {
        values(tag).take(4096).filter_map(|offset| {
            let rest = strings_offset.checked_add(offset)?..file.len().ok()?;
            Some(String::from_utf8_lossy(file.read_bytes_at_until(rest, 0).ok()?).into_owned())
        })
    };
    // $ORIGIN resolves symbolic links for a program, but not for a library.
    let is_executable = of_type(elf::PT_INTERP).next().is_some();
    let path = if is_executable { path.canonicalize() } else { std::path::absolute(path) }.ok()?;
    let origin = path.parent()?.to_string_lossy();
    let folders = |tag| {
        let expand = |list: String| list.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin);
        strings(tag).flat_map(|list| Vec::from_iter(std::env::split_paths(&expand(list)))).collect()
    };
    let (rpath, runpath) = (folders(elf::DT_RPATH), folders(elf::DT_RUNPATH));
    Some(Dynamic { is_executable, needed: strings(elf::DT_NEEDED).collect(), rpath, runpath })
}

/// Returns the libraries that were found, and the names of those that were not. A library's
/// dependencies vary with its program, so they are followed only if it has no GPU code itself.
pub(crate) fn resolve(path: &Path, has_gpu_code: bool) -> (Vec<Entry>, Vec<String>) {
    let (mut found, mut missing) = (Vec::new(), Vec::new());
    let Some(program) = read_dynamic(path).filter(|file| file.is_executable || !has_gpu_code)
    else {
        return (found, missing);
    };
    let loader = Loader::new(&Machine::current());
    found.extend(loader.preloads.iter().filter_map(|file| Entry::resolved(file)));
    let (mut pending, mut seen) = (VecDeque::from([(program, Vec::new())]), BTreeSet::new());
    while let Some((file, inherited)) = pending.pop_front() {
        // Dependencies inherit an RPATH but not a RUNPATH, which also disables its file's RPATH.
        let uses_rpath = file.runpath.is_empty();
        let inherited = if uses_rpath { [file.rpath, inherited].concat() } else { inherited };
        let rpath = if uses_rpath { inherited.as_slice() } else { &[] };
        for name in file.needed.into_iter().filter(|name| seen.insert(name.clone())) {
            let direct = (name.contains('/') && Path::new(&name).is_file()).then(|| (&name).into());
            match direct.or_else(|| Some(loader.find_for(&name, rpath, &file.runpath)?.0)) {
                Some(library) => {
                    log::debug!("{name} resolves to {}", library.display());
                    found.extend(Entry::resolved(&library));
                    pending.extend(read_dynamic(&library).map(|next| (next, inherited.clone())));
                }
                // The driver's libraries need only exist on the machine that runs the program.
                None if name.starts_with("libcuda.so") || name.starts_with("libnvidia-") => {}
                None => missing.push(name),
            }
        }
    }
    (found, missing)
}
