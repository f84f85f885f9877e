//! From the bytes that people save to UTF-8 text.

use std::io::{self, Cursor, Read};

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

/// How much of an input decides what it is.
const HEAD_BYTES: u64 = 8192;
/// Bug reports get gzipped again for upload; more layers than this are not an accident.
const MAX_GZIP_LAYERS: usize = 4;

const BINARY_FORMATS: [(&[u8], &str); 9] = [
    (b"\x7fELF", "a program or library"),
    (b"PK\x03\x04", "a zip archive: unpack it first"),
    (b"\xfd7zXZ", "xz data: pipe it through xz -dc"),
    (b"\x28\xb5\x2f\xfd", "Zstandard data: pipe it through zstd -dc"),
    (b"BZh91AY", "bzip2 data: pipe it through bzip2 -dc"),
    (b"\x89PNG", "a picture: paste the text itself"),
    (b"\xff\xd8\xff", "a picture: paste the text itself"),
    (b"%PDF-", "a PDF: paste the text itself"),
    (b"LPKSHHRH", "a systemd journal: pipe it through journalctl --file"),
];

#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("it is empty")]
    Empty,
    #[error("it is binary, not text ({0})")]
    Binary(&'static str),
    #[error("it is gzipped more than {MAX_GZIP_LAYERS} times")]
    TooManyLayers,
    #[error(transparent)]
    Unreadable(#[from] io::Error),
}

/// Unwraps gzip and UTF-16, and refuses what is not text.
pub fn decode<'a>(input: impl Read + Send + 'a) -> Result<Box<dyn Read + Send + 'a>, InputError> {
    let mut input: Box<dyn Read + Send + 'a> = Box::new(input);
    for _ in 0..=MAX_GZIP_LAYERS {
        let mut head = Vec::new();
        // A damaged stream still gives its start, and fails again when it is read further.
        let read = input.by_ref().take(HEAD_BYTES).read_to_end(&mut head);
        let rest: Box<dyn Read + Send> = match read {
            Err(error) if head.is_empty() => return Err(error.into()),
            Err(error) => Box::new(Failing(Some(error))),
            Ok(_) => input,
        };
        if head.starts_with(b"\x1f\x8b") {
            input = Box::new(MultiGzDecoder::new(Cursor::new(head).chain(rest)));
            continue;
        }
        if let Some(encoding) = utf16(&head) {
            let (text, _) = encoding.decode_with_bom_removal(&head);
            require_text(text.as_bytes())?;
            let mut decoder = DecodeReaderBytesBuilder::new();
            decoder.encoding(Some(encoding)).bom_override(true).strip_bom(true);
            return Ok(Box::new(decoder.build(Cursor::new(head).chain(rest))));
        }
        if head.starts_with("\u{feff}".as_bytes()) {
            head.drain(..3);
        }
        require_text(&head)?;
        return Ok(Box::new(Cursor::new(head).chain(rest)));
    }
    Err(InputError::TooManyLayers)
}

struct Failing(Option<io::Error>);

impl Read for Failing {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().map_or(Ok(0), Err)
    }
}

fn utf16(head: &[u8]) -> Option<&'static Encoding> {
    let mostly_zero = |offset: usize| {
        head.iter().skip(offset).step_by(2).filter(|byte| **byte == 0).count() * 3 > head.len()
    };
    match (head, mostly_zero(0), mostly_zero(1)) {
        ([0xff, 0xfe, ..], ..) => Some(UTF_16LE),
        ([0xfe, 0xff, ..], ..) => Some(UTF_16BE),
        (_, false, true) => Some(UTF_16LE),
        (_, true, false) => Some(UTF_16BE),
        _ => None,
    }
}

fn require_text(head: &[u8]) -> Result<(), InputError> {
    if head.trim_ascii().is_empty() && (head.len() as u64) < HEAD_BYTES / 4 {
        return Err(InputError::Empty);
    }
    if let Some((_, kind)) = BINARY_FORMATS.iter().find(|(magic, _)| head.starts_with(magic)) {
        return Err(InputError::Binary(kind));
    }
    if head.get(257..262) == Some(b"ustar") {
        return Err(InputError::Binary("a tar archive: unpack it first"));
    }
    // NULs alone prove nothing: a crash leaves runs of them in a log, and /proc uses them as
    // separators. One random byte in twelve is another control character.
    let odd = head.iter().filter(|byte| matches!(byte, 1..=6 | 14..=26 | 28..=31)).count();
    let printable = head.iter().filter(|byte| byte.is_ascii_graphic()).count();
    if (odd >= 3 && odd * 25 > head.len()) || (printable * 50 < head.len() && head.contains(&0)) {
        return Err(InputError::Binary("it is full of control characters"));
    }
    Ok(())
}
