//! Bounds what the `tar` crate reads. It holds long names and attributes in memory at whatever size
//! they claim, so its caller sets a limit before each header and raises it for the contents.

use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom};

/// Fails with `message` when more than `remaining` bytes are read. Unlike with [`io::Take`], the
/// limit can be changed while something else owns the reader.
pub struct LimitedReader<'a, R> {
    pub reader: R,
    pub remaining: &'a Cell<u64>,
    pub message: &'static str,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(buffer)?;
        let remaining = self.remaining.get().checked_sub(length as u64);
        self.remaining.set(remaining.ok_or_else(|| io::Error::other(self.message))?);
        Ok(length)
    }
}

impl<R: Seek> Seek for LimitedReader<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.reader.seek(to)
    }
}
