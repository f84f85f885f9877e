//! Static libraries: `ar` archives, whose members' code is listed as one.

use std::ops::Range;

use crate::{CUT_SHORT, Reader, Result, malformed};

const MAGIC_BYTES: u64 = 8;
const HEADER_BYTES: usize = 60;
const MAX_NAME_TABLE_BYTES: u64 = 16 << 20;
const MEMBER: &str = "archive member";

impl Reader<'_> {
    pub(crate) fn archive(&mut self, file: Range<u64>, is_thin: bool) -> Result<()> {
        let mut cursor = file.start + MAGIC_BYTES;
        while cursor < file.end && !self.input.view(cursor, 1, HEADER_BYTES)?.is_empty() {
            let header = self.exactly(MEMBER, cursor, HEADER_BYTES)?;
            let size = str::from_utf8(&header[48..58])
                .ok()
                .and_then(|size| size.trim().parse::<u64>().ok());
            let Some(size) = size.filter(|_| header.ends_with(b"`\n")) else {
                return malformed(MEMBER, cursor, "has a damaged header");
            };
            let is_names = header.starts_with(b"// ");
            let is_index = is_names || header.starts_with(b"/ ") || header.starts_with(b"/SYM64/");
            let start = cursor + HEADER_BYTES as u64;
            let end = if is_thin && !is_index { start } else { start + size };
            if end > file.end {
                return malformed(MEMBER, cursor, CUT_SHORT);
            }
            if is_thin && is_names {
                if size > MAX_NAME_TABLE_BYTES {
                    return malformed(MEMBER, cursor, "has names past the limit of 16 MiB");
                }
                let names = String::from_utf8_lossy(self.exactly(MEMBER, start, size as usize)?)
                    .into_owned();
                self.listing.members = names
                    .lines()
                    .filter_map(|name| name.strip_suffix('/'))
                    .map(str::to_owned)
                    .collect();
            } else if !is_index && !is_thin {
                self.file(start..end, true)?;
            }
            cursor = end.next_multiple_of(2);
        }
        Ok(())
    }
}
