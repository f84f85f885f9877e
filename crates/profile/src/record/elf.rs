//! What stacks need from an ELF file. Addresses are the file's own, before it is loaded anywhere.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use addr2line::gimli::{BaseAddresses, EhFrameHdr, NativeEndian};
use object::read::ReadCache;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};

pub(super) type Elf<'a> = ElfFile64<'a, Endianness, &'a ReadCache<File>>;

/// Only the parts that `read` asks for are loaded.
pub(super) fn with<T>(path: &Path, read: impl FnOnce(&Elf) -> Option<T>) -> Option<T> {
    read(&Elf::parse(&ReadCache::new(File::open(path).ok()?)).ok()?)
}

pub(super) fn address_of_offset(elf: &Elf, offset: u64) -> Option<u64> {
    elf.segments().find_map(|segment| {
        let (start, length) = segment.file_range();
        offset.checked_sub(start).filter(|within| *within < length)?.checked_add(segment.address())
    })
}

/// What the loader has added to the file's addresses, given where it mapped the file's start.
pub(super) fn bias(elf: &Elf, first_mapping: u64) -> Option<u64> {
    Some(first_mapping.wrapping_sub(address_of_offset(elf, 0)?))
}

pub(super) fn exported(elf: &Elf, name: &str) -> Option<u64> {
    let mut defined = elf.dynamic_symbols().filter(|symbol| symbol.is_definition());
    defined.find(|symbol| symbol.name() == Ok(name)).map(|symbol| symbol.address())
}

/// In order of address.
pub(super) fn functions<'a>(elf: &Elf<'a>) -> Vec<(Range<u64>, impl ObjectSymbol<'a>)> {
    let all = elf.symbols().chain(elf.dynamic_symbols());
    let of_code = all.filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 0);
    let mut found: Vec<_> = of_code
        .map(|symbol| (symbol.address()..symbol.address().saturating_add(symbol.size()), symbol))
        .collect();
    found.sort_by_key(|(addresses, _)| addresses.start);
    found
}

/// From the index of the unwind table, which a stripped file has too.
pub(super) fn function_starts(elf: &Elf) -> Option<Vec<u64>> {
    let section = elf.section_by_name(".eh_frame_hdr")?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(section.address());
    let index = EhFrameHdr::new(section.data().ok()?, NativeEndian).parse(&bases, 8).ok()?;
    let table = index.table()?;
    table.iter(&bases).map(|entry| entry.ok()?.0.direct().ok()).collect()
}
