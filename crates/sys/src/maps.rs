//! The files that a process has mapped.

use std::io;

/// A file that a process has mapped.
pub struct Mapping<'a> {
    pub addresses: &'a str,
    pub is_code: bool,
    pub name: &'a str,
}

pub fn read_maps(pid: u32) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/maps"))?).into_owned())
}

pub fn mappings(maps: &str) -> impl Iterator<Item = Mapping<'_>> {
    maps.lines().filter_map(|line| {
        let mut fields = line.splitn(6, ' ');
        let (addresses, is_code) = (fields.next()?, fields.next()?.contains('x'));
        let name = fields.nth(3)?.trim_start();
        let is_file = name.starts_with('/')
            && !["/dev/", "/memfd:", "/SYSV"].iter().any(|start| name.starts_with(start));
        is_file.then_some(Mapping { addresses, is_code, name })
    })
}
