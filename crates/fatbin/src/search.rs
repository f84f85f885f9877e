//! Two ways to find containers: walking a section that holds nothing else, and searching.

use std::collections::BTreeMap;
use std::ops::Range;

use memchr::memmem;

use crate::container::MAGIC;
use crate::layout::SECTION_NAMES;
use crate::{CUT_SHORT, Container, Entry, Error, Place, Reader, Result, code, malformed};

const SEARCH_BYTES: usize = 256 << 10;
/// Longer than anything that is searched for.
const OVERLAP_BYTES: usize = 64;
const MAX_REMEMBERED: usize = 4096;

/// What a search came across, before it is known which section each thing is in.
#[derive(Default)]
pub(crate) struct Sightings {
    pub containers: Vec<Container>,
    /// A container's magic number, with no sound container after it. Anywhere else that is chance.
    pub faults: Vec<(u64, Error)>,
    /// Where the sections' names stand. A stream has passed them by the time its table arrives.
    pub names: BTreeMap<u64, Place>,
    /// Cubins that lie in the data without a container.
    pub cubins: BTreeMap<u64, Entry>,
}

impl Sightings {
    pub(crate) fn bare_cubins(&self) -> Vec<Container> {
        self.cubins
            .iter()
            .map(|(at, entry)| Container::new(Place::Elsewhere, vec![*entry], *at..*at))
            .collect()
    }
}

impl Reader<'_> {
    pub(crate) fn walk(&mut self, span: Range<u64>, place: Place) -> Result<()> {
        let mut cursor = span.start;
        while cursor < span.end {
            let view = self.input.view(cursor, 1, 1)?;
            match view.iter().take_while(|byte| **byte == 0).count() {
                0 if view.is_empty() && span.end == u64::MAX => break,
                0 if view.is_empty() => {
                    return malformed("fat binary section", span.start, CUT_SHORT);
                }
                0 => {
                    let container = self.container(&mut cursor, span.end)?;
                    self.listing.containers.push(Container { place, ..container });
                }
                padding => cursor += padding as u64,
            }
        }
        Ok(())
    }

    pub(crate) fn search(&mut self, span: Range<u64>, found: &mut Sightings) -> Result<()> {
        let (magic, elf) =
            (memmem::Finder::new(&MAGIC), memmem::Finder::new(b"\x7fELF\x02\x01\x01"));
        let names = SECTION_NAMES.map(|(name, place)| (memmem::Finder::new(name), place));
        let mut cursor = span.start;
        while cursor < span.end {
            let view = self.input.view(cursor, 2 * OVERLAP_BYTES, SEARCH_BYTES)?;
            let view = &view[..(view.len() as u64).min(span.end - cursor) as usize];
            let hit = magic.find(view);
            for (name, place) in &names {
                let positions = name
                    .find_iter(&view[..hit.unwrap_or(view.len())])
                    .map(|at| (cursor + at as u64, *place));
                found
                    .names
                    .extend(positions.take(MAX_REMEMBERED.saturating_sub(found.names.len())));
            }
            for at in elf
                .find_iter(&view[..hit.unwrap_or(view.len())])
                .take(MAX_REMEMBERED.saturating_sub(found.cubins.len()))
            {
                let header = view.get(at..at + OVERLAP_BYTES).and_then(code::cubin_header);
                found.cubins.extend(header.map(|entry| (cursor + at as u64, entry)));
            }
            let Some(hit) = hit else {
                if view.len() < 2 * OVERLAP_BYTES {
                    break;
                }
                cursor += (view.len() - OVERLAP_BYTES) as u64;
                continue;
            };
            cursor += hit as u64;
            let start = cursor;
            match self.container(&mut cursor, span.end) {
                Ok(container) => found.containers.push(container),
                Err(error) if matches!(error, Error::Io(_)) || self.is_over_limit() => {
                    return Err(error);
                }
                Err(error) => found
                    .faults
                    .extend((found.faults.len() < MAX_REMEMBERED).then_some((start, error))),
            }
        }
        Ok(())
    }
}
