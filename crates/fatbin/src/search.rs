//! Two ways to find containers: read a section that holds nothing else, or search for their magic.

use std::collections::BTreeMap;
use std::ops::Range;

use memchr::memmem::Finder;

use crate::container::MAGIC;
use crate::sections::{SECTION, SECTION_NAMES};
use crate::{CodeSection, Container, Entry, Error, Reader, Result, TRUNCATED, code, malformed};

const CHUNK_BYTES: usize = 256 << 10;
/// Chunks overlap by more than the length of any pattern, so that no match is split.
const OVERLAP_BYTES: usize = 64;
/// Bounds the memory for errors, section names and cubins.
const MAX_HITS: usize = 4096;

/// What a search found, by offset.
#[derive(Default)]
pub(crate) struct Hits {
    pub(crate) containers: Vec<Container>,
    /// A magic number without a valid container. Outside the CUDA sections, that is coincidence.
    pub(crate) errors: Vec<(u64, Error)>,
    /// The CUDA sections' names, which a stream has passed by the time its section table arrives.
    pub(crate) section_names: BTreeMap<u64, CodeSection>,
    /// Cubins that are embedded without a container.
    cubins: BTreeMap<u64, Entry>,
}

impl Hits {
    pub(crate) fn into_containers(
        self,
        place: impl Fn(&Container) -> CodeSection,
    ) -> Vec<Container> {
        let bare = |(at, cubin)| Container::new(CodeSection::Elsewhere, vec![cubin], at..at);
        let placed = |container| Container { place: place(&container), ..container };
        self.cubins.into_iter().map(bare).chain(self.containers.into_iter().map(placed)).collect()
    }
}

impl Reader<'_> {
    /// Reads a run of containers with zeros between them.
    pub(crate) fn read_containers(&mut self, span: Range<u64>, place: CodeSection) -> Result<()> {
        let mut cursor = span.start;
        while cursor < span.end {
            match self.input.view(cursor, 1, 1)? {
                [] if span.end == u64::MAX => break,
                [] => return malformed(SECTION, span.start, TRUNCATED),
                view @ [0, ..] => {
                    cursor += view.iter().take_while(|byte| **byte == 0).count() as u64
                }
                _ => {
                    let container = self.read_container(&mut cursor, span.end)?;
                    self.listing.containers.push(Container { place, ..container });
                }
            }
        }
        Ok(())
    }

    pub(crate) fn search(&mut self, span: Range<u64>, hits: &mut Hits) -> Result<()> {
        let (magic, elf) = (Finder::new(&MAGIC), Finder::new(b"\x7fELF\x02\x01\x01"));
        let names = SECTION_NAMES.map(|(name, place)| (Finder::new(name), place));
        let mut cursor = span.start;
        while cursor < span.end {
            let chunk = self.input.view(cursor, 2 * OVERLAP_BYTES, CHUNK_BYTES)?;
            let chunk = &chunk[..(chunk.len() as u64).min(span.end - cursor) as usize];
            let next_container = magic.find(chunk);
            let before = &chunk[..next_container.unwrap_or(chunk.len())];
            for (name, place) in &names {
                let matches = name.find_iter(before).take(MAX_HITS - hits.section_names.len());
                hits.section_names.extend(matches.map(|at| (cursor + at as u64, *place)));
            }
            for at in elf.find_iter(before).take(MAX_HITS - hits.cubins.len()) {
                let cubin = chunk.get(at..at + OVERLAP_BYTES).and_then(code::cubin_header);
                hits.cubins.extend(cubin.map(|entry| (cursor + at as u64, entry)));
            }
            let Some(at) = next_container else {
                if chunk.len() < 2 * OVERLAP_BYTES {
                    break;
                }
                cursor += (chunk.len() - OVERLAP_BYTES) as u64;
                continue;
            };
            cursor += at as u64;
            let start = cursor;
            match self.read_container(&mut cursor, span.end) {
                Ok(container) => hits.containers.push(container),
                Err(error @ Error::Io(_)) => return Err(error),
                Err(error) if self.has_too_many_entries() => return Err(error),
                Err(error) if hits.errors.len() < MAX_HITS => hits.errors.push((start, error)),
                Err(_) => {}
            }
        }
        Ok(())
    }
}
