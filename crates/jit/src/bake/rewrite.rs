//! Writes a copy of a file in which some containers have more entries.
//!
//! Nothing in a linked file can grow in place. So each section with such a container is copied to a
//! new segment, and the wrappers (the CUDA runtime's pointers to containers) are pointed at the
//! copy. The old section stays, under another name, for any code that refers to it directly.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use gpuwhy_fatbin::SUPERSEDED_SECTION;
use gpuwhy_fatbin::write::{CONTAINER_HEADER_BYTES, container_header};
use object::LittleEndian as LE;
use object::elf::{PF_R, PF_W, PT_LOAD, PT_PHDR, SHF_WRITE};

use super::elf::{Elf, SEGMENT_HEADER_BYTES, Section, is_loaded, section_span};
use super::header_space::HeaderSpace;
use super::wrappers::{self, Wrapper};
use crate::Spool;

const PAGE_BYTES: u64 = 4096;

/// Maps a container's offset to its end, and to the spans of its new entries in the spool.
pub(super) type Additions = BTreeMap<u64, (u64, Vec<Range<u64>>)>;

pub(super) struct ElfRewriter {
    elf: Elf,
    wrappers: Vec<Wrapper>,
    space: HeaderSpace,
}

fn copy(mut from: &File, span: Range<u64>, mut to: &File) -> Result<()> {
    from.seek(SeekFrom::Start(span.start))?;
    let copied = io::copy(&mut from.take(span.end - span.start), &mut to)?;
    ensure!(copied == span.end - span.start, "the original changed while it was read");
    Ok(())
}

fn total_bytes(entries: &[Range<u64>]) -> u64 {
    entries.iter().map(|entry| entry.end - entry.start).sum()
}

/// Copies a run of containers, and inserts each one's new entries before its old ones.
pub(super) fn copy_containers(
    from: &File,
    span: Range<u64>,
    additions: &Additions,
    spool: &Spool,
    mut to: &File,
) -> Result<()> {
    let mut copied = span.start;
    for (&start, (end, entries)) in additions.range(span.clone()) {
        copy(from, copied..start, to)?;
        copied = start + CONTAINER_HEADER_BYTES;
        to.write_all(&container_header(end - copied + total_bytes(entries)))?;
        entries.iter().try_for_each(|entry| to.write_all(&spool.read(entry)?))?;
    }
    copy(from, copied..span.end, to)
}

impl ElfRewriter {
    /// An error says why the file cannot be baked.
    pub(super) fn new(file: &File) -> Result<Self> {
        let elf = Elf::read(file)?;
        Ok(Self { wrappers: wrappers::find(file, &elf)?, space: HeaderSpace::plan(&elf)?, elf })
    }

    pub(super) fn write(
        &self,
        from: &File,
        additions: &Additions,
        spool: &Spool,
        mut to: &File,
    ) -> Result<()> {
        let mut elf = self.elf.clone();
        copy(from, 0..elf.length, to)?;

        // The new segment comes after everything else, both in the file and in memory.
        let loads = || self.elf.segments_of(PT_LOAD);
        let alignment = loads().map(|load| load.p_align.get(LE)).fold(PAGE_BYTES, u64::max);
        let memory_ends = loads().map(|load| load.p_vaddr.get(LE) + load.p_memsz.get(LE));
        let base = elf.length.next_multiple_of(PAGE_BYTES);
        let base_address =
            memory_ends.max().unwrap_or(0).next_multiple_of(alignment) + base % alignment;
        let address_of = |offset: u64| base_address + (offset - base);

        // The sections that make way for its program header come first, and keep their alignment.
        let moved = &self.space.moved;
        let moved_to = base + moved.start % PAGE_BYTES;
        let (mut end, mut flags) = (moved_to + (moved.end - moved.start), PF_R);
        let superseded_name = elf.section_names.len() as u32;
        elf.section_names.extend(SUPERSEDED_SECTION);
        let growing_sections = additions.keys().filter_map(|at| self.elf.section_at(*at));
        for index in BTreeSet::from_iter(growing_sections) {
            let (old, mut new) = (elf.sections[index], elf.sections[index]);
            let offset = end.next_multiple_of(old.sh_addralign.get(LE).clamp(8, PAGE_BYTES));
            to.seek(SeekFrom::Start(offset))?;
            copy_containers(from, section_span(&old), additions, spool, to)?;
            end = to.stream_position()?;
            self.update_wrappers(&old, address_of(offset), additions, to)?;
            new.sh_offset.set(LE, offset);
            new.sh_addr.set(LE, address_of(offset));
            new.sh_size.set(LE, end - offset);
            elf.sections.push(new);
            elf.sections[index].sh_name.set(LE, superseded_name);
            if old.sh_flags.get(LE).contains(SHF_WRITE) {
                flags |= PF_W;
            }
        }
        self.space.apply(to, &mut elf, moved_to, address_of(moved_to))?;

        // `strip` expects a segment to begin with a section.
        let loaded = elf.sections.iter().filter(|section| is_loaded(section));
        let offsets = loaded.map(|section| section.sh_offset.get(LE));
        let start = offsets.filter(|offset| *offset >= base).min().unwrap_or(end);
        let last_load = elf.segments.iter().rposition(|segment| segment.p_type.get(LE) == PT_LOAD);
        let last_load = last_load.context("it has no segments")?;
        let mut new = elf.segments[last_load];
        new.p_flags.set(LE, flags);
        new.p_offset.set(LE, start);
        new.p_vaddr.set(LE, address_of(start));
        new.p_filesz.set(LE, end - start);
        new.p_align.set(LE, alignment);
        (new.p_paddr, new.p_memsz) = (new.p_vaddr, new.p_filesz);
        elf.segments.insert(last_load + 1, new);
        for table in elf.segments.iter_mut().filter(|segment| segment.p_type.get(LE) == PT_PHDR) {
            table.p_filesz.set(LE, table.p_filesz.get(LE) + SEGMENT_HEADER_BYTES);
            table.p_memsz.set(LE, table.p_memsz.get(LE) + SEGMENT_HEADER_BYTES);
        }
        Ok(elf.write_tables(to, end)?)
    }

    /// Redirects the wrappers that point into `old` to its copy at `address`.
    fn update_wrappers(
        &self,
        old: &Section,
        address: u64,
        additions: &Additions,
        file: &File,
    ) -> io::Result<()> {
        for Wrapper { target, stored_at } in &self.wrappers {
            let (start, offset) = (old.sh_offset.get(LE), target.wrapping_sub(old.sh_addr.get(LE)));
            if offset < old.sh_size.get(LE) {
                let earlier = additions.range(start..start + offset);
                let growth: u64 = earlier.map(|(_, (_, entries))| total_bytes(entries)).sum();
                let new_target = (address + offset + growth).to_le_bytes();
                stored_at.iter().try_for_each(|at| file.write_all_at(&new_target, *at))?;
            }
        }
        Ok(())
    }
}
