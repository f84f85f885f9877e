//! Lists the GPU code in a host file: an executable, a shared library or an object.
//!
//! In a file on disk, the section table says where to read. In a stream that table usually comes
//! last, so the whole file is searched, and the hits are assigned to sections afterwards.

use std::ops::Range;

use object::elf::ELFMAG;

use crate::container::{BAD_MAGIC, CONTAINER};
use crate::search::Hits;
use crate::sections::{self, SECTION, SECTION_NAMES, Section, SectionTable};
use crate::{CodeSection, Container, Reader, Result, TRUNCATED, malformed};

/// Real padding between containers is a few hundred bytes at most.
const MAX_PADDING_BYTES: u64 = 4096;

impl Reader<'_> {
    pub(crate) fn read_host_file(&mut self, head: &[u8], file: Range<u64>) -> Result<()> {
        let (mut hits, first_new) = (Hits::default(), self.listing.containers.len());
        let Some(mut sections) = self.cuda_sections(head, &file, &mut hits)? else {
            // Without section headers, assume that the runtime registers every container.
            self.search(file, &mut hits)?;
            self.listing.containers.extend(hits.into_containers(|_| CodeSection::Loadable));
            return Ok(());
        };
        sections.sort_by_key(|section| section.span.start);
        if let Some(section) = sections.iter().find(|section| section.span.end > file.end) {
            return malformed(SECTION, section.span.start, TRUNCATED);
        }
        if let Some([_, next]) = sections.array_windows().find(|[a, b]| b.span.start < a.span.end) {
            return malformed(SECTION, next.span.start, "overlaps another");
        }
        if self.input.is_stream() {
            self.assign_to_sections(&sections, hits)?;
        } else {
            self.read_sections(&sections, file)?;
        }
        // An object that awaits its device link has only relocatable code, and cuobjdump lists it.
        if !sections.iter().any(|section| section.place == CodeSection::Loadable) {
            let added = self.listing.containers[first_new..].iter_mut();
            for container in added.filter(|container| container.place == CodeSection::Relocatable) {
                container.place = CodeSection::Loadable;
            }
        }
        Ok(())
    }

    /// Returns `None` if the file has no section table. A stream is searched into `hits` meanwhile.
    fn cuda_sections(
        &mut self,
        head: &[u8],
        file: &Range<u64>,
        hits: &mut Hits,
    ) -> Result<Option<Vec<Section>>> {
        let is_stream = self.input.is_stream();
        if !head.starts_with(&ELFMAG) {
            let header = file.start + sections::coff_header_offset(head).unwrap_or(0);
            let (sections, table_end) = self.pe_sections(header, file)?;
            if is_stream {
                self.search(table_end..file.end, hits)?;
            }
            return Ok(Some(sections));
        }
        let Some(table) = SectionTable::locate(head, file.start)? else { return Ok(None) };
        if is_stream {
            self.search(file.start..file.start.saturating_add(table.offset).min(file.end), hits)?;
        }
        let (all_sections, table_end) = self.elf_sections(&table, file)?;
        if is_stream {
            self.search(table_end..file.end, hits)?;
        }
        let mut sections = Vec::new();
        for (name_offset, span) in all_sections {
            let place = if is_stream {
                hits.section_names.get(&name_offset)
            } else {
                let name = self.input.view(name_offset, 16, 16)?;
                let cuda = SECTION_NAMES.iter().find(|(cuda, _)| name.starts_with(cuda));
                cuda.map(|(_, place)| place)
            };
            sections.extend(place.map(|&place| Section { place, span }));
        }
        Ok(Some(sections))
    }

    fn read_sections(&mut self, sections: &[Section], file: Range<u64>) -> Result<()> {
        for section in sections {
            self.read_containers(section.span.clone(), section.place)?;
        }
        self.listing.searched_everywhere &= self.everywhere;
        if self.everywhere {
            let (mut hits, mut gap_start) = (Hits::default(), file.start);
            for section in sections {
                self.search(gap_start..section.span.start, &mut hits)?;
                gap_start = section.span.end;
            }
            self.search(gap_start..file.end, &mut hits)?;
            self.listing.containers.extend(hits.into_containers(|_| CodeSection::Elsewhere));
        }
        Ok(())
    }

    fn assign_to_sections(&mut self, sections: &[Section], mut hits: Hits) -> Result<()> {
        let section_at = |offset| sections.iter().find(|section| section.span.contains(&offset));
        if let Some((_, error)) = hits.errors.drain(..).find(|(at, _)| section_at(*at).is_some()) {
            return Err(error);
        }
        // The bytes between containers are gone, but a large gap means an unrecognised container.
        for Section { span: section, .. } in sections {
            let spans = hits.containers.iter().map(|container| container.span.clone());
            let (mut covered, end) = (section.start, section.end..section.end);
            for span in spans.filter(|span| section.contains(&span.start)).chain([end]) {
                let has_no_container = (covered..span.start) == *section;
                if span.start.saturating_sub(covered) > MAX_PADDING_BYTES || has_no_container {
                    return malformed(CONTAINER, covered, BAD_MAGIC);
                }
                covered = span.end;
            }
        }
        let place = |container: &Container| {
            section_at(container.span.start).map_or(CodeSection::Elsewhere, |section| section.place)
        };
        self.listing.containers.extend(hits.into_containers(place));
        Ok(())
    }
}
