//! Wrappers are the records in `.nvFatBinSegment` that tell the CUDA runtime where a program's
//! containers are. Each is a 4-byte magic number, a 4-byte version and two addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::mem::offset_of;

use anyhow::Result;
use gpuwhy_fatbin::le_uint;
use object::LittleEndian as LE;
use object::elf::{Rela64, SHT_RELA};

use super::elf::{self, Elf, is_loaded, section_span};

const MAGIC: u64 = 0x4662_43b1;
const WRAPPER_BYTES: usize = 24;

pub(super) struct Wrapper {
    /// The container's address.
    pub(super) target: u64,
    /// The file offsets that hold this address: in the wrapper, and in its relocation if any.
    pub(super) stored_at: Vec<u64>,
}

/// Finds the wrappers that can be pointed at another container.
pub(super) fn find(file: &File, elf: &Elf) -> Result<Vec<Wrapper>> {
    let mut by_address = BTreeMap::new();
    for section in elf.sections_named(b".nvFatBinSegment\0").filter(|section| is_loaded(section)) {
        let bytes = elf::read(file, section_span(section))?;
        for (at, record) in (0..).zip(bytes.windows(WRAPPER_BYTES)).step_by(8) {
            if le_uint(record, 0, 4) == MAGIC && matches!(le_uint(record, 4, 4), 1 | 2) {
                let stored_at = vec![section.sh_offset.get(LE) + at + 8];
                let wrapper = Wrapper { target: le_uint(record, 8, 8), stored_at };
                by_address.insert(section.sh_addr.get(LE) + at + 8, wrapper);
            }
        }
    }
    // A relocation overrides the wrapper. Packed relocations and non-PIE programs have none here.
    let tables = elf.sections.iter().filter(|section| section.sh_type.get(LE) == SHT_RELA);
    for table in tables.filter(|table| is_loaded(table)) {
        for (at, relocation) in elf::read_table::<Rela64<LE>>(file, section_span(table))? {
            if relocation.r_type(LE, false) != elf.relative_relocation {
                by_address.remove(&relocation.r_offset.get(LE));
            } else if let Some(wrapper) = by_address.get_mut(&relocation.r_offset.get(LE)) {
                wrapper.target = relocation.r_addend.get(LE) as u64;
                wrapper.stored_at.push(at + offset_of!(Rela64<LE>, r_addend) as u64);
            }
        }
    }
    Ok(by_address.into_values().collect())
}

/// Keeps the file offsets that a wrapper points at.
pub(super) fn registered(file: &File, offsets: impl Iterator<Item = u64>) -> Result<BTreeSet<u64>> {
    let elf = Elf::read(file)?;
    let targets = BTreeSet::from_iter(find(file, &elf)?.iter().map(|wrapper| Some(wrapper.target)));
    Ok(offsets.filter(|offset| targets.contains(&elf.address_of(*offset))).collect())
}
