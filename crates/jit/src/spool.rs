//! Holds PTX and cubins in an unnamed temporary file, so that memory does not grow with the input.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use gpuwhy_fatbin::{Container, Entry, Ptx, PtxSink};
use sha2::{Digest, Sha256};

use crate::{Targets, lock};

type Checksum = [u8; 32];

pub struct Spool {
    /// A container with machine code for all of these is not stored. With `None`, every one is.
    targets: Option<Targets>,
    file: File,
    /// The file's length, and where each piece of code is, by its SHA-256.
    index: Mutex<(u64, HashMap<Checksum, Range<u64>>)>,
    listings: Mutex<Vec<Arc<[Container]>>>,
}

fn write_error(error: io::Error) -> io::Error {
    let folder = std::env::temp_dir();
    io::Error::other(format!("cannot write in {}: {error}; set TMPDIR", folder.display()))
}

impl Spool {
    pub fn new(targets: Option<Targets>) -> Result<Self> {
        let file = tempfile::tempfile().map_err(write_error)?;
        Ok(Self { targets, file, index: Mutex::default(), listings: Mutex::default() })
    }

    /// Saves a file's containers, and returns the id with which to get them back.
    pub fn add_listing(&self, containers: &[Container]) -> usize {
        let mut listings = lock(&self.listings);
        listings.push(containers.into());
        listings.len() - 1
    }

    pub(crate) fn listing(&self, id: Option<usize>) -> Arc<[Container]> {
        id.and_then(|id| lock(&self.listings).get(id).cloned()).unwrap_or_default()
    }

    pub(crate) fn read(&self, span: &Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (span.end - span.start) as usize];
        self.file.read_exact_at(&mut bytes, span.start).map(|()| bytes)
    }

    pub(crate) fn ptx(&self, container: &Container, entry: &Entry) -> Result<Ptx> {
        let stored = self.read(container.stored_ptx.as_ref().context("its PTX was not read")?)?;
        gpuwhy_fatbin::read_ptx(&stored, entry).map_err(anyhow::Error::msg)
    }
}

impl PtxSink for Spool {
    fn wants(&self, entries: &[Entry]) -> bool {
        let Some(targets) = &self.targets else { return true };
        targets.gpus.iter().any(|gpu| !targets.is_native(entries, *gpu))
    }

    /// Identical code gets the same span, which is how it comes to be compiled only once.
    fn store(&self, code: &[u8]) -> io::Result<Range<u64>> {
        let checksum = Sha256::digest(code).into();
        let (length, spans) = &mut *lock(&self.index);
        if let Some(span) = spans.get(&checksum) {
            return Ok(span.clone());
        }
        self.file.write_all_at(code, *length).map_err(write_error)?;
        let span = *length..*length + code.len() as u64;
        *length = span.end;
        spans.insert(checksum, span.clone());
        Ok(span)
    }
}
