//! Makes room for one more program header, where the table is.
//!
//! A table at the end of the file would be simpler, but `strip` and kernels before 5.18 expect it at
//! the start. So what follows it gives way. The notes only slide a little, since a core dump takes
//! the build id from the first page, and a table of the loader's goes to the new segment.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use gpuwhy_fatbin::number;

use super::elf::{self, Elf, SEGMENT_BYTES, Section, section, segment};

/// The types of the sections that only the dynamic section leads to: strings, hashes, symbols and
/// versions. Then the tags that lead to them.
const TABLES: [u32; 7] = [3, 5, 11, 0x6fff_fff6, 0x6fff_fffd, 0x6fff_fffe, 0x6fff_ffff];
const TABLE_TAGS: [u64; 7] = [4, 5, 6, 0x6fff_fef5, 0x6fff_fff0, 0x6fff_fffc, 0x6fff_fffe];
const SYMBOL_BYTES: usize = 24;

/// Both spans are of the file, and either may be empty.
#[derive(Default)]
pub(crate) struct Room {
    sliding: Range<u64>,
    slide_bytes: u64,
    pub leaving: Range<u64>,
}

fn extent(sections: &[&Section]) -> Range<u64> {
    let ends = sections.first().zip(sections.last());
    ends.map_or(0..0, |(first, last)| first.offset..last.span().end)
}

impl Room {
    pub(crate) fn find(elf: &Elf) -> Result<Self> {
        const NO_ROOM: &str = "there is no room for another program header in it";
        let table_end = elf.segments_at + elf.segments.len() as u64 * SEGMENT_BYTES;
        let needed = table_end + SEGMENT_BYTES;
        let home = elf.of_kind(segment::LOAD).find(|load| load.span().contains(&elf.segments_at));
        let home = home.context(NO_ROOM)?.span();
        let is_after = |own: &&Section| !own.span().is_empty() && own.span().end > table_end;
        let mut after: Vec<&Section> = elf.sections.iter().filter(is_after).collect();
        after.sort_by_key(|own| own.offset);
        let start_of =
            |position: usize| after.get(position).map_or(home.end, |own| own.offset.min(home.end));
        if start_of(0) >= needed {
            return Ok(Self::default());
        }

        let is_inside = |own: &Section| {
            own.is_loaded() && own.offset >= table_end && own.span().end <= home.end
        };
        let is_note = |own: &Section| {
            own.kind == section::NOTE
                || elf.of_kind(segment::INTERPRETER).any(|path| path.offset == own.offset)
        };
        let count = |from: usize, is_it: &dyn Fn(&Section) -> bool| {
            from + after[from..].iter().take_while(|own| is_inside(own) && is_it(own)).count()
        };
        let notes = count(0, &is_note);
        let movable = count(notes, &|own| TABLES.contains(&own.kind));
        let sliding = extent(&after[..notes]);
        let alignment = after[..notes].iter().map(|own| own.alignment).fold(8, u64::max);
        let slide_bytes = (needed - start_of(0)).next_multiple_of(alignment);
        let enough = |end: u64| (notes..=movable).find(|next| start_of(*next) >= end);
        let room = match enough(needed.max(sliding.end + slide_bytes)) {
            Some(next) => Self { sliding, slide_bytes, leaving: extent(&after[notes..next]) },
            None => Self {
                leaving: extent(&after[..enough(needed).context(NO_ROOM)?]),
                ..Self::default()
            },
        };
        room.splits_no_segment(elf).then_some(room).context(NO_ROOM)
    }

    fn splits_no_segment(&self, elf: &Elf) -> bool {
        let others = elf.segments.iter().filter(|own| own.kind != segment::LOAD);
        others.map(|own| own.span()).all(|span| {
            [&self.sliding, &self.leaving].into_iter().all(|moved| {
                let overlaps = span.start < moved.end && moved.start < span.end;
                !overlaps || moved.start <= span.start && span.end <= moved.end
            })
        })
    }

    /// `offset` and `address` are where the leaving bytes go.
    pub(crate) fn make(&self, file: &File, elf: &mut Elf, offset: u64, address: u64) -> Result<()> {
        let address_of = |span: &Range<u64>| elf.address_of(span.start).unwrap_or(0);
        let (slid_from, left_from) = (address_of(&self.sliding), address_of(&self.leaving));
        let moves = [
            Move::new(&self.leaving, left_from, offset, address),
            Move::new(
                &self.sliding,
                slid_from,
                self.sliding.start + self.slide_bytes,
                slid_from + self.slide_bytes,
            ),
        ];
        // References first, since some of them are in what moves.
        moves.iter().try_for_each(|one| one.update_references(file, elf))?;
        let contents = moves.iter().map(|one| elf::read(file, one.span.clone()));
        for (one, bytes) in moves.iter().zip(contents.collect::<Result<Vec<_>>>()?) {
            file.write_all_at(&vec![0; bytes.len()], one.span.start)?;
            file.write_all_at(&bytes, one.to_offset)?;
            one.update_headers(elf);
        }
        Ok(())
    }
}

struct Move {
    span: Range<u64>,
    addresses: Range<u64>,
    to_offset: u64,
    to_address: u64,
}

impl Move {
    fn new(span: &Range<u64>, address: u64, to_offset: u64, to_address: u64) -> Self {
        let addresses = address..address + (span.end - span.start);
        Self { span: span.clone(), addresses, to_offset, to_address }
    }

    fn address(&self, old: u64) -> Option<u64> {
        self.addresses.contains(&old).then(|| old - self.addresses.start + self.to_address)
    }

    fn holds(&self, section: &Section) -> bool {
        section.flags & section::LOADED != 0 && self.span.contains(&section.offset)
    }

    fn update_references(&self, file: &File, elf: &Elf) -> Result<()> {
        let update = |table: Range<u64>, row_bytes: usize, applies: &dyn Fn(&[u8]) -> bool| {
            let rows = elf::read(file, table.clone())?;
            for (at, row) in table.step_by(row_bytes).zip(rows.chunks_exact(row_bytes)) {
                if let Some(new) = self.address(number(row, 8, 8)).filter(|_| applies(row)) {
                    elf::write_word(file, at + 8, new)?;
                }
            }
            anyhow::Ok(())
        };
        for dynamic in elf.of_kind(segment::DYNAMIC) {
            update(dynamic.span(), 16, &|row| TABLE_TAGS.contains(&number(row, 0, 8)))?;
        }
        let is_in_moved_section = |symbol: &[u8]| {
            elf.sections.get(number(symbol, 6, 2) as usize).is_some_and(|own| self.holds(own))
        };
        let has_symbols =
            |own: &&Section| [section::SYMBOLS, section::DYNAMIC_SYMBOLS].contains(&own.kind);
        let mut tables = elf.sections.iter().filter(has_symbols);
        tables.try_for_each(|table| update(table.span(), SYMBOL_BYTES, &is_in_moved_section))
    }

    fn update_headers(&self, elf: &mut Elf) {
        let place = |offset: u64| {
            let inside = offset - self.span.start;
            (self.to_offset + inside, self.to_address + inside)
        };
        for section in elf.sections.iter_mut().filter(|section| self.holds(section)) {
            (section.offset, section.address) = place(section.offset);
        }
        let others = elf.segments.iter_mut().filter(|own| own.kind != segment::LOAD);
        for segment in others.filter(|own| self.span.contains(&own.offset)) {
            (segment.offset, segment.address) = place(segment.offset);
            segment.physical = segment.address;
        }
    }
}
