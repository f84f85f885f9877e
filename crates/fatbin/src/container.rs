//! A container's header, and the headers of its entries.

use std::ops::Range;

use crate::code::{self, Compression};
use crate::{Container, Entry, Kind, Place, Reader, Result, malformed, number};

/// The magic number, version 1, and a header of 16 bytes.
pub(crate) const MAGIC: [u8; 8] = [0x50, 0xed, 0x55, 0xba, 1, 0, 16, 0];
pub(crate) const HEADER_BYTES: u64 = 16;
pub(crate) const ENTRY_BYTES: usize = 64;
/// Early toolkits end the header after its flags.
const MIN_ENTRY_BYTES: u64 = 48;
const GROUP: u64 = 0x100;
pub(crate) const DEBUG_FLAG: u64 = 2;
pub(crate) const SUFFIX_FLAGS: [(u64, char); 2] = [(0x10_0000, 'a'), (0x20_0000, 'f')];

/// cuFFT, with the most so far, has 24,000.
const MAX_ENTRIES: usize = 500_000;
/// The largest real entry has 134 MB.
pub(crate) const MAX_CODE_BYTES: u64 = 2 << 30;
const MAX_GROUP_HEADER_BYTES: u64 = 4 << 20;
/// Code without kernels has been seen at up to 10 kB. Anything this small is opened to find out.
const SMALL_CODE_BYTES: u64 = 32 << 10;
/// A thorough listing reads the kernels' names of a file's first entries, whatever their size. A
/// library with more is built for many GPUs on purpose.
const NAMED_ENTRIES: usize = 64;
/// Larger entries are never decompressed.
pub(crate) const MAX_OPENED_BYTES: u64 = 16 << 20;

const CONTAINER: &str = "fat binary header";
pub(crate) const ENTRY: &str = "fat binary entry";
const GROUP_TABLE: &str = "fat binary group";

fn entry(header: &[u8], bytes: u64) -> Entry {
    let flags = number(header, 40, 8);
    Entry {
        kind: match number(header, 0, 2) {
            1 => Kind::Ptx,
            2 | 4 => Kind::Cubin,
            8 => Kind::LinkTime,
            _ => Kind::Unknown,
        },
        arch: number(header, 28, 4) as u32,
        suffix: SUFFIX_FLAGS
            .into_iter()
            .find(|(bit, _)| flags & bit != 0)
            .map(|(_, suffix)| suffix),
        version: (number(header, 26, 2) as u16, number(header, 24, 2) as u16),
        bytes,
    }
}

/// A piece of code in a stored entry's payload.
pub(crate) struct Member {
    pub entry: Entry,
    pub position: u64,
    /// Where its own header is in the stored entry's.
    pub header_at: usize,
}

/// What an entry's header says of its payload.
pub(crate) struct Stored {
    pub compression: Compression,
    pub packed_bytes: u64,
    pub bytes: u64,
    /// Several, if they were compressed together.
    pub members: Vec<Member>,
}

impl Stored {
    pub(crate) fn of(header: &[u8], start: u64) -> Result<Self> {
        let (compression, stored_bytes) =
            (Compression::of_flags(number(header, 40, 8)), number(header, 8, 8));
        let (packed_bytes, bytes) =
            match (compression, number(header, 16, 4), number(header, 56, 8)) {
                (Compression::None, ..) | (_, _, 0) => (stored_bytes, stored_bytes),
                (_, packed, unpacked) => (packed.min(stored_bytes), unpacked),
            };
        let members = match number(header, 0, 2) {
            GROUP => members(header),
            _ => Some(vec![Member { entry: entry(header, bytes), position: 0, header_at: 0 }]),
        };
        let Some(members) = members else {
            return malformed(GROUP_TABLE, start, "has a table that does not fit its header");
        };
        if members.iter().any(|member| member.entry.bytes > MAX_CODE_BYTES) {
            return malformed(ENTRY, start, "claims more code than the limit of 2 GiB");
        }
        let entries = members.iter().map(|member| &member.entry);
        if entries.filter(|entry| entry.is_code()).any(|entry| !(10..1000).contains(&entry.arch)) {
            return malformed(ENTRY, start, "names an impossible architecture");
        }
        Ok(Self { compression, packed_bytes, bytes, members })
    }
}

fn members(header: &[u8]) -> Option<Vec<Member>> {
    let table_at = number(header, 20, 4) as usize;
    let table = header.get(table_at..)?;
    let mut rest = table.get(8..number(table, 4, 4) as usize)?;
    let (mut members, end) = (Vec::new(), table_at + 8 + rest.len());
    for _ in 0..number(table, 0, 4) {
        rest.get(..ENTRY_BYTES)?;
        let (position, header_at) = (number(rest, 4, 4), end - rest.len());
        members.push(Member { entry: entry(rest, number(rest, 8, 8)), position, header_at });
        // A member header's length is not stored: it ends after its name or its options.
        let end_of_text = |at: usize| {
            if number(rest, at, 4) == 0 {
                0
            } else {
                number(rest, at, 4) + number(rest, at + 4, 4) + 1
            }
        };
        let record = number(rest, 20, 4);
        let options = if record == 0 { 0 } else { end_of_text(record as usize).max(record + 8) };
        let length = options.max(end_of_text(32)).max(ENTRY_BYTES as u64).next_multiple_of(8);
        rest = rest.get(length as usize..).unwrap_or_default();
    }
    Some(members)
}

