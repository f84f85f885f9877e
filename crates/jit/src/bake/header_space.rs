//! Makes space for one more program header at the end of the existing table.
//!
//! A new table at the end of the file would be simpler, but `strip` and kernels before 5.18 expect
//! it at the start. So the sections after it make way. Notes only shift by a few bytes, since a
//! core dump takes the build id from the first page. The loader's tables move to the new segment.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use object::elf::*;
use object::{LittleEndian as LE, pod};

use super::elf::{self, Elf, SEGMENT_HEADER_BYTES, Section, is_loaded, section_span, segment_span};

/// The sections that only the dynamic segment refers to, and the tags by which it does.
const MOVABLE_TYPES: [SectionType; 7] = [
    SHT_STRTAB,
    SHT_HASH,
    SHT_DYNSYM,
    SHT_GNU_HASH,
    SHT_GNU_VERDEF,
    SHT_GNU_VERNEED,
    SHT_GNU_VERSYM,
];
const MOVABLE_TAGS: [DynamicTag; 7] =
    [DT_STRTAB, DT_HASH, DT_SYMTAB, DT_GNU_HASH, DT_VERDEF, DT_VERNEED, DT_VERSYM];

/// Both spans are file offsets, and either may be empty.
#[derive(Default)]
pub(super) struct HeaderSpace {
    shifted: Range<u64>,
    shift_bytes: u64,
    /// The sections that go to the new segment.
    pub(super) moved: Range<u64>,
}

fn extent(sections: &[&Section]) -> Range<u64> {
    let ends = sections.first().zip(sections.last());
    ends.map_or(0..0, |(first, last)| section_span(first).start..section_span(last).end)
}

impl HeaderSpace {
    pub(super) fn plan(elf: &Elf) -> Result<Self> {
        const NO_ROOM: &str = "there is no room for another program header in it";
        let table_start = elf.header.e_phoff.get(LE);
        let table_end = table_start + elf.segments.len() as u64 * SEGMENT_HEADER_BYTES;
        let new_table_end = table_end + SEGMENT_HEADER_BYTES;
        let mut loads = elf.segments_of(PT_LOAD).map(segment_span);
        let segment_end = loads.find(|span| span.contains(&table_start)).context(NO_ROOM)?.end;
        let mut following = Vec::from_iter(&elf.sections);
        following.retain(|section| {
            section_span(section).end > section_span(section).start.max(table_end)
        });
        following.sort_by_key(|section| section.sh_offset.get(LE));
        let start_of = |index: usize| {
            following.get(index).map_or(segment_end, |next| next.sh_offset.get(LE).min(segment_end))
        };
        if start_of(0) >= new_table_end {
            return Ok(Self::default());
        }

        // Count the notes that follow the table, and the loader's tables after them.
        let in_segment = following.iter().take_while(|section| {
            let span = section_span(section);
            is_loaded(section) && span.start >= table_end && span.end <= segment_end
        });
        let is_note = |section: &&&Section| {
            section.sh_type.get(LE) == SHT_NOTE
                || elf.segments_of(PT_INTERP).any(|path| path.p_offset == section.sh_offset)
        };
        let is_table = |section: &&&Section| MOVABLE_TYPES.contains(&section.sh_type.get(LE));
        let notes = in_segment.clone().take_while(is_note).count();
        let movable = notes + in_segment.skip(notes).take_while(is_table).count();

        let shifted = extent(&following[..notes]);
        let alignments = following[..notes].iter().map(|note| note.sh_addralign.get(LE));
        let shift_bytes =
            (new_table_end - start_of(0)).next_multiple_of(alignments.fold(8, u64::max));
        let first_to_stay =
            |free_to: u64| (notes..=movable).find(|next| start_of(*next) >= free_to);
        let space = match first_to_stay(new_table_end.max(shifted.end + shift_bytes)) {
            Some(stays) => Self { shifted, shift_bytes, moved: extent(&following[notes..stays]) },
            // The notes cannot be shifted, so they move too.
            None => {
                let stays = first_to_stay(new_table_end).context(NO_ROOM)?;
                Self { moved: extent(&following[..stays]), ..Self::default() }
            }
        };
        space.splits_no_segment(elf).then_some(space).context(NO_ROOM)
    }

