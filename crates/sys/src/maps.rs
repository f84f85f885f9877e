//! The files that a process has mapped.

use std::io;

use procfs_core::FromBufRead;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMaps};

pub struct Mapping {
    /// The start and the end.
    pub addresses: (u64, u64),
    /// Of its start in the file.
    pub offset: u64,
    pub is_code: bool,
    pub name: String,
}

/// Without devices and shared memory.
pub fn mapped_files(pid: u32) -> io::Result<Vec<Mapping>> {
    let bytes = std::fs::read(format!("/proc/{pid}/maps"))?;
    let maps = MemoryMaps::from_buf_read(String::from_utf8_lossy(&bytes).as_bytes());
    let files = maps.map_err(io::Error::other)?.into_iter().filter_map(|map| {
        let MMapPath::Path(path) = map.pathname else { return None };
        let name = path.into_os_string().into_string().ok()?;
        let is_code = map.perms.contains(MMPermissions::EXECUTE);
        let is_file =
            name.starts_with('/') && !name.starts_with("/dev/") && !name.starts_with("/memfd:");
        is_file.then_some(Mapping { addresses: map.address, offset: map.offset, is_code, name })
    });
    Ok(files.collect())
}
