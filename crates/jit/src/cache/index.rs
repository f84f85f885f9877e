//! The cache's `index` file, which lists the entries, oldest first, and is the driver's lock.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpuwhy_fatbin::le_uint;
use rustix::fs::{FlockOperation, Mode, OFlags, fcntl_lock};
use rustix::io::Errno;

use super::entry::MAGIC;
use crate::read_up_to;

pub(super) const NAME: &str = "index";
const ROW_BYTES: usize = 16;
const MAX_BYTES: u64 = 256 << 20;
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// An entry's hash, and the combined length of its key and value.
pub(super) type Row = (u64, u64);

fn parse(bytes: &[u8]) -> Option<Vec<Row>> {
    let rows = bytes.get(ROW_BYTES..).filter(|_| le_uint(bytes, 0, 4) == MAGIC)?;
    let rows = rows.get(..le_uint(bytes, 4, 4) as usize * ROW_BYTES)?;
    Some(rows.chunks(ROW_BYTES).map(|row| (le_uint(row, 0, 8), le_uint(row, 8, 8))).collect())
}

pub(super) fn total(rows: &[Row]) -> u64 {
    rows.iter().fold(0, |sum, (_, bytes)| sum.saturating_add(*bytes))
}

fn encode(rows: &[Row]) -> Vec<u8> {
    let header = (MAGIC | (rows.len() as u64) << 32, total(rows));
    let all = std::iter::once(&header).chain(rows);
    all.flat_map(|(first, second)| [first.to_le_bytes(), second.to_le_bytes()]).flatten().collect()
}

/// Opens without blocking, in case the path is a FIFO.
fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::from_raw_mode(0o600))?);
    let is_file = file.metadata()?.is_file();
    if is_file { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    read_up_to(open(path, OFlags::RDONLY)?, MAX_BYTES)
}

/// Refuses a user's own file named `index`. A damaged index passes, as do the zeros of a crash.
pub(super) fn check_is_index(path: &Path) -> Result<()> {
    let bytes = read(path).unwrap_or_default();
    ensure!(
        le_uint(&bytes, 0, 4) == MAGIC || bytes.iter().all(|byte| *byte == 0),
        "it is not the index of a JIT cache; give CUDA_CACHE_PATH a folder of its own, or remove the file"
    );
    Ok(())
}

/// Whether the cache has an index that the driver accepts; `None` if this user cannot tell.
pub fn is_indexed(cache: &Path) -> Option<bool> {
    match read(&cache.join(NAME)) {
        Ok(bytes) => Some(parse(&bytes).is_some()),
        Err(error) => (error.kind() == io::ErrorKind::NotFound).then_some(false),
    }
}

/// Hold this briefly: a driver that finds the index locked soon gives up, and ignores the cache.
pub(super) struct LockedIndex {
    file: File,
    length: u64,
    /// Empty if the file was not valid.
    pub(super) rows: Vec<Row>,
}

impl LockedIndex {
    /// Creates the file if necessary, and then calls `on_create` on it.
    pub(super) fn new(path: &Path, on_create: impl Fn(&File)) -> Result<Self> {
        check_is_index(path)?;
        let found = path.symlink_metadata().ok();
        ensure!(!path.is_symlink(), "it is a symbolic link, which gpuwhy does not write through");
        // After `cp -al` it is also another cache's index, so this cache gets its own copy.
        if found.as_ref().is_some_and(|file| file.is_file() && file.nlink() > 1) {
            let mut copy = tempfile::NamedTempFile::new_in(gpuwhy_sys::replace::folder_of(path))?;
            io::copy(&mut open(path, OFlags::NOFOLLOW)?, &mut copy)?;
            on_create(&copy.persist(path)?);
        }
        let file = open(path, OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW)?;
        if found.is_none() {
            on_create(&file);
        }
        let deadline = Instant::now() + LOCK_TIMEOUT;
        while let Err(error) = fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            if !matches!(error, Errno::AGAIN | Errno::ACCESS) || Instant::now() > deadline {
                return Err(error).context("it cannot be locked");
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        let rows = parse(&read_up_to(&file, MAX_BYTES)?).unwrap_or_default();
        Ok(Self { length: file.metadata()?.len(), rows, file })
    }

    /// Allocates the disk space for this many rows. The driver ignores bytes after the last row.
    pub(super) fn reserve(&self, rows: usize) -> io::Result<()> {
        let missing = ((rows + 1) * ROW_BYTES).saturating_sub(self.length as usize);
        self.file.write_all_at(&vec![0; missing], self.length).inspect_err(|_| self.unreserve())
    }

    pub(super) fn unreserve(&self) {
        drop(self.file.set_len(self.length));
    }

    /// Writes in place rather than renaming, since the lock belongs to this inode.
    pub(super) fn write(&self, rows: &[Row]) -> io::Result<()> {
        let bytes = encode(rows);
        self.file.write_all_at(&bytes, 0)?;
        self.file.set_len(bytes.len() as u64)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn rows_come_back_whole_or_not_at_all(rows: Vec<Row>, cut in 1..40usize) {
            let bytes = encode(&rows);
            prop_assert_eq!(parse(&bytes[..bytes.len().saturating_sub(cut)]), None);
            prop_assert_eq!(parse(&bytes), Some(rows));
        }
    }
}