    fn splits_no_segment(&self, elf: &Elf) -> bool {
        let others = elf.segments.iter().filter(|segment| segment.p_type.get(LE) != PT_LOAD);
        others.map(segment_span).all(|span| {
            [&self.shifted, &self.moved].into_iter().all(|moved| {
                let overlaps = span.start < moved.end && moved.start < span.end;
                !overlaps || moved.start <= span.start && span.end <= moved.end
            })
        })
    }

    /// `offset` and `address` are where the moved sections go.
    pub(super) fn apply(
        &self,
        file: &File,
        elf: &mut Elf,
        offset: u64,
        address: u64,
    ) -> Result<()> {
        let move_to = |span: &Range<u64>, (new_offset, new_address)| {
            let address = elf.address_of(span.start).unwrap_or(0);
            Move { span: span.clone(), address, new_offset, new_address }
        };
        let shifted_address = elf.address_of(self.shifted.start).unwrap_or(0) + self.shift_bytes;
        let shifted_to = (self.shifted.start + self.shift_bytes, shifted_address);
        let moves = [move_to(&self.moved, (offset, address)), move_to(&self.shifted, shifted_to)];
        // References are updated first, since some of them are inside the sections that move.
        moves.iter().try_for_each(|step| step.update_references(file, elf))?;
        // The shifted notes overwrite the moved sections, so this order matters.
        for step in &moves {
            let bytes = elf::read(file, step.span.clone())?;
            file.write_all_at(&vec![0; bytes.len()], step.span.start)?;
            file.write_all_at(&bytes, step.new_offset)?;
            step.update_headers(elf);
        }
        Ok(())
    }
}

/// Moves a run of sections, in the file and in memory.
struct Move {
    span: Range<u64>,
    address: u64,
    new_offset: u64,
    new_address: u64,
}

impl Move {
    fn contains(&self, section: &Section) -> bool {
        section.sh_flags.get(LE).contains(SHF_ALLOC)
            && self.span.contains(&section.sh_offset.get(LE))
    }

    /// The new value of an address, if it is in the moved range.
    fn translate(&self, address: u64) -> Option<u64> {
        let offset = address.checked_sub(self.address)?;
        (offset < self.span.end - self.span.start).then(|| self.new_address + offset)
    }

    /// Updates the dynamic segment and the symbol tables.
    fn update_references(&self, file: &File, elf: &Elf) -> Result<()> {
        for table in elf.segments_of(PT_DYNAMIC) {
            for (at, mut entry) in elf::read_table::<Dyn64<LE>>(file, segment_span(table))? {
                let is_table = MOVABLE_TAGS.contains(&entry.d_tag.get(LE));
                if is_table && let Some(address) = self.translate(entry.d_val.get(LE)) {
                    entry.d_val.set(LE, address);
                    file.write_all_at(pod::bytes_of(&entry), at)?;
                }
            }
        }
        let has_symbols =
            |table: &&Section| matches!(table.sh_type.get(LE), SHT_SYMTAB | SHT_DYNSYM);
        for table in elf.sections.iter().filter(has_symbols) {
            for (at, mut symbol) in elf::read_table::<Sym64<LE>>(file, section_span(table))? {
                let section = elf.sections.get(usize::from(symbol.st_shndx.get(LE).0));
                let moves = section.is_some_and(|section| self.contains(section));
                if moves && let Some(address) = self.translate(symbol.st_value.get(LE)) {
                    symbol.st_value.set(LE, address);
                    file.write_all_at(pod::bytes_of(&symbol), at)?;
                }
            }
        }
        Ok(())
    }

    fn update_headers(&self, elf: &mut Elf) {
        let update = |offset: &mut object::U64<LE>, address: &mut object::U64<LE>| {
            let inside = offset.get(LE) - self.span.start;
            offset.set(LE, self.new_offset + inside);
            address.set(LE, self.new_address + inside);
        };
        for section in elf.sections.iter_mut().filter(|section| self.contains(section)) {
            update(&mut section.sh_offset, &mut section.sh_addr);
        }
        let others = elf.segments.iter_mut().filter(|segment| segment.p_type.get(LE) != PT_LOAD);
        for segment in others.filter(|segment| self.span.contains(&segment.p_offset.get(LE))) {
            update(&mut segment.p_offset, &mut segment.p_vaddr);
            segment.p_paddr = segment.p_vaddr;
        }
    }
}
