//! The tar reader keeps long names and attributes in memory, whatever size they claim. Whoever uses
//! it says how much it may read next.

use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom};

/// Fails with `complaint` when more is read than `allowance` permits.
pub struct LimitedReader<'a, R> {
    pub reader: R,
    pub allowance: &'a Cell<u64>,
    pub complaint: &'static str,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other(self.complaint))?);
        Ok(length)
    }
}

impl<R: Seek> Seek for LimitedReader<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.reader.seek(to)
    }
}
