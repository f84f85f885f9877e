//! Reads the section tables of ELF and PE files, one header at a time so that it works on a stream.

use std::ops::Range;

use object::elf::{SHN_XINDEX, SHT_PROGBITS};

use crate::{CodeSection, Reader, Result, TRUNCATED, le_uint, malformed};

/// The names of the CUDA sections in ELF. PE truncates them to 8 bytes.
pub(crate) const SECTION_NAMES: [(&[u8], CodeSection); 3] = [
    (b".nv_fatbin\0", CodeSection::Loadable),
    (b"__nv_relfatbin\0", CodeSection::Relocatable),
    (SUPERSEDED_SECTION, CodeSection::Superseded),
];
/// The name that `gpuwhy bake` gives a section after it has made a larger copy.
pub const SUPERSEDED_SECTION: &[u8] = b".gpuwhy.unbaked\0";
pub(crate) const SECTION: &str = "fat binary section";
const TABLE: &str = "section header table";
/// An object with a section for each function can have hundreds of thousands.
const MAX_SECTIONS: u64 = 1 << 20;

pub(crate) struct Section {
    pub(crate) place: CodeSection,
    pub(crate) span: Range<u64>,
}

/// An ELF section whose name has not been read yet: the offset of that name, and its own span.
type UnnamedSection = (u64, Range<u64>);

/// What an ELF header says about the section header table.
pub(crate) struct SectionTable {
    /// From the start of the ELF file, which may be a member of an archive.
    pub(crate) offset: u64,
    count: u64,
    names_index: u64,
    /// 4 in a 32-bit file, and 8 in a 64-bit one.
    word_bytes: usize,
    header_bytes: u64,
}

impl SectionTable {
    /// Returns `None` if the table has been stripped.
    pub(crate) fn locate(head: &[u8], file_start: u64) -> Result<Option<Self>> {
        // The offsets are those of `e_shoff` and `e_shentsize`.
        let (word_bytes, header_bytes, offset_at, size_at) =
            if head.get(4) == Some(&1) { (4, 40, 32, 46) } else { (8, 64, 40, 58) };
        if head.len() < size_at + 6 {
            return malformed("ELF header", file_start, TRUNCATED);
        }
        let offset = le_uint(head, offset_at, word_bytes);
        let [size, count, names_index] = [0, 2, 4].map(|field| le_uint(head, size_at + field, 2));
        if offset != 0 && size != header_bytes {
            return malformed("ELF header", file_start, "gives an impossible section header size");
        }
        Ok((offset != 0).then_some(Self { offset, count, names_index, word_bytes, header_bytes }))
    }

    pub(crate) fn end(&self) -> u64 {
        self.offset.saturating_add(self.count * self.header_bytes)
    }
}

impl Reader<'_> {
    /// Returns the sections that have contents, and the end of the table.
    pub(crate) fn elf_sections(
        &mut self,
        table: &SectionTable,
        file: &Range<u64>,
    ) -> Result<(Vec<UnnamedSection>, u64)> {
        let (word, start) = (table.word_bytes, file.start.saturating_add(table.offset));
        let header_at = |index: u64| start.saturating_add(index * table.header_bytes);
        // A count or index that is too large for the ELF header is in the first section header.
        let first = self.read_exact(TABLE, start, table.header_bytes)?;
        let count = if table.count == 0 { le_uint(first, 8 + 3 * word, word) } else { table.count };
        let is_extended = table.names_index == SHN_XINDEX.0.into();
        let names_index =
            if is_extended { le_uint(first, 8 + 4 * word, 4) } else { table.names_index };
        if count > MAX_SECTIONS {
            return malformed(TABLE, start, "is past the limit of 1,048,576 sections");
        } else if header_at(count) > file.end {
            return malformed(TABLE, start, TRUNCATED);
        }
        let (mut sections, mut names_offset) = (Vec::new(), None);
        for index in 0..count {
            let header = self.read_exact(TABLE, header_at(index), table.header_bytes)?;
            let offset = file.start.saturating_add(le_uint(header, 8 + 2 * word, word));
            let size = le_uint(header, 8 + 3 * word, word);
            if index == names_index {
                names_offset = Some(offset);
            }
            // A split debug file keeps a section's size, but with another type and no contents.
            if le_uint(header, 4, 4) == SHT_PROGBITS.0.into() && size > 0 {
                sections.push((le_uint(header, 0, 4), offset..offset.saturating_add(size)));
            }
        }
        let Some(names_offset) = names_offset.filter(|offset| *offset < file.end) else {
            return malformed(TABLE, start, "has no table of names");
        };
        sections.iter_mut().for_each(|(name, _)| *name = name.saturating_add(names_offset));
        Ok((sections, header_at(count)))
    }

    /// Returns the CUDA sections, and the end of the table.
    pub(crate) fn pe_sections(
        &mut self,
        coff_header: u64,
        file: &Range<u64>,
    ) -> Result<(Vec<Section>, u64)> {
        const HEADER_BYTES: u64 = 40;
        let fields = self.read_exact("PE header", coff_header, 20)?;
        let (count, start) = (le_uint(fields, 2, 2), coff_header + 20 + le_uint(fields, 16, 2));
        let mut sections = Vec::new();
        for index in 0..count {
            let header = self.read_exact(TABLE, start + index * HEADER_BYTES, HEADER_BYTES)?;
            let [virtual_size, raw_size, offset] = [8, 16, 20].map(|at| le_uint(header, at, 4));
            // The raw size includes padding, and an object has no virtual size.
            let size = if virtual_size == 0 { raw_size } else { virtual_size.min(raw_size) };
            let span = file.start + offset..file.start + offset + size;
            let cuda = SECTION_NAMES.iter().find(|(name, _)| header[..8] == name[..8] && size > 0);
            sections.extend(cuda.map(|&(_, place)| Section { place, span }));
        }
        Ok((sections, start + count * HEADER_BYTES))
    }
}

/// Finds the COFF header of a file that starts with `MZ`.
pub(crate) fn coff_header_offset(head: &[u8]) -> Option<u64> {
    let signature = le_uint(head, 0x3c, 4);
    head.get(signature as usize..)?.starts_with(b"PE\0\0").then_some(signature + 4)
}