impl Reader<'_> {
    /// Reads the container at `*cursor`, which must end by `limit`. Whether or not that works, the
    /// cursor is left where reading can go on.
    pub(crate) fn container(&mut self, cursor: &mut u64, limit: u64) -> Result<Container> {
        let start = *cursor;
        *cursor += 1;
        let header = self.exactly(CONTAINER, start, HEADER_BYTES as usize)?;
        if !header.starts_with(&MAGIC) {
            return malformed(CONTAINER, start, "has no magic number that gpuwhy knows");
        }
        let Some(end) =
            (start + HEADER_BYTES).checked_add(number(header, 8, 8)).filter(|end| *end <= limit)
        else {
            return malformed(
                CONTAINER,
                start,
                "gives a size beyond the end of its section or file",
            );
        };
        *cursor = start + HEADER_BYTES;
        let mut container = Container::new(Place::Loadable, Vec::new(), start..end);
        self.kept_entries.clear();
        let mut has_kernels = None;
        while *cursor < end {
            self.entry(cursor, end, &mut container, &mut has_kernels)?;
        }
        self.count(start, 1)?;
        self.exactly(CONTAINER, end - 1, 1)
            .map(drop)
            .or_else(|_| malformed(CONTAINER, start, crate::CUT_SHORT))?;
        container.is_empty = container.entries.is_empty() || has_kernels == Some(false);
        container.kept = self.hand_over(&container)?;
        Ok(container)
    }

    fn count(&mut self, offset: u64, more: usize) -> Result<()> {
        self.entries += more;
        if self.is_over_limit() {
            malformed(ENTRY, offset, "is past the limit of 500,000 for a file")
        } else {
            Ok(())
        }
    }

    pub(crate) fn is_over_limit(&self) -> bool {
        self.entries > MAX_ENTRIES
    }

    fn entry(
        &mut self,
        cursor: &mut u64,
        end: u64,
        container: &mut Container,
        has_kernels: &mut Option<bool>,
    ) -> Result<()> {
        let start = *cursor;
        let fixed = self.exactly(ENTRY, start, MIN_ENTRY_BYTES as usize)?;
        let (is_group, header_bytes, stored_bytes) =
            (number(fixed, 0, 2) == GROUP, number(fixed, 4, 4), number(fixed, 8, 8));
        let next = start.saturating_add(header_bytes).saturating_add(stored_bytes);
        if header_bytes < MIN_ENTRY_BYTES || next > end {
            return malformed(ENTRY, start, "has sizes that do not fit its container");
        }
        let wanted =
            header_bytes.min(if is_group { MAX_GROUP_HEADER_BYTES } else { ENTRY_BYTES as u64 });
        let header = self.exactly(ENTRY, start, wanted as usize)?;
        let Stored { compression, packed_bytes, bytes, members } = Stored::of(header, start)?;
        self.count(start, members.len())?;
        container.entries.extend(members.iter().map(|member| member.entry));
        if members.iter().any(|member| member.entry.kind == Kind::Ptx) {
            self.set_aside(start..next, container)?;
        }

        // Kernels may exist for some architectures only, so a container is empty only if all are.
        let worth_opening = |entry: &Entry| {
            let may_be_empty = *has_kernels != Some(true) && entry.bytes <= SMALL_CODE_BYTES;
            may_be_empty
                || self.everywhere && container.kernels.is_empty() && self.entries <= NAMED_ENTRIES
                || entry.kind == Kind::Cubin && self.listing.toolkit.is_none() && self.entries < 64
        };
        let opens =
            members.iter().any(|Member { entry, .. }| entry.is_code() && worth_opening(entry))
                && bytes.max(packed_bytes) <= MAX_OPENED_BYTES;
        *cursor = start + header_bytes;
        let payload = if opens {
            self.payload(start, *cursor..*cursor + packed_bytes, compression, bytes)?
        } else {
            None
        };
        for Member { entry, position, .. } in members {
            let code = payload
                .as_ref()
                .and_then(|payload| payload.get(position as usize..)?.get(..entry.bytes as usize));
            let toolkit = code.filter(|_| entry.kind == Kind::Cubin).and_then(code::toolkit);
            self.listing.toolkit = self.listing.toolkit.max(toolkit);
            if let Some(code) = code.filter(|_| entry.is_code() && container.kernels.is_empty()) {
                container.kernels = code::kernels(entry.kind, code);
            }
            *has_kernels = (*has_kernels)
                .max(Some(code.is_none_or(|code| code::has_kernels(entry.kind, code))));
        }
        *cursor = next;
        Ok(())
    }

    /// `None` for a compression that gpuwhy does not know.
    fn payload(
        &mut self,
        entry: u64,
        span: Range<u64>,
        compression: Compression,
        bytes: u64,
    ) -> Result<Option<Vec<u8>>> {
        let packed = self.exactly(ENTRY, span.start, (span.end - span.start) as usize)?;
        compression
            .undo(packed, bytes as usize)
            .or_else(|()| malformed(ENTRY, entry, "has compressed code that is damaged"))
    }
}
