//! An entry is one file of the JIT cache. It has a header, a key and a value. The key holds the
//! compiler's build time, the target, the PTX and the options, and the value is the cubin.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpuwhy_evidence::Arch;
use gpuwhy_fatbin::{Ptx, le_uint};
use gpuwhy_sys::machine::read_start;
use itertools::Itertools;
use memchr::memmem;
use walkdir::{DirEntry, WalkDir};

pub(super) const MAGIC: u64 = 0x41;
pub(super) const HEADER_BYTES: u64 = 28;
/// Enough for the header and for the part of the key before the PTX.
pub(super) const HEAD_BYTES: u64 = 96;
/// The most that padding and options add to a key after its PTX.
const MAX_KEY_TAIL_BYTES: u64 = 1024;
const KERNEL_SEARCH_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct Entry {
    pub path: PathBuf,
    pub size_bytes: u64,
    pub modified: Option<SystemTime>,
}

/// Which compiler made an entry, and for which GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct Stamp {
    /// When the driver's compiler was built, as YYYY-MM-DD.
    pub date: String,
    /// As HH:MM:SS.
    pub time: Option<String>,
    pub target: Option<Arch>,
    /// Whether the file is as long as its header says.
    pub is_complete: bool,
    /// Where the PTX and the options are in the file.
    ptx_at: u64,
    key_end: u64,
}

/// Entries are named `X/Y/ZZZ...` by a hash in hex, so only one-letter folders are entered.
fn walk(cache: WalkDir) -> impl Iterator<Item = walkdir::Result<DirEntry>> {
    let walk = cache.max_depth(3).sort_by_file_name();
    walk.into_iter().filter_entry(|at| matches!(at.depth(), 0 | 3) || at.file_name().len() == 1)
}

/// Skips folders that cannot be read. [`check_readable`] reports those.
pub fn entries(cache: &Path) -> impl Iterator<Item = Entry> + use<> {
    let found = walk(WalkDir::new(cache).follow_links(true)).flatten();
    found.filter(|file| file.depth() == 3).filter_map(|file| Entry::at(file.into_path()))
}

pub fn check_readable(cache: &Path) -> io::Result<()> {
    // With a trailing slash, a file in place of the folder is an error too.
    let found = walk(WalkDir::new(cache.join("")));
    let mut errors = found.filter_map(|found| found.err()?.into_io_error());
    errors.find(|error| error.kind() != io::ErrorKind::NotFound).map_or(Ok(()), Err)
}

pub(super) fn name_of(hash: u64) -> String {
    format!("{:x}/{:x}/{:014x}", hash >> 60, hash >> 56 & 15, hash << 8 >> 8)
}

/// The inverse of [`name_of`]. Any other name gives `None`, including one that leaves the cache.
pub(super) fn hash_of(name: &str) -> Option<u64> {
    u64::from_str_radix(&name.replace('/', ""), 16).ok().filter(|hash| name_of(*hash) == name)
}

impl Entry {
    pub fn at(path: PathBuf) -> Option<Self> {
        let metadata = path.metadata().ok().filter(|found| found.is_file())?;
        Some(Self { path, size_bytes: metadata.len(), modified: metadata.modified().ok() })
    }

    /// Its path within the cache.
    pub(super) fn name(&self) -> String {
        let parts = Vec::from_iter(self.path.iter().map(|part| part.to_string_lossy()));
        parts[parts.len().saturating_sub(3)..].join("/")
    }

    pub(super) fn is_complete(&self) -> bool {
        self.stamp().is_some_and(|stamp| stamp.is_complete)
    }

    /// `None` if it is of an unknown format.
    pub fn stamp(&self) -> Option<Stamp> {
        Stamp::parse(&read_start(&self.path, HEAD_BYTES)?, self.size_bytes)
    }

    /// Estimates the size of its PTX from the length of the key.
    pub fn ptx_bytes(&self) -> Option<u64> {
        const KEY_OVERHEAD_BYTES: u64 = 32;
        let header = read_start(&self.path, 12).filter(|header| le_uint(header, 0, 4) == MAGIC)?;
        le_uint(&header, 4, 8).checked_sub(KEY_OVERHEAD_BYTES)
    }

    pub(super) fn first_kernel(&self) -> Option<String> {
        let start = read_start(&self.path, KERNEL_SEARCH_BYTES)?;
        let name = &start[memmem::find(&start, b".entry ")? + b".entry ".len()..];
        let is_in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_$".contains(byte);
        Some(name.iter().take_while(is_in_name).take(4000).map(|byte| char::from(*byte)).collect())
    }

    /// The options in the key, if the entry was compiled from this PTX.
    pub(super) fn options_for(&self, stamp: &Stamp, ptx: &Ptx) -> Option<String> {
        let mut key = vec![0; stamp.key_end.checked_sub(stamp.ptx_at)? as usize];
        File::open(&self.path).ok()?.read_exact_at(&mut key, stamp.ptx_at).ok()?;
        let tail = str::from_utf8(key.strip_prefix(ptx.text.as_slice())?).ok()?;
        let options = tail.trim_start_matches('\0').trim();
        (options.is_empty() || options.starts_with('-')).then(|| options.to_owned())
    }
}

