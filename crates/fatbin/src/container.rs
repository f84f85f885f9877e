//! Parses a container and the headers of its entries. docs/fat-binaries.md lists the fields.

use crate::{
    CodeSection, Container, Entry, Kind, Reader, Result, TRUNCATED, code, le_uint, malformed, write,
};

/// The magic number, version 1, and a header size of 16 bytes.
pub(crate) const MAGIC: [u8; 8] = [0x50, 0xed, 0x55, 0xba, 1, 0, 16, 0];
pub const CONTAINER_HEADER_BYTES: u64 = 16;
pub(crate) const ENTRY_HEADER_BYTES: u64 = 64;
/// Early toolkits end the header after its flags.
const MIN_ENTRY_HEADER_BYTES: u64 = 48;
/// The kind of an entry that holds several pieces of code, compressed together.
const GROUP: u64 = 0x100;

pub(crate) const DEBUG_FLAG: u64 = 2;
pub(crate) const SUFFIX_FLAGS: [(u64, char); 2] = [(0x10_0000, 'a'), (0x20_0000, 'f')];
const LZ4_FLAG: u64 = 0x2000;
const ZSTD_FLAG: u64 = 0x8000;
/// An older compression scheme, and obfuscation.
const UNREADABLE_FLAGS: u64 = 0x1_1000;

/// The largest real count is cuFFT's 24,000.
const MAX_ENTRIES: usize = 500_000;
/// The largest real entry has 134 MB.
pub(crate) const MAX_CODE_BYTES: u64 = 2 << 30;
const MAX_GROUP_HEADER_BYTES: u64 = 4 << 20;
/// Code without kernels has been seen at up to 10 kB, so anything larger is assumed to have some.
const MAX_EMPTY_CODE_BYTES: u64 = 32 << 10;
/// Kernel names and the CUDA version are read from this many of a file's first entries.
const SAMPLED_ENTRIES: usize = 64;
/// A listing never decompresses a larger payload.
pub(crate) const MAX_INSPECTED_BYTES: u64 = 16 << 20;

pub(crate) const CONTAINER: &str = "fat binary header";
pub(crate) const BAD_MAGIC: &str = "has no magic number that gpuwhy knows";
const ENTRY: &str = "fat binary entry";
const TOO_LARGE: &str = "claims more code than the limit of 2 GiB";

/// One piece of code in a payload. Only a group has more than one.
pub(crate) struct Member {
    pub(crate) entry: Entry,
    /// Its offset in the decompressed payload.
    pub(crate) offset: usize,
    /// The offset of its header within the header of the group.
    pub(crate) header_offset: usize,
}

impl Member {
    fn new(header: &[u8], bytes: u64, offset: usize, header_offset: usize) -> Self {
        let kind = match le_uint(header, 0, 2) {
            1 => Kind::Ptx,
            2 | 4 => Kind::Cubin,
            8 => Kind::LinkTime,
            _ => Kind::Unknown,
        };
        let (arch, flags) = (le_uint(header, 28, 4) as u32, le_uint(header, 40, 8));
        let suffix = SUFFIX_FLAGS.iter().find(|(bit, _)| flags & bit != 0).map(|(_, name)| *name);
        let version = (le_uint(header, 26, 2) as u16, le_uint(header, 24, 2) as u16);
        Self { entry: Entry { kind, arch, suffix, version, bytes }, offset, header_offset }
    }
}

pub(crate) struct EntryHeader {
    /// Where it starts in the input, for error messages.
    start: u64,
    payload_start: u64,
    flags: u64,
    pub(crate) compressed_bytes: u64,
    pub(crate) uncompressed_bytes: u64,
    pub(crate) members: Vec<Member>,
}

