//! Limits that keep an archive bomb from using up time and memory. docs/scan.md lists them all.

use std::io::{self, Read};
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::Progress;

/// A wheel in a compressed layer of a compressed image is at depth 6.
pub(crate) const MAX_DEPTH: u32 = 10;
/// The largest real library is under 3 GiB.
const MAX_MEMBER_BYTES: u64 = 32 << 30;
/// 128 MiB, which is the window of `zstd --ultra -22`. The dictionary of `xz -9` is 64 MiB.
pub(crate) const MAX_WINDOW_LOG: u32 = 27;
/// Real inputs expand three to ten times.
const MAX_EXPANSION: i64 = 100;
const BASE_OUTPUT_BYTES: i64 = 1 << 30;
const MAX_TOTAL_DOCUMENT_BYTES: i64 = 64 << 20;

pub(crate) fn check_member_size(name: &str, bytes: u64) -> io::Result<()> {
    if bytes > MAX_MEMBER_BYTES {
        return Err(io::Error::other(format!("{name} claims a size past the limit of 32 GiB")));
    }
    Ok(())
}

/// What one input file or stream may still use, at all levels of nesting together.
pub(crate) struct Budget<'a> {
    /// The output of decompressors.
    output_bytes: AtomicI64,
    /// An image's JSON documents, which stay in memory until all of it has been read.
    document_bytes: AtomicI64,
    progress: &'a Progress,
}

impl<'a> Budget<'a> {
    pub(crate) fn new(file_bytes: u64, progress: &'a Progress) -> Self {
        let expanded = i64::try_from(file_bytes).unwrap_or(0).saturating_mul(MAX_EXPANSION);
        let output_bytes = BASE_OUTPUT_BYTES.saturating_add(expanded).into();
        Self { output_bytes, document_bytes: MAX_TOTAL_DOCUMENT_BYTES.into(), progress }
    }

    /// Raises the budget as a stream of unknown size arrives.
    pub(crate) fn meter_input(&self, reader: impl Read) -> impl Read {
        Metered { reader, budget: self, is_output: false }
    }

    /// Charges a decompressor's output to the budget, and counts it as progress.
    pub(crate) fn meter_output(&self, reader: impl Read) -> impl Read {
        Metered { reader, budget: self, is_output: true }
    }

    /// Returns false if there is no room for a document of this size.
    pub(crate) fn reserve_document(&self, bytes: u64) -> bool {
        self.document_bytes.fetch_sub(bytes as i64, Relaxed) >= bytes as i64
    }
}

struct Metered<'a, R> {
    reader: R,
    budget: &'a Budget<'a>,
    is_output: bool,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.budget.output_bytes.load(Relaxed) < 0 {
            return Err(io::Error::other(
                "it expands past the limit of 1 GiB plus 100 times its size",
            ));
        }
        let length = self.reader.read(buffer).map_err(explain_window_error)?;
        if self.is_output {
            self.budget.output_bytes.fetch_sub(length as i64, Relaxed);
            self.budget.progress.bytes.fetch_add(length as u64, Relaxed);
        } else {
            self.budget.output_bytes.fetch_add(length as i64 * MAX_EXPANSION, Relaxed);
        }
        Ok(length)
    }
}

/// Replaces the messages of the zstd and xz decoders, which do not name the limit.
fn explain_window_error(error: io::Error) -> io::Error {
    let text = error.to_string();
    if text.contains("requires too much memory") || text.contains("mem_limit_kb") {
        return io::Error::other("its compression needs a window past the limit of 128 MiB");
    }
    error
}
