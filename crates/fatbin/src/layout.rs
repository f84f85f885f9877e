//! The section tables of ELF and PE files, as far as they say where GPU code is.

use std::ops::Range;

use crate::{CUT_SHORT, Place, Reader, Result, malformed, number};

/// The sections' names in ELF, with their terminators. PE cuts them to 8 bytes.
pub(crate) const SECTION_NAMES: [(&[u8], Place); 3] = [
    (b".nv_fatbin\0", Place::Loadable),
    (b"__nv_relfatbin\0", Place::Relocatable),
    (SUPERSEDED_SECTION, Place::Superseded),
];
/// What baking calls a section whose containers it has copied.
pub const SUPERSEDED_SECTION: &[u8] = b".gpuwhy.unbaked\0";
const TABLE: &str = "section header table";
/// An object with a section for each function can have hundreds of thousands.
const MAX_SECTIONS: u64 = 1 << 20;

pub(crate) struct Section {
    pub place: Place,
    pub span: Range<u64>,
}

/// Where an ELF file's section headers are, counted from the file's own start.
pub(crate) struct SectionTable {
    pub offset: u64,
    count: u64,
    names_index: u64,
    is_64_bit: bool,
}

/// A section whose name has not been read yet. Both fields are positions in the input.
pub(crate) struct Unnamed {
    pub name_at: u64,
    pub span: Range<u64>,
}

impl SectionTable {
    /// `None` if the file has been stripped of it.
    pub(crate) fn of_elf(head: &[u8], start: u64) -> Result<Option<Self>> {
        let is_64_bit = head.get(4) != Some(&1);
        let (offset, sizes_at) =
            if is_64_bit { (number(head, 40, 8), 58) } else { (number(head, 32, 4), 46) };
        if head.len() < sizes_at + 6 {
            return malformed("ELF header", start, CUT_SHORT);
        }
        let table = Self {
            offset,
            count: number(head, sizes_at + 2, 2),
            names_index: number(head, sizes_at + 4, 2),
            is_64_bit,
        };
        if offset != 0 && number(head, sizes_at, 2) != table.row_bytes() {
            return malformed("ELF header", start, "gives an impossible size for a section header");
        }
        Ok((offset != 0).then_some(table))
    }

    fn row_bytes(&self) -> u64 {
        if self.is_64_bit { 64 } else { 40 }
    }

    pub(crate) fn end(&self) -> u64 {
        self.offset.saturating_add(self.count * self.row_bytes())
    }
}

impl Reader<'_> {
    /// The sections that have contents, and where the table ends.
    pub(crate) fn elf_sections(
        &mut self,
        table: &SectionTable,
        file: &Range<u64>,
    ) -> Result<(Vec<Unnamed>, u64)> {
        const PROGRAM_DATA: u64 = 1;
        const IN_FIRST_ROW: u64 = 0xffff;
        let (word, start) =
            (if table.is_64_bit { 8 } else { 4 }, file.start.saturating_add(table.offset));
        let (mut count, mut names_index) = (table.count.max(1), table.names_index);
        let (mut sections, mut names_at, mut index) = (Vec::new(), None, 0);
        let end_of = |rows: u64| start.saturating_add(rows.saturating_mul(table.row_bytes()));
        while index < count {
            if end_of(count) > file.end {
                return malformed(TABLE, start, CUT_SHORT);
            }
            let row = self.exactly(TABLE, end_of(index), table.row_bytes() as usize)?;
            let (offset, size) = (
                file.start.saturating_add(number(row, 8 + 2 * word, word)),
                number(row, 8 + 3 * word, word),
            );
            // Numbers too large for the file's header are kept in the first row.
            if index == 0 && table.count == 0 {
                count = size;
                if count > MAX_SECTIONS {
                    return malformed(TABLE, start, "is past the limit of 1,048,576 sections");
                }
            }
            if index == 0 && names_index == IN_FIRST_ROW {
                names_index = number(row, 8 + 4 * word, 4);
            }
            if index == names_index {
                names_at = Some(offset);
            }
            // A split debug file keeps the section's size, but under another type and with no bytes.
            if number(row, 4, 4) == PROGRAM_DATA && size > 0 {
                sections.push(Unnamed {
                    name_at: number(row, 0, 4),
                    span: offset..offset.saturating_add(size),
                });
            }
            index += 1;
        }
        let Some(names_at) = names_at.filter(|at| *at < file.end) else {
            return malformed(TABLE, start, "has no table of names");
        };
        sections
            .iter_mut()
            .for_each(|section| section.name_at = section.name_at.saturating_add(names_at));
        Ok((sections, end_of(count)))
    }

    /// The sections with GPU code, and where the table ends. `header` is the COFF header's position.
    pub(crate) fn pe_sections(
        &mut self,
        header: u64,
        file: &Range<u64>,
    ) -> Result<(Vec<Section>, u64)> {
        const ROW_BYTES: u64 = 40;
        let fields = self.exactly("PE header", header, 20)?;
        let (count, start) = (number(fields, 2, 2), header + 20 + number(fields, 16, 2));
        let mut sections = Vec::new();
        for index in 0..count {
            let row = self.exactly(TABLE, start + index * ROW_BYTES, ROW_BYTES as usize)?;
            let (loaded_bytes, stored_bytes, offset) =
                (number(row, 8, 4), number(row, 16, 4), file.start + number(row, 20, 4));
            // The stored size is padded. Objects have no loaded size.
            let size =
                if loaded_bytes == 0 { stored_bytes } else { loaded_bytes.min(stored_bytes) };
            let named = SECTION_NAMES.iter().find(|(name, _)| row[..8] == name[..8] && size > 0);
            sections.extend(
                named.map(|(_, place)| Section { place: *place, span: offset..offset + size }),
            );
        }
        Ok((sections, start + count * ROW_BYTES))
    }
}

/// The position of the COFF header in a file that starts with `MZ`.
pub(crate) fn pe_header(head: &[u8]) -> Option<u64> {
    let signature = number(head, 0x3c, 4);
    head.get(signature as usize..)?.starts_with(b"PE\0\0").then_some(signature + 4)
}
