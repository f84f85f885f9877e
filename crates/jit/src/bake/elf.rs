//! The tables of a 64-bit ELF program or library, as far as baking changes them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use gpuwhy_fatbin::number;

pub(crate) const SEGMENT_BYTES: u64 = 56;
const SECTION_BYTES: u64 = 64;
/// Larger numbers need the extended forms, which linked files do not use.
const MAX_SECTIONS: u64 = 0xfe00;
/// The largest table that is read at once. Real ones stay under a tenth of this.
const MAX_TABLE_BYTES: u64 = 1 << 30;
/// Keeps every sum of addresses and sizes from overflowing.
const MAX_ADDRESS: u64 = 1 << 56;

pub(crate) mod segment {
    pub(crate) const LOAD: u32 = 1;
    pub(crate) const DYNAMIC: u32 = 2;
    pub(crate) const INTERPRETER: u32 = 3;
    pub(crate) const HEADERS: u32 = 6;
    pub(crate) const READABLE: u32 = 4;
    pub(crate) const WRITABLE: u32 = 2;
}

pub(crate) mod section {
    pub(crate) const SYMBOLS: u32 = 2;
    pub(crate) const RELOCATIONS: u32 = 4;
    pub(crate) const NOTE: u32 = 7;
    pub(super) const NO_BITS: u32 = 8;
    pub(crate) const DYNAMIC_SYMBOLS: u32 = 11;
    pub(crate) const WRITABLE: u64 = 1;
    pub(crate) const LOADED: u64 = 2;
}

#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub kind: u32,
    pub flags: u32,
    pub offset: u64,
    pub address: u64,
    pub physical: u64,
    pub file_bytes: u64,
    pub memory_bytes: u64,
    pub alignment: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Section {
    pub name: u32,
    pub kind: u32,
    pub flags: u64,
    pub address: u64,
    pub offset: u64,
    pub bytes: u64,
    pub link_and_info: u64,
    pub alignment: u64,
    pub row_bytes: u64,
}

#[derive(Clone)]
pub(crate) struct Elf {
    pub length: u64,
    /// The type of relocation that adds the load address.
    pub relative_relocation: u64,
    pub segments_at: u64,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
    pub names_index: usize,
    pub names: Vec<u8>,
}

pub(crate) fn read(file: &File, span: Range<u64>) -> Result<Vec<u8>> {
    const CUT_SHORT: &str = "it is cut short or damaged";
    let is_there = span.start <= span.end && span.end <= file.metadata()?.len();
    ensure!(is_there && span.end - span.start <= MAX_TABLE_BYTES, CUT_SHORT);
    let mut bytes = vec![0; (span.end - span.start) as usize];
    file.read_exact_at(&mut bytes, span.start).context(CUT_SHORT)?;
    Ok(bytes)
}

pub(crate) fn write_word(file: &File, offset: u64, value: u64) -> io::Result<()> {
    file.write_all_at(&value.to_le_bytes(), offset)
}

fn words<const N: usize>(row: &[u8]) -> [u64; N] {
    std::array::from_fn(|position| number(row, 8 * position, 8))
}

impl Segment {
    fn parse(row: &[u8]) -> Self {
        let [both, offset, address, physical, file_bytes, memory_bytes, alignment] = words(row);
        let (kind, flags) = (both as u32, (both >> 32) as u32);
        Self { kind, flags, offset, address, physical, file_bytes, memory_bytes, alignment }
    }

    fn words(&self) -> [u64; 7] {
        let Self { offset, address, physical, file_bytes, memory_bytes, alignment, .. } = *self;
        let both = u64::from(self.kind) | u64::from(self.flags) << 32;
        [both, offset, address, physical, file_bytes, memory_bytes, alignment]
    }

    pub(crate) fn span(&self) -> Range<u64> {
        self.offset..self.offset + self.file_bytes
    }
}

impl Section {
    fn parse(row: &[u8]) -> Self {
        let [both, flags, address, offset, bytes, link_and_info, alignment, row_bytes] = words(row);
        let (name, kind) = (both as u32, (both >> 32) as u32);
        Self { name, kind, flags, address, offset, bytes, link_and_info, alignment, row_bytes }
    }

    fn words(&self) -> [u64; 8] {
        let Self { flags, address, offset, bytes, link_and_info, alignment, row_bytes, .. } = *self;
        let both = u64::from(self.name) | u64::from(self.kind) << 32;
        [both, flags, address, offset, bytes, link_and_info, alignment, row_bytes]
    }

    /// Its bytes in the file.
    pub(crate) fn span(&self) -> Range<u64> {
        self.offset..self.offset + if self.kind == section::NO_BITS { 0 } else { self.bytes }
    }