impl EntryHeader {
    pub(crate) fn parse(header: &[u8], start: u64) -> Result<Self> {
        let (flags, padded_bytes) = (le_uint(header, 40, 8), le_uint(header, 8, 8));
        let is_compressed = flags & (LZ4_FLAG | ZSTD_FLAG | UNREADABLE_FLAGS) != 0;
        let (compressed_bytes, uncompressed_bytes) = match le_uint(header, 56, 8) {
            size @ 1.. if is_compressed => (le_uint(header, 16, 4).min(padded_bytes), size),
            _ => (padded_bytes, padded_bytes),
        };
        let members = match le_uint(header, 0, 2) {
            GROUP => group_members(header),
            _ => Some(vec![Member::new(header, uncompressed_bytes, 0, 0)]),
        };
        let Some(members) = members else {
            return malformed("fat binary group", start, "has a table that overflows its header");
        };
        for Member { entry, .. } in &members {
            if entry.bytes > MAX_CODE_BYTES {
                return malformed(ENTRY, start, TOO_LARGE);
            } else if entry.is_code() && !(10..1000).contains(&entry.arch) {
                return malformed(ENTRY, start, "names an impossible architecture");
            }
        }
        let payload_start = start.saturating_add(le_uint(header, 4, 4));
        Ok(Self { start, payload_start, flags, compressed_bytes, uncompressed_bytes, members })
    }

    /// Returns `None` for a payload that is obfuscated, or compressed in an unknown way.
    pub(crate) fn decompress(&self, payload: &[u8]) -> Result<Option<Vec<u8>>> {
        let size = self.uncompressed_bytes as usize;
        let code = match self.flags {
            flags if flags & UNREADABLE_FLAGS != 0 => return Ok(None),
            flags if flags & LZ4_FLAG != 0 => lz4_flex::block::decompress(payload, size).ok(),
            flags if flags & ZSTD_FLAG != 0 => zstd::bulk::decompress(payload, size).ok(),
            _ => Some(payload.to_vec()),
        };
        if code.is_none() {
            return malformed(ENTRY, self.start, "has compressed code that is damaged");
        }
        Ok(code)
    }
}

/// A group's table is a count, the table's size, and a header for each member.
fn group_members(header: &[u8]) -> Option<Vec<Member>> {
    let table_offset = le_uint(header, 20, 4) as usize;
    let table = header.get(table_offset..)?;
    let mut rest = table.get(8..le_uint(table, 4, 4) as usize)?;
    let (mut members, table_end) = (Vec::new(), table_offset + 8 + rest.len());
    for _ in 0..le_uint(table, 0, 4) {
        rest.get(..ENTRY_HEADER_BYTES as usize)?;
        let (offset, bytes) = (le_uint(rest, 4, 4) as usize, le_uint(rest, 8, 8));
        members.push(Member::new(rest, bytes, offset, table_end - rest.len()));
        // A member's header has no length field. It ends after its file name or its options.
        let string_end = |field: u64| match le_uint(rest, field as usize, 4) {
            0 => 0,
            start => start + le_uint(rest, field as usize + 4, 4) + 1,
        };
        let options = le_uint(rest, 20, 4);
        let options_end = if options == 0 { 0 } else { string_end(options).max(options + 8) };
        let length = options_end.max(string_end(32)).max(ENTRY_HEADER_BYTES).next_multiple_of(8);
        rest = rest.get(length as usize..).unwrap_or_default();
    }
    Some(members)
}

