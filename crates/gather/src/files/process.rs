use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use super::folder::Entry;

/// A file that a process has mapped.
pub(crate) struct Mapping<'a> {
    addresses: &'a str,
    pub is_code: bool,
    pub name: &'a str,
}

pub(crate) fn read_maps(pid: u32) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/maps"))?).into_owned())
}

pub(crate) fn mappings(maps: &str) -> impl Iterator<Item = Mapping<'_>> {
    maps.lines().filter_map(|line| {
        let mut fields = line.splitn(6, ' ');
        let (addresses, is_code) = (fields.next()?, fields.next()?.contains('x'));
        let name = fields.nth(3)?.trim_start();
        let is_file = name.starts_with('/')
            && !["/dev/", "/memfd:", "/SYSV"].iter().any(|start| name.starts_with(start));
        is_file.then_some(Mapping { addresses, is_code, name })
    })
}

/// The program and the libraries that a process has loaded, in whichever container it runs.
pub(crate) fn mapped_files(pid: u32) -> io::Result<Vec<Entry>> {
    let maps = read_maps(pid).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => io::Error::other("there is no such process"),
        io::ErrorKind::PermissionDenied => {
            io::Error::other("it is another user's; run gpuwhy as that user, or as root")
        }
        _ => error,
    })?;
    let mut seen = BTreeSet::new();
    let entry = |Mapping { addresses, name, .. }| {
        // A file that has been replaced since is reachable only through its mapping, and by root.
        let path = PathBuf::from(if name.ends_with(" (deleted)") {
            let ends = addresses.split('-').map(|address| address.trim_start_matches('0'));
            format!("/proc/{pid}/map_files/{}", ends.collect::<Vec<_>>().join("-"))
        } else {
            format!("/proc/{pid}/root{name}")
        });
        Entry { bytes: path.metadata().map_or(0, |found| found.len()), path, name: name.to_owned() }
    };
    Ok(mappings(&maps).filter(|file| file.is_code && seen.insert(file.name)).map(entry).collect())
}
