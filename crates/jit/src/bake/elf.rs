//! Reads and writes the header tables of a 64-bit ELF program or library.
//!
//! They are edited in place. `object::build` would lay out the whole file again, in memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::pod::{self, Pod};
use object::read::elf::FileHeader;
use object::{LittleEndian as LE, ReadCache};

pub(super) type Segment = ProgramHeader64<LE>;
pub(super) type Section = SectionHeader64<LE>;

pub(super) const SEGMENT_HEADER_BYTES: u64 = size_of::<Segment>() as u64;
/// Larger counts need ELF's extended numbering, which linked files do not use.
const MAX_HEADERS: u16 = 0xfe00;
/// The most that is read at once. Real tables stay under a tenth of this.
const MAX_TABLE_BYTES: u64 = 1 << 30;
/// Keeps every sum of addresses and sizes from overflowing.
const MAX_ADDRESS: u64 = 1 << 56;

#[derive(Clone)]
pub(super) struct Elf {
    pub(super) length: u64,
    pub(super) header: FileHeader64<LE>,
    /// The type of relocation that adds the load address.
    pub(super) relative_relocation: elf::RelocationType,
    pub(super) segments: Vec<Segment>,
    pub(super) sections: Vec<Section>,
    pub(super) section_names: Vec<u8>,
}

pub(super) fn read(file: &File, span: Range<u64>) -> Result<Vec<u8>> {
    let is_valid = span.start <= span.end && span.end <= file.metadata()?.len();
    ensure!(is_valid && span.end - span.start <= MAX_TABLE_BYTES, "it is truncated or damaged");
    let mut bytes = vec![0; (span.end - span.start) as usize];
    Ok(file.read_exact_at(&mut bytes, span.start).map(|()| bytes)?)
}

/// Yields each row of a table with its offset in the file.
pub(super) fn read_table<T: Pod>(
    file: &File,
    span: Range<u64>,
) -> Result<impl Iterator<Item = (u64, T)>> {
    let (start, bytes) = (span.start, read(file, span.clone())?);
    let row = move |at: u64| Some((at, *pod::from_bytes(&bytes[(at - start) as usize..]).ok()?.0));
    Ok(span.step_by(size_of::<T>()).map_while(row))
}

pub(super) fn segment_span(segment: &Segment) -> Range<u64> {
    segment.p_offset.get(LE)..segment.p_offset.get(LE) + segment.p_filesz.get(LE)
}

/// The section's bytes in the file.
pub(super) fn section_span(section: &Section) -> Range<u64> {
    let size = if section.sh_type.get(LE) == elf::SHT_NOBITS { 0 } else { section.sh_size.get(LE) };
    section.sh_offset.get(LE)..section.sh_offset.get(LE) + size
}

/// Whether the section has bytes in the file that are mapped into memory.
pub(super) fn is_loaded(section: &Section) -> bool {
    section.sh_flags.get(LE).contains(elf::SHF_ALLOC) && !section_span(section).is_empty()
}

impl Elf {
    /// An error says why the file cannot be baked.
    pub(super) fn read(file: &File) -> Result<Self> {
        const DAMAGED: &str = "its ELF headers are damaged";
        let (data, length) = (&ReadCache::new(file), file.metadata()?.len());
        ensure!(read(file, 0..4)? == elf::ELFMAG, "it is not for Linux");
        let header =
            *FileHeader64::<LE>::parse(data).ok().context("it is not a 64-bit ELF file")?;
        let relative_relocation = match header.e_machine(LE) {
            elf::EM_X86_64 => elf::R_X86_64_RELATIVE,
            elf::EM_AARCH64 => elf::R_AARCH64_RELATIVE,
            _ => bail!("it is neither for x86-64 nor for aarch64"),
        };
        ensure!(header.e_shoff(LE) != 0, "its section headers have been stripped");
        ensure!((1..MAX_HEADERS).contains(&header.e_shnum(LE)), "it has too many sections");
        ensure!(header.e_phnum(LE) < MAX_HEADERS && header.e_phoff(LE) < length, DAMAGED);
        let segments = header.program_headers(LE, data).ok().context(DAMAGED)?.to_vec();
        let sections = header.section_headers(LE, data).ok().context(DAMAGED)?.to_vec();
        let segment_fields = segments.iter().flat_map(|segment| {
            [segment.p_offset, segment.p_vaddr, segment.p_filesz, segment.p_memsz, segment.p_align]
        });
        let section_fields = sections.iter().flat_map(|section| {
            [section.sh_addr, section.sh_offset, section.sh_size, section.sh_addralign]
        });
        let mut fields = segment_fields.chain(section_fields);
        ensure!(fields.all(|field| field.get(LE) < MAX_ADDRESS), DAMAGED);

        let table_ends = [
            header.e_phoff(LE) + size_of_val(&*segments) as u64,
            header.e_shoff(LE) + size_of_val(&*sections) as u64,
        ];
        let spans = segments.iter().map(segment_span).chain(sections.iter().map(section_span));
        let ends = spans.filter(|span| !span.is_empty()).map(|span| span.end);
        let end = ends.chain(table_ends).max().unwrap_or(0);
        ensure!(end <= length, "it is truncated");
        let is_padding =
            length - end <= 1 << 16 && read(file, end..length)?.iter().all(|byte| *byte == 0);
        ensure!(is_padding, "data is appended to it, which the program may look for at its end");
        let names = sections.get(usize::from(header.e_shstrndx(LE).0));
        let names = names.filter(|names| !is_loaded(names)).context(DAMAGED)?;
        let section_names = read(file, section_span(names))?;
        Ok(Self { length, header, relative_relocation, segments, sections, section_names })
    }

    /// `name` includes its terminating NUL.
    pub(super) fn sections_named(&self, name: &[u8]) -> impl Iterator<Item = &Section> {
        self.sections.iter().filter(move |section| {
            let start = section.sh_name.get(LE) as usize;
            self.section_names.get(start..).is_some_and(|rest| rest.starts_with(name))
        })
    }

    pub(super) fn segments_of(&self, kind: elf::ProgramType) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(move |segment| segment.p_type.get(LE) == kind)
    }

    /// The index of the loaded section that holds this byte of the file.
    pub(super) fn section_at(&self, offset: u64) -> Option<usize> {
        let holds = |section| is_loaded(section) && section_span(section).contains(&offset);
        self.sections.iter().position(holds)
    }

    pub(super) fn address_of(&self, offset: u64) -> Option<u64> {
        let section = &self.sections[self.section_at(offset)?];
        Some(section.sh_addr.get(LE) + (offset - section.sh_offset.get(LE)))
    }

    /// Writes the program headers where they were, and the section names and headers at `end`.
    pub(super) fn write_tables(mut self, file: &File, end: u64) -> io::Result<()> {
        let names = &mut self.sections[usize::from(self.header.e_shstrndx(LE).0)];
        names.sh_offset.set(LE, end);
        names.sh_size.set(LE, self.section_names.len() as u64);
        self.header.e_shoff.set(LE, (end + names.sh_size.get(LE)).next_multiple_of(8));
        self.header.e_shnum.set(LE, self.sections.len() as u16);
        self.header.e_phnum.set(LE, self.segments.len() as u16);
        file.write_all_at(&self.section_names, end)?;
        file.write_all_at(pod::bytes_of_slice(&self.sections), self.header.e_shoff(LE))?;
        file.write_all_at(pod::bytes_of_slice(&self.segments), self.header.e_phoff(LE))?;
        file.write_all_at(pod::bytes_of(&self.header), 0)
    }
}
