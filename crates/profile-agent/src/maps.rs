//! This process's mappings, parsed by hand since the agent must stay small and run on glibc 2.17.

use std::ffi::c_int;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

pub(crate) struct Mapping {
    pub addresses: Range<usize>,
    pub protection: c_int,
    /// Of its start in the file.
    pub offset: usize,
    pub path: String,
}

impl Mapping {
    pub(crate) fn is_library(&self, name: &str) -> bool {
        self.path.rsplit('/').next().is_some_and(|file| file.starts_with(name))
    }
}

/// Unlike `std::fs::read`, it does not ask for the file's metadata.
pub(crate) fn read(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path).ok()?.take(u64::MAX).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

pub(crate) fn current() -> Vec<Mapping> {
    let text = read("/proc/self/maps".as_ref()).unwrap_or_default();
    String::from_utf8_lossy(&text).lines().filter_map(parse).collect()
}

fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let address = |hex: &str| usize::from_str_radix(hex, 16).ok();
    let bits = [libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC];
    let granted = fields.next()?.chars().zip(bits).filter(|(letter, _)| *letter != '-');
    Some(Mapping {
        addresses: address(start)?..address(end)?,
        protection: granted.map(|(_, bit)| bit).sum(),
        offset: address(fields.next()?)?,
        path: fields.nth(2).unwrap_or_default().trim_start().to_owned(),
    })
}
