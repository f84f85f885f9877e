use std::io;
use std::path::PathBuf;

use gpuwhy_sys::maps::{self, Mapping};
use itertools::Itertools;

use crate::folder::Entry;

/// The program and the libraries that a process has loaded, in whichever container it runs.
pub(crate) fn mapped_files(pid: u32) -> io::Result<Vec<Entry>> {
    let maps = maps::mapped_files(pid).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => io::Error::other("there is no such process"),
        io::ErrorKind::PermissionDenied => {
            io::Error::other("it is another user's; run gpuwhy as that user, or as root")
        }
        _ => error,
    })?;
    let entry = |Mapping { addresses: (start, end), name, .. }| {
        // A deleted or replaced file can be read only through map_files, as root.
        let path = PathBuf::from(if name.ends_with(" (deleted)") {
            format!("/proc/{pid}/map_files/{start:x}-{end:x}")
        } else {
            format!("/proc/{pid}/root{name}")
        });
        Entry { bytes: path.metadata().map_or(0, |found| found.len()), path, name }
    };
    let code = maps.into_iter().filter(|file| file.is_code).unique_by(|file| file.name.clone());
    Ok(code.map(entry).collect())
}
