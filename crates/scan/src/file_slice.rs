use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// A range of a file, with a position of its own, so that threads can share the open file.
#[derive(Clone)]
pub(crate) struct FileSlice<'a> {
    pub(crate) file: &'a File,
    pub(crate) span: Range<u64>,
    position: u64,
}

impl<'a> FileSlice<'a> {
    pub(crate) fn new(file: &'a File, span: Range<u64>) -> Self {
        Self { file, span, position: 0 }
    }

    pub(crate) fn len(&self) -> u64 {
        self.span.end - self.span.start
    }
}

impl Read for FileSlice<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let start = self.span.start + self.position.min(self.len());
        let wanted = (self.span.end - start).min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..wanted], start)?;
        self.position += length as u64;
        Ok(length)
    }
}

impl Seek for FileSlice<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(change) => self.len().checked_add_signed(change),
            SeekFrom::Current(change) => self.position.checked_add_signed(change),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
