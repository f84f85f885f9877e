//! Writes a copy of a file in which some containers have more entries.
//!
//! Nothing in a linked file can grow in place. So each section with such a container is copied to a
//! new segment, and the wrappers are pointed at the copy. The old bytes stay, under another name,
//! for any code that refers to them directly.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use anyhow::{Context, Result};
use gpuwhy_fatbin::SUPERSEDED_SECTION;
use gpuwhy_fatbin::write::{CONTAINER_HEADER_BYTES, container_header};

use super::elf::{self, Elf, SEGMENT_BYTES, Section, Segment, section, segment};
use super::room::Room;
use super::wrappers::{self, Wrapper};
use crate::Spool;

const PAGE_BYTES: u64 = 4096;

/// By the offset of a container: its end, and its new entries in the spool.
pub(crate) type Additions = BTreeMap<u64, (u64, Vec<Range<u64>>)>;

/// An ELF file that can be baked.
pub(crate) struct Host {
    pub elf: Elf,
    wrappers: Vec<Wrapper>,
    room: Room,
}

fn copy(mut from: &File, span: Range<u64>, to: &mut impl Write) -> io::Result<()> {
    from.seek(SeekFrom::Start(span.start))?;
    match io::copy(&mut from.take(span.end - span.start), to)? == span.end - span.start {
        true => Ok(()),
        false => Err(io::Error::other("the original changed while it was read")),
    }
}

fn added_bytes(entries: &[Range<u64>]) -> u64 {
    entries.iter().map(|entry| entry.end - entry.start).sum()
}

/// Copies a stretch of containers. New entries go first, and all else stays as it is.
pub(crate) fn write_containers(
    from: &File,
    span: Range<u64>,
    additions: &Additions,
    spool: &Spool,
    mut to: &File,
) -> io::Result<()> {
    let mut copied = span.start;
    for (&start, (end, entries)) in additions.range(span.clone()) {
        copy(from, copied..start, &mut to)?;
        copied = start + CONTAINER_HEADER_BYTES;
        to.write_all(&container_header(end - copied + added_bytes(entries)))?;
        entries.iter().try_for_each(|entry| to.write_all(&spool.read(entry)?))?;
    }
    copy(from, copied..span.end, &mut to)
}

impl Host {
    /// The error says why the file cannot be baked.
    pub(crate) fn read(file: &File) -> Result<Self> {
        let elf = Elf::read(file)?;
        Ok(Self { wrappers: wrappers::find(file, &elf)?, room: Room::find(&elf)?, elf })
    }

    pub(crate) fn write(
        &self,
        from: &File,
        additions: &Additions,
        spool: &Spool,
        mut to: &File,
    ) -> Result<()> {
        let mut elf = self.elf.clone();
        copy(from, 0..elf.length, &mut to)?;
        let mut new = self.new_segment()?;
        let address_of = |offset: u64| new.address + (offset - new.offset);
        // What gives way to the new header keeps its alignment.
        let leaving = &self.room.leaving;
        let leaving_at = new.offset + leaving.start % PAGE_BYTES;
        let mut end = leaving_at + (leaving.end - leaving.start);

        let superseded = elf.names.len() as u32;
        elf.names.extend(SUPERSEDED_SECTION);
        let grown: BTreeSet<usize> =
            additions.keys().filter_map(|at| elf.section_at(*at)).collect();
        for &position in &grown {
            let old = elf.sections[position];
            let offset = end.next_multiple_of(old.alignment.clamp(8, PAGE_BYTES));
            to.seek(SeekFrom::Start(offset))?;
            write_containers(from, old.span(), additions, spool, to)?;
            end = to.stream_position()?;
            let copy = Section { offset, address: address_of(offset), bytes: end - offset, ..old };
            self.repoint(&old, &copy, additions, to)?;
            elf.sections[position].name = superseded;
            elf.sections.push(copy);
        }
        self.room.make(to, &mut elf, leaving_at, address_of(leaving_at))?;

        // `strip` wants a segment to begin with a section.
        let is_new = |own: &&Section| own.is_loaded() && own.offset >= new.offset;
        let start = elf.sections.iter().filter(is_new).map(|own| own.offset).min().unwrap_or(end);
        let address = address_of(start);
        (new.offset, new.address, new.physical) = (start, address, address);
        (new.file_bytes, new.memory_bytes) = (end - start, end - start);
        if grown.iter().any(|position| elf.sections[*position].flags & section::WRITABLE != 0) {
            new.flags |= segment::WRITABLE;
        }
        for table in elf.segments.iter_mut().filter(|own| own.kind == segment::HEADERS) {
            table.file_bytes += SEGMENT_BYTES;
            table.memory_bytes += SEGMENT_BYTES;
        }
        let last = elf.segments.iter().rposition(|own| own.kind == segment::LOAD);
        elf.segments.insert(last.map_or(0, |last| last + 1), new);
        Ok(elf.write_tables(to, end)?)
    }

    /// An empty one, after all that is in the file and in memory.
    fn new_segment(&self) -> Result<Segment> {
        let loads = || self.elf.of_kind(segment::LOAD);
        let alignment = loads().map(|load| load.alignment).fold(PAGE_BYTES, u64::max);
        let top = loads()
            .map(|load| load.address + load.memory_bytes)
            .max()
            .context("it has no segments")?;
        let offset = self.elf.length.next_multiple_of(PAGE_BYTES);
        let address = top.next_multiple_of(alignment) + offset % alignment;
        let (kind, flags) = (segment::LOAD, segment::READABLE);
        Ok(Segment {
            kind,
            flags,
            offset,
            address,
            physical: address,
            file_bytes: 0,
            memory_bytes: 0,
            alignment,
        })
    }

    fn repoint(
        &self,
        old: &Section,
        copy: &Section,
        additions: &Additions,
        file: &File,
    ) -> io::Result<()> {
        for wrapper in &self.wrappers {
            let inside = wrapper.target.wrapping_sub(old.address);
            if inside < old.bytes {
                let earlier = additions.range(old.offset..old.offset + inside);
                let growth: u64 = earlier.map(|(_, (_, entries))| added_bytes(entries)).sum();
                let address = copy.address + inside + growth;
                wrapper.stored_at.iter().try_for_each(|at| elf::write_word(file, *at, address))?;
            }
        }
        Ok(())
    }
}