impl Stamp {
    /// A key starts like `Jul  7 202612:14:08HOST64sm_90`.
    pub(super) fn parse(head: &[u8], size_bytes: u64) -> Option<Self> {
        const MONTHS: &str = "JanFebMarAprMayJunJulAugSepOctNovDec";
        let key = head.get(HEADER_BYTES as usize..).filter(|_| le_uint(head, 0, 4) == MAGIC)?;
        let text = |span: std::ops::Range<usize>| str::from_utf8(key.get(span)?).ok();
        let month = MONTHS.find(text(0..3)?).filter(|at| at % 3 == 0)? / 3 + 1;
        let (day, year): (u8, u16) = (text(3..6)?.trim().parse().ok()?, text(7..11)?.parse().ok()?);
        let is_time = |time: &&str| time.bytes().all(|byte| byte.is_ascii_digit() || byte == b':');
        let target_at = memmem::find(key, b"sm_").unwrap_or(key.len());
        let is_in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
        let ptx_at = target_at + key[target_at..].iter().take_while(is_in_name).count();
        let key_end = HEADER_BYTES.saturating_add(le_uint(head, 4, 8));
        Some(Self {
            date: format!("{year}-{month:02}-{day:02}"),
            time: text(11..19).filter(is_time).map(str::to_owned),
            target: text(target_at..ptx_at).and_then(|name| name.parse().ok()),
            is_complete: key_end.checked_add(le_uint(head, 12, 8)) == Some(size_bytes),
            ptx_at: HEADER_BYTES + ptx_at as u64,
            key_end,
        })
    }

    /// The compiler's build time. A driver uses only entries that its own compiler made.
    pub(super) fn compiler(&self) -> String {
        format!("{} {}", self.date, self.time.as_deref().unwrap_or_default()).trim_end().to_owned()
    }

    pub fn has_compiler(&self, date: &str, time: &Option<String>) -> bool {
        self.date == date && self.time == *time
    }

    pub(super) fn is_for(&self, gpu: Arch) -> bool {
        self.target.is_some_and(|target| target.number == gpu.number)
    }
}

/// Complete entries, sorted by the length of their PTX, so that a search reads only a few of them.
pub(super) struct PtxLookup(Vec<(u64, Entry, Stamp)>);

impl PtxLookup {
    pub(super) fn new(entries: &[Entry]) -> Self {
        let sized = |entry: &Entry| {
            let stamp = entry.stamp().filter(|stamp| stamp.is_complete)?;
            Some((stamp.key_end.checked_sub(stamp.ptx_at)?, entry.clone(), stamp))
        };
        Self(entries.iter().filter_map(sized).sorted_by_key(|(length, ..)| *length).collect())
    }

    /// `ptx_bytes` is the size in the fat binary, which includes a little padding.
    pub(super) fn candidates(&self, ptx_bytes: u64) -> impl Iterator<Item = (&Entry, &Stamp)> {
        let first = self.0.partition_point(|(length, ..)| *length < ptx_bytes.saturating_sub(16));
        let near = self.0[first..].iter();
        near.take_while(move |(length, ..)| *length <= ptx_bytes + MAX_KEY_TAIL_BYTES)
            .map(|(_, entry, stamp)| (entry, stamp))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn head(key: &[u8]) -> Vec<u8> {
        [&[0x41, 0, 0, 0][..], &(key.len() as u64).to_le_bytes(), &[0; 16], key].concat()
    }

    #[test]
    fn a_key_names_its_compiler_and_target() {
        let head = head(b"Jul  7 202612:14:08HOST64sm_90a\n.version 9.0");
        let stamp = Stamp::parse(&head, head.len() as u64).unwrap();
        assert_eq!(stamp.compiler(), "2026-07-07 12:14:08");
        assert!(
            stamp.is_complete
                && stamp.is_for(Arch::new(90))
                && head[stamp.ptx_at as usize] == b'\n'
        );
        assert!(!Stamp::parse(&head, 5000).unwrap().is_complete);
    }

    #[test]
    fn only_the_drivers_names_have_a_hash() {
        assert_eq!(hash_of("0/a/7a6fc256d78d68"), Some(0x0a7a_6fc2_56d7_8d68));
        for name in ["../0/1", "0/1/../2", "/0/1", "0/1/+2", "0/1/", "index", "0/1/A", "00/1/2"] {
            assert_eq!(hash_of(name), None, "{name}");
        }
    }

    proptest! {
        #[test]
        fn any_key_is_read_or_unknown(key in "(Jul  7 2026)?.{0,12}(sm_)?.{0,12}", size: u64) {
            let head = head(key.as_bytes());
            prop_assert!(Stamp::parse(&head, size).is_none_or(|stamp| stamp.ptx_at <= head.len() as u64));
        }
    }
}
