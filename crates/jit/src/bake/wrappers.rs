//! The records through which the CUDA runtime finds a program's containers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use anyhow::Result;
use gpuwhy_fatbin::{Container, number};

use super::elf::{self, Elf, section};

const SECTION: &[u8] = b".nvFatBinSegment\0";
const MAGIC: u64 = 0x4662_43b1;
const WRAPPER_BYTES: usize = 24;
const RELOCATION_BYTES: usize = 24;

pub(crate) struct Wrapper {
    /// The container's address.
    pub target: u64,
    /// Where that is stored in the file: in the wrapper, and in its relocation if it has one.
    pub stored_at: Vec<u64>,
}

/// Those that can be pointed elsewhere.
pub(crate) fn find(file: &File, elf: &Elf) -> Result<Vec<Wrapper>> {
    let mut by_address = BTreeMap::new();
    for section in elf.named(SECTION).filter(|section| section.is_loaded()) {
        let bytes = elf::read(file, section.span())?;
        for (at, record) in (0..).zip(bytes.windows(WRAPPER_BYTES)).step_by(8) {
            if number(record, 0, 4) == MAGIC && matches!(number(record, 4, 4), 1 | 2) {
                let stored_at = vec![section.offset + at + 8];
                let wrapper = Wrapper { target: number(record, 8, 8), stored_at };
                by_address.insert(section.address + at + 8, wrapper);
            }
        }
    }
    // Packed relocations, and programs at a fixed address, have the address in the wrapper alone.
    for table in
        elf.sections.iter().filter(|own| own.kind == section::RELOCATIONS && own.is_loaded())
    {
        let rows = elf::read(file, table.span())?;
        for (at, row) in
            table.span().step_by(RELOCATION_BYTES).zip(rows.chunks_exact(RELOCATION_BYTES))
        {
            let address = number(row, 0, 8);
            if number(row, 8, 4) != elf.relative_relocation {
                by_address.remove(&address);
            } else if let Some(wrapper) = by_address.get_mut(&address) {
                wrapper.target = number(row, 16, 8);
                wrapper.stored_at.push(at + 16);
            }
        }
    }
    Ok(by_address.into_values().collect())
}

/// The offsets of the containers that a wrapper points at.
pub(crate) fn reachable(file: &File, elf: &Elf, containers: &[Container]) -> Result<BTreeSet<u64>> {
    let targets: BTreeSet<u64> = find(file, elf)?.iter().map(|wrapper| wrapper.target).collect();
    let starts = containers.iter().map(|container| container.span.start);
    Ok(starts.filter(|at| elf.address_of(*at).is_some_and(|own| targets.contains(&own))).collect())
}
