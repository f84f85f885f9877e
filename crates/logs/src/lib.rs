//! Reads pasted text of any length in bounded memory.
//!
//! Bytes are decoded, cut into lines and cleaned into a page. One pass over the page finds every
//! anchor, a short phrase that some parser has asked for, ignoring case, spaces and line breaks.
//! Only then does a parser look at the text around its anchor.

mod anchors;
mod clean;
mod decode;
mod errors;
mod formats;
mod lookalikes;
mod messages;
mod page;
mod pattern;
mod prefix;
mod scanner;
mod sink;
mod source_code;
mod spot;

use std::io::{self, Read};

pub use decode::{InputError, decode};
pub use formats::kernel::parse_xid;

use gpuwhy_evidence::Snapshots;

/// Adds what decoded text shows to `snapshots`. What came before a read error is kept.
pub fn read(source: &str, text: impl Read + Send, snapshots: &mut Snapshots) -> io::Result<()> {
    let mut scanner = scanner::Scanner::new(source, snapshots);
    let result = page::for_each(text, |page| scanner.scan(page));
    scanner.finish();
    result
}