impl Reader<'_> {
    /// Reads the container at `*cursor`, which must end by `limit`. Even after an error, the cursor
    /// is left where a search can continue.
    pub(crate) fn read_container(&mut self, cursor: &mut u64, limit: u64) -> Result<Container> {
        let start = *cursor;
        *cursor += 1;
        let header = self.read_exact(CONTAINER, start, CONTAINER_HEADER_BYTES)?;
        if !header.starts_with(&MAGIC) {
            return malformed(CONTAINER, start, BAD_MAGIC);
        }
        let end = (start + CONTAINER_HEADER_BYTES).checked_add(le_uint(header, 8, 8));
        let Some(end) = end.filter(|end| *end <= limit) else {
            return malformed(CONTAINER, start, "runs past the end of its section or file");
        };
        *cursor = start + CONTAINER_HEADER_BYTES;
        let container = Container::new(CodeSection::Loadable, Vec::new(), start..end);
        let (mut container, mut ptx) = (Container { is_empty: true, ..container }, Vec::new());
        while *cursor < end {
            self.read_entry(cursor, &mut container, &mut ptx)?;
        }
        self.count_entries(start, 1)?;
        if self.read_exact(CONTAINER, end - 1, 1).is_err() {
            return malformed(CONTAINER, start, TRUNCATED);
        }
        let sink = self.sink.filter(|sink| !ptx.is_empty() && sink.wants(&container.entries));
        container.stored_ptx = sink.map(|sink| sink.store(&write::container(&ptx))).transpose()?;
        Ok(container)
    }

    fn count_entries(&mut self, offset: u64, count: usize) -> Result<()> {
        self.entry_count += count;
        if self.has_too_many_entries() {
            return malformed(ENTRY, offset, "is past the limit of 500,000 for a file");
        }
        Ok(())
    }

    pub(crate) fn has_too_many_entries(&self) -> bool {
        self.entry_count > MAX_ENTRIES
    }

    /// Adds the entry at `*cursor` to `container`, and its raw bytes to `ptx` if they are wanted.
    fn read_entry(
        &mut self,
        cursor: &mut u64,
        container: &mut Container,
        ptx: &mut Vec<u8>,
    ) -> Result<()> {
        let start = *cursor;
        let fields = self.read_exact(ENTRY, start, MIN_ENTRY_HEADER_BYTES)?;
        let (is_group, header_bytes) = (le_uint(fields, 0, 2) == GROUP, le_uint(fields, 4, 4));
        let end = start.saturating_add(header_bytes).saturating_add(le_uint(fields, 8, 8));
        if header_bytes < MIN_ENTRY_HEADER_BYTES || end > container.span.end {
            return malformed(ENTRY, start, "has sizes that do not fit its container");
        }
        let max_bytes = if is_group { MAX_GROUP_HEADER_BYTES } else { ENTRY_HEADER_BYTES };
        let header = self.read_exact(ENTRY, start, header_bytes.min(max_bytes))?;
        let header = EntryHeader::parse(header, start)?;
        self.count_entries(start, header.members.len())?;
        container.entries.extend(header.members.iter().map(|member| member.entry));
        let has_ptx = header.members.iter().any(|member| member.entry.kind == Kind::Ptx);
        if has_ptx && self.sink.is_some_and(|sink| sink.wants(&container.entries)) {
            if (end - start).saturating_add(ptx.len() as u64) > MAX_CODE_BYTES {
                return malformed(ENTRY, start, TOO_LARGE);
            }
            ptx.extend(self.read_exact(ENTRY, start, end - start)?);
        }
        *cursor = header.payload_start;
        self.inspect_payload(&header, container)?;
        *cursor = end;
        Ok(())
    }

    /// Reads a payload only if it can tell whether the container has kernels, what they are called,
    /// or which CUDA version built the file.
    fn inspect_payload(&mut self, header: &EntryHeader, container: &mut Container) -> Result<()> {
        let needs_names =
            self.everywhere && container.kernels.is_empty() && self.entry_count <= SAMPLED_ENTRIES;
        let needs_toolkit = self.listing.toolkit.is_none() && self.entry_count < SAMPLED_ENTRIES;
        let is_useful = |Member { entry, .. }: &Member| {
            let may_be_empty = container.is_empty && entry.bytes <= MAX_EMPTY_CODE_BYTES;
            entry.is_code() && (may_be_empty || needs_names)
                || entry.kind == Kind::Cubin && needs_toolkit
        };
        let is_small =
            header.uncompressed_bytes.max(header.compressed_bytes) <= MAX_INSPECTED_BYTES;
        let mut payload = None;
        if is_small && header.members.iter().any(is_useful) {
            let compressed =
                self.read_exact(ENTRY, header.payload_start, header.compressed_bytes)?;
            payload = header.decompress(compressed)?;
        }
        for Member { entry, offset, .. } in &header.members {
            let code = payload.as_ref().and_then(|all| all.get(*offset..)?.get(..entry.bytes as _));
            // Kernels may exist for some architectures only, so every entry must prove empty.
            container.is_empty &= code.is_some_and(|code| !code::has_kernels(entry.kind, code));
            let Some(code) = code.filter(|_| entry.is_code()) else { continue };
            if entry.kind == Kind::Cubin {
                self.listing.toolkit = self.listing.toolkit.max(code::toolkit(code));
            }
            if container.kernels.is_empty() {
                container.kernels = code::kernel_hashes(entry.kind, code);
            }
        }
        Ok(())
    }
}
