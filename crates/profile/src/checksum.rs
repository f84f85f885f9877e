//! The size and SHA-256 of a file that a job wrote.

use std::fs::File;
use std::io;
use std::path::Path;

use gpuwhy_evidence::{FindingId, OutputFile, Skipped};

pub(crate) fn hash(path: &Path, skipped: &mut Vec<Skipped>) -> OutputFile {
    let name = path.display().to_string();
    let reason = |error| format!("{name} cannot be read: {error}");
    let skip = |error| skipped.push(Skipped::new(FindingId::OutputDiffers, reason(error)));
    let (bytes, sha256) = read(path).map_err(skip).ok().unzip();
    OutputFile { path: name, bytes, sha256 }
}

fn read(path: &Path) -> io::Result<(u64, String)> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    gpuwhy_sys::copy_hashed(&mut File::open(path)?, &mut io::sink())
}
