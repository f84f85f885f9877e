//! Extracts PTX from containers, for the commands that compile it.

use std::io;
use std::ops::Range;

use crate::container::{CONTAINER_HEADER_BYTES, DEBUG_FLAG, EntryHeader, MAGIC, MAX_CODE_BYTES};
use crate::{Entry, Kind, code, le_uint};

/// Stores PTX during a listing, since a stream cannot be read a second time.
pub trait PtxSink {
    /// Whether the PTX of a container with these entries is needed.
    fn wants(&self, entries: &[Entry]) -> bool;

    /// Stores bare PTX, or a container with only PTX entries, and returns where it went.
    fn store(&self, code: &[u8]) -> io::Result<Range<u64>>;
}

pub struct Ptx {
    pub text: Vec<u8>,
    /// The ptxas options that were recorded at build time.
    pub options: String,
    pub is_debug: bool,
}

/// Extracts the entry `wanted` from what a [`PtxSink`] stored.
pub fn read_ptx(stored: &[u8], wanted: &Entry) -> Result<Ptx, &'static str> {
    const DAMAGED: &str = "the PTX is damaged";
    if !stored.starts_with(&MAGIC) {
        return Ok(Ptx { text: until_nul(stored).into(), options: String::new(), is_debug: false });
    }
    let mut rest = stored.get(CONTAINER_HEADER_BYTES as usize..).unwrap_or_default();
    while let header_bytes @ 1.. = le_uint(rest, 4, 4) as usize {
        let raw_header = rest.split_off(..header_bytes).ok_or(DAMAGED)?;
        let payload = rest.split_off(..le_uint(raw_header, 8, 8) as usize).ok_or(DAMAGED)?;
        let header = EntryHeader::parse(raw_header, 0).or(Err(DAMAGED))?;
        let member = header.members.iter().find(|member| member.entry == *wanted);
        let Some(member) = member.filter(|_| wanted.kind == Kind::Ptx) else { continue };
        if header.uncompressed_bytes > MAX_CODE_BYTES {
            return Err(DAMAGED);
        }
        let code = header.decompress(&payload[..header.compressed_bytes as usize]);
        let code = code.or(Err(DAMAGED))?;
        let code = code.ok_or("the PTX is obfuscated, or compressed in an unknown way")?;
        let text = until_nul(code.get(member.offset..).ok_or(DAMAGED)?);
        let text = text[..text.len().min(wanted.bytes as usize)].to_vec();
        code::ptx_header(&text).ok_or(DAMAGED)?;
        let raw_header = &raw_header[member.header_offset..];
        let options = options(raw_header).ok_or("the recorded ptxas options are damaged")?;
        return Ok(Ptx { text, options, is_debug: le_uint(raw_header, 40, 8) & DEBUG_FLAG != 0 });
    }
    Err(DAMAGED)
}

fn until_nul(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(0, text).unwrap_or(text.len())]
}

/// The field at byte 20 of an entry's header points at the offset and length of its options.
fn options(header: &[u8]) -> Option<String> {
    let field = le_uint(header, 20, 4) as usize;
    if field == 0 {
        return Some(String::new());
    }
    let (start, length) = (le_uint(header, field, 4), le_uint(header, field + 4, 4));
    let text = header.get(start as usize..(start + length) as usize)?;
    Some(str::from_utf8(until_nul(text)).ok()?.trim().to_owned())
}
