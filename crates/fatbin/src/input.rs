//! One interface for reading a file on disk and a stream, such as a file inside an archive.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// Enough for a header, and for what usually follows it.
const MIN_READ_BYTES: usize = 512;
const STREAM_CHUNK_BYTES: u64 = 256 << 10;

pub trait Input {
    /// At least `needed` bytes from `offset` on, unless the input ends. If a file must be read, it
    /// reads ahead to `wanted`, which is no less. Memory is allocated only for bytes that exist.
    fn view(&mut self, offset: u64, needed: usize, wanted: usize) -> io::Result<&[u8]>;

    /// Whether it can only go forwards, so that no view may start before the previous one.
    fn is_stream(&self) -> bool;

    /// The start of `span`, up to `max_bytes`.
    fn prefix(&mut self, span: &Range<u64>, max_bytes: u64) -> io::Result<&[u8]> {
        let length = (span.end - span.start).min(max_bytes) as usize;
        self.view(span.start, length, length).map(|view| &view[..view.len().min(length)])
    }
}

/// A range of a file. It is read rather than mapped, as mapped pages would count as memory in use.
pub struct FileInput<'a> {
    file: &'a File,
    range_in_file: Range<u64>,
    buffer: Vec<u8>,
    buffer_offset: u64,
}

impl<'a> FileInput<'a> {
    pub fn new(file: &'a File, range_in_file: Range<u64>) -> Self {
        Self { file, range_in_file, buffer: Vec::new(), buffer_offset: 0 }
    }
}

impl Input for FileInput<'_> {
    fn view(&mut self, offset: u64, needed: usize, wanted: usize) -> io::Result<&[u8]> {
        if let Some(skip) = offset.checked_sub(self.buffer_offset)
            && skip.saturating_add(needed as u64) <= self.buffer.len() as u64
        {
            return Ok(&self.buffer[skip as usize..]);
        }
        let start = self.range_in_file.start.saturating_add(offset).min(self.range_in_file.end);
        let length = (self.range_in_file.end - start).min(wanted.max(MIN_READ_BYTES) as u64);
        self.buffer.resize(length as usize, 0);
        self.buffer_offset = offset;
        self.file.read_exact_at(&mut self.buffer, start)?;
        Ok(&self.buffer)
    }

    fn is_stream(&self) -> bool {
        false
    }
}

/// A stream. The bytes before the latest view are discarded.
pub struct StreamInput<R> {
    reader: R,
    buffer: Vec<u8>,
    buffer_offset: u64,
}

impl<R: Read> StreamInput<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, buffer: Vec::new(), buffer_offset: 0 }
    }
}

impl<R: Read> Input for StreamInput<R> {
    fn view(&mut self, offset: u64, needed: usize, _: usize) -> io::Result<&[u8]> {
        if offset < self.buffer_offset {
            // The parser reads headers in order, so only a damaged file sends it backwards.
            return Err(io::Error::other("its structures overlap"));
        }
        loop {
            let skip = (offset - self.buffer_offset).min(self.buffer.len() as u64) as usize;
            if self.buffer.len() - skip >= needed.max(1) {
                return Ok(&self.buffer[skip..]);
            }
            self.buffer.drain(..skip);
            self.buffer_offset += skip as u64;
            if self.reader.by_ref().take(STREAM_CHUNK_BYTES).read_to_end(&mut self.buffer)? == 0 {
                return Ok(&self.buffer);
            }
        }
    }

    fn is_stream(&self) -> bool {
        true
    }
}
