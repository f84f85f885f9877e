//! What keeps a hostile or broken archive from taking all the time and memory there is.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::atomic::{AtomicI64, Ordering};

use rustix::fs::{Mode, OFlags};

/// A compressed wheel in a compressed layer of a compressed image is at depth 6.
pub(crate) const MAX_DEPTH: u32 = 10;
/// The largest real library is under 3 GiB.
pub(crate) const MAX_MEMBER_BYTES: u64 = 32 << 30;
/// The dictionary of `xz -9` is 64 MiB, and the window of `zstd --ultra -22` 128 MiB.
pub(crate) const MAX_WINDOW_LOG: u32 = 27;
/// Real inputs expand three to ten times.
const MAX_EXPANSION: i64 = 100;
const FREE_BYTES: i64 = 1 << 30;
const MAX_KEPT_DOCUMENT_BYTES: i64 = 64 << 20;

pub(crate) const TOO_DEEP: &str = "archives and compression are nested past the limit of 10 levels";
pub(crate) const TOO_LARGE: &str = "it claims a size past the limit of 32 GiB";

/// The bytes that all decompressors together may still produce for one file on disk.
pub(crate) struct Budget {
    output_bytes: AtomicI64,
    /// An image's JSON documents stay in memory until its end.
    document_bytes: AtomicI64,
}

impl Budget {
    pub(crate) fn new(file_bytes: u64) -> Self {
        let earned = i64::try_from(file_bytes).unwrap_or(0).saturating_mul(MAX_EXPANSION);
        Self {
            output_bytes: FREE_BYTES.saturating_add(earned).into(),
            document_bytes: MAX_KEPT_DOCUMENT_BYTES.into(),
        }
    }

    /// For a stream, whose size is known only as it arrives.
    pub(crate) fn earning<R: Read>(&self, reader: R) -> impl Read {
        Metered { reader, budget: self, rate: MAX_EXPANSION }
    }

    pub(crate) fn spending<R: Read>(&self, reader: R) -> impl Read {
        Metered { reader, budget: self, rate: -1 }
    }

    /// Whether there is room for a document of this size.
    pub(crate) fn keep(&self, bytes: u64) -> bool {
        self.document_bytes.fetch_sub(bytes as i64, Ordering::Relaxed) >= bytes as i64
    }

    fn is_spent(&self) -> bool {
        self.output_bytes.load(Ordering::Relaxed) < 0
    }
}

struct Metered<'a, R> {
    reader: R,
    budget: &'a Budget,
    rate: i64,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.budget.is_spent() {
            return Err(io::Error::other(
                "it expands past the limit of 1 GiB plus 100 times its size",
            ));
        }
        let length = self.reader.read(buffer)?;
        self.budget.output_bytes.fetch_add(length as i64 * self.rate, Ordering::Relaxed);
        Ok(length)
    }
}

/// The decompressors have their own words for a window that is too large.
pub(crate) fn naming_the_window(error: io::Error) -> io::Error {
    let text = error.to_string();
    match ["requires too much memory", "mem_limit_kb"].iter().any(|words| text.contains(words)) {
        true => io::Error::other("its compression needs a window past the limit of 128 MiB"),
        false => error,
    }
}

/// Opens a pipe without waiting for a writer. With none, it reads as empty.
pub(crate) fn open_pipe(path: &Path) -> io::Result<File> {
    let pipe =
        rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    rustix::fs::fcntl_setfl(&pipe, OFlags::empty())?;
    Ok(pipe.into())
}