    pub(crate) fn is_loaded(&self) -> bool {
        self.flags & section::LOADED != 0 && !self.span().is_empty()
    }
}

impl Elf {
    /// The error says why the file cannot be baked.
    pub(crate) fn read(file: &File) -> Result<Self> {
        const DAMAGED: &str = "its ELF headers are damaged";
        let (header, length) = (read(file, 0..64)?, file.metadata()?.len());
        ensure!(header.starts_with(b"\x7fELF"), "it is not for Linux");
        let relative_relocation = match (header[4], number(&header, 18, 2)) {
            (2, 62) => 8,
            (2, 183) => 1027,
            _ => bail!("it is neither for x86-64 nor for aarch64"),
        };
        let [segments_at, sections_at] = [32, 40].map(|at| number(&header, at, 8));
        let [segment_bytes, segments, section_bytes, sections, names_index] =
            [54, 56, 58, 60, 62].map(|at| number(&header, at, 2));
        ensure!(sections_at != 0, "its section headers have been stripped");
        ensure!((1..MAX_SECTIONS).contains(&sections), "it has too many sections");
        ensure!((segment_bytes, section_bytes) == (SEGMENT_BYTES, SECTION_BYTES), DAMAGED);
        ensure!(segments < MAX_SECTIONS && segments_at.max(sections_at) < length, DAMAGED);
        let tables = [
            segments_at..segments_at + segments * SEGMENT_BYTES,
            sections_at..sections_at + sections * SECTION_BYTES,
        ];
        let segments: Vec<_> = read(file, tables[0].clone())?
            .chunks(SEGMENT_BYTES as usize)
            .map(Segment::parse)
            .collect();
        let sections: Vec<_> = read(file, tables[1].clone())?
            .chunks(SECTION_BYTES as usize)
            .map(Section::parse)
            .collect();
        let sizes = segments.iter().flat_map(|own| own.words().into_iter().skip(1));
        let more =
            sections.iter().flat_map(|own| [own.address, own.offset, own.bytes, own.alignment]);
        ensure!(sizes.chain(more).all(|size| size < MAX_ADDRESS), DAMAGED);

        let spans = segments.iter().map(Segment::span).chain(sections.iter().map(Section::span));
        let ends = spans.chain(tables).filter(|span| !span.is_empty()).map(|span| span.end);
        let end = ends.max().unwrap_or(0);
        ensure!(end <= length, "it is cut short");
        let is_padding =
            length - end <= 1 << 16 && read(file, end..length)?.iter().all(|byte| *byte == 0);
        ensure!(is_padding, "data is appended to it, which the program may look for at its end");
        let names_index = names_index as usize;
        let names =
            sections.get(names_index).filter(|names| !names.is_loaded()).context(DAMAGED)?;
        let names = read(file, names.span())?;
        Ok(Self {
            length,
            relative_relocation,
            segments_at,
            segments,
            sections,
            names_index,
            names,
        })
    }

    pub(crate) fn named<'a>(&'a self, name: &'a [u8]) -> impl Iterator<Item = &'a Section> {
        let is_named = move |section: &&Section| {
            self.names.get(section.name as usize..).is_some_and(|own| own.starts_with(name))
        };
        self.sections.iter().filter(is_named)
    }

    pub(crate) fn of_kind(&self, kind: u32) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(move |segment| segment.kind == kind)
    }

    /// The position of the loaded section that holds this byte of the file.
    pub(crate) fn section_at(&self, offset: u64) -> Option<usize> {
        self.sections.iter().position(|own| own.is_loaded() && own.span().contains(&offset))
    }

    pub(crate) fn address_of(&self, offset: u64) -> Option<u64> {
        let section = &self.sections[self.section_at(offset)?];
        Some(section.address + (offset - section.offset))
    }

    /// Writes the segments' table where it was, and the names and the sections' table from `end`.
    pub(crate) fn write_tables(&mut self, file: &File, end: u64) -> io::Result<()> {
        let names = &mut self.sections[self.names_index];
        (names.offset, names.bytes) = (end, self.names.len() as u64);
        let sections_at = (end + names.bytes).next_multiple_of(8);
        let segments = self.segments.iter().flat_map(Segment::words).flat_map(u64::to_le_bytes);
        let sections = self.sections.iter().flat_map(Section::words).flat_map(u64::to_le_bytes);
        file.write_all_at(&self.names, end)?;
        file.write_all_at(&sections.collect::<Vec<_>>(), sections_at)?;
        file.write_all_at(&segments.collect::<Vec<_>>(), self.segments_at)?;
        write_word(file, 40, sections_at)?;
        file.write_all_at(&(self.segments.len() as u16).to_le_bytes(), 56)?;
        file.write_all_at(&(self.sections.len() as u16).to_le_bytes(), 60)
    }
}
