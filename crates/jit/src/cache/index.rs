//! The file `index`: the cache's entries, oldest first, and the lock that the driver takes.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};

use gpuwhy_fatbin::number;
use rustix::fs::{FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use super::entry::MAGIC;

pub(crate) const NAME: &str = "index";
const ROW_BYTES: usize = 16;
const MAX_BYTES: u64 = 256 << 20;
const LOCK_PATIENCE: Duration = Duration::from_secs(30);

/// An entry's hash, and the length of its key and value.
pub(crate) type Row = (u64, u64);

fn parse(bytes: &[u8]) -> Option<Vec<Row>> {
    (number(bytes, 0, 4) == MAGIC).then_some(())?;
    let rows = bytes.get(ROW_BYTES..)?.get(..number(bytes, 4, 4) as usize * ROW_BYTES)?;
    Some(rows.chunks(ROW_BYTES).map(|row| (number(row, 0, 8), number(row, 8, 8))).collect())
}

pub(crate) fn total(rows: &[Row]) -> u64 {
    rows.iter().fold(0, |sum, (_, bytes)| sum.saturating_add(*bytes))
}

fn encode(rows: &[Row]) -> Vec<u8> {
    let header = (MAGIC | (rows.len() as u64) << 32, total(rows));
    let all = std::iter::once(&header).chain(rows);
    all.flat_map(|(first, second)| [first.to_le_bytes(), second.to_le_bytes()]).flatten().collect()
}

/// Opening a FIFO would otherwise never return.
fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::from_raw_mode(0o600))?);
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("it is no regular file"))
    }
}

fn read(file: &File) -> io::Result<Option<Vec<Row>>> {
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes).map(|_| parse(&bytes))
}

/// Refuses a file of that name that is no index, whole or damaged. A crash can leave zeros.
pub(crate) fn check_ours(path: &Path) -> io::Result<()> {
    let mut bytes = Vec::new();
    drop(open(path, OFlags::RDONLY).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)));
    match number(&bytes, 0, 4) == MAGIC || bytes.iter().all(|byte| *byte == 0) {
        true => Ok(()),
        false => Err(io::Error::other(
            "it is not the index of a JIT cache; give CUDA_CACHE_PATH a folder of its own, or remove the file",
        )),
    }
}

/// Whether the cache has an index that the driver accepts; `None` if this user cannot tell.
pub fn is_indexed(cache: &Path) -> Option<bool> {
    match open(&cache.join(NAME), OFlags::RDONLY).and_then(|file| read(&file)) {
        Ok(rows) => Some(rows.is_some()),
        Err(error) => (error.kind() == io::ErrorKind::NotFound).then_some(false),
    }
}

/// The driver hardly waits for the lock, and then does without the cache. So it is held briefly.
pub(crate) struct Locked {
    file: File,
    length: u64,
    /// Empty if the file was not valid.
    pub rows: Vec<Row>,
}

impl Locked {
    /// `adopt` is given a file that had to be made.
    pub(crate) fn new(path: &Path, adopt: impl Fn(&File)) -> io::Result<Self> {
        check_ours(path)?;
        let found = path.symlink_metadata().ok();
        if found.as_ref().is_some_and(|own| own.is_symlink()) {
            return Err(io::Error::other(
                "it is a symbolic link, which gpuwhy does not write through",
            ));
        }
        // After `cp -al`, it is another cache's index too.
        if found.as_ref().is_some_and(|own| own.is_file() && own.nlink() > 1) {
            let mut copy = tempfile::NamedTempFile::new_in(crate::replace::folder_of(path))?;
            io::copy(&mut open(path, OFlags::NOFOLLOW)?, &mut copy)?;
            adopt(&copy.persist(path)?);
        }
        let file = open(path, OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW)?;
        if found.is_none() {
            adopt(&file);
        }
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            match rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
                Ok(()) => break,
                Err(Errno::AGAIN | Errno::ACCESS) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(2))
                }
                Err(error) => {
                    return Err(io::Error::other(format!("it cannot be locked: {error}")));
                }
            }
        }
        Ok(Self { length: file.metadata()?.len(), rows: read(&file)?.unwrap_or_default(), file })
    }

    /// Takes the disk space for so many rows. The driver ignores bytes after the last one.
    pub(crate) fn reserve(&self, rows: usize) -> io::Result<()> {
        let missing = ((rows + 1) * ROW_BYTES).saturating_sub(self.length as usize);
        self.file.write_all_at(&vec![0; missing], self.length).inspect_err(|_| self.release())
    }

    pub(crate) fn release(&self) {
        drop(self.file.set_len(self.length));
    }

    /// In place, since the lock is on this very file.
    pub(crate) fn write(&self, rows: &[Row]) -> io::Result<()> {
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
