//! Finds the GPU code in all members of a static library (an `ar` archive). Each member starts at
//! an even offset with a text header: its name, its size in bytes 48 to 58, and "`\n".

use std::ops::Range;

use crate::{Reader, Result, TRUNCATED, malformed};

const MAGIC_BYTES: u64 = 8;
const HEADER_BYTES: u64 = 60;
const MAX_NAME_TABLE_BYTES: u64 = 16 << 20;
const MEMBER: &str = "archive member";

impl Reader<'_> {
    pub(crate) fn read_archive(&mut self, file: Range<u64>, is_thin: bool) -> Result<()> {
        let mut cursor = file.start + MAGIC_BYTES;
        // A stream's length is not known, so it can end before `file.end`.
        while cursor < file.end && !self.input.view(cursor, 1, HEADER_BYTES as usize)?.is_empty() {
            let header = self.read_exact(MEMBER, cursor, HEADER_BYTES)?;
            let size = String::from_utf8_lossy(&header[48..58]).trim().parse::<u64>().ok();
            let Some(size) = size.filter(|_| header.ends_with(b"`\n")) else {
                return malformed(MEMBER, cursor, "has a damaged header");
            };
            let is_name_table = header.starts_with(b"// ");
            let is_table =
                is_name_table || header.starts_with(b"/ ") || header.starts_with(b"/SYM64/");
            let start = cursor + HEADER_BYTES;
            // A thin archive stores its name and symbol tables, but not its members.
            let end = if is_thin && !is_table { start } else { start + size };
            if end > file.end {
                return malformed(MEMBER, cursor, TRUNCATED);
            }
            if is_thin && is_name_table {
                if size > MAX_NAME_TABLE_BYTES {
                    return malformed(MEMBER, cursor, "has names past the limit of 16 MiB");
                }
                let table = String::from_utf8_lossy(self.read_exact(MEMBER, start, size)?);
                let names = table.lines().filter_map(|name| name.strip_suffix('/'));
                self.listing.thin_members = names.map(str::to_owned).collect();
            } else if !is_table && !is_thin {
                self.read_file(start..end, true)?;
            }
            cursor = end.next_multiple_of(2);
        }
        Ok(())
    }
}
