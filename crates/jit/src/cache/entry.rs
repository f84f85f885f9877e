//! One file of the cache: a header, a key that holds the PTX, and the cubin.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpuwhy_evidence::Arch;
use gpuwhy_fatbin::{Ptx, number};
use memchr::memmem;

pub(crate) const MAGIC: u64 = 0x41;
pub(crate) const HEADER_BYTES: u64 = 28;
/// Enough for the header and the words with which the key starts.
pub(crate) const HEAD_BYTES: u64 = 96;
/// A key ends with padding and the options.
const MAX_KEY_TAIL_BYTES: u64 = 1024;
const KERNEL_SEARCH_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct Entry {
    pub path: PathBuf,
    pub size_bytes: u64,
    pub modified: Option<SystemTime>,
}

/// What the start of an entry says.
#[derive(Clone, Debug, PartialEq)]
pub struct Stamp {
    /// When the driver's compiler was built, as YYYY-MM-DD.
    pub date: String,
    /// As HH:MM:SS.
    pub time: Option<String>,
    pub target: Option<Arch>,
    /// Whether the file is as long as its header says.
    pub is_whole: bool,
    /// The place of the PTX and the options in the file.
    ptx_at: u64,
    key_end: u64,
}

/// The files of a cache are `X/Y/ZZZ...`, named by a hash in hex.
pub fn entries(cache: &Path) -> impl Iterator<Item = Entry> + use<> {
    let children = |folder: PathBuf| {
        let listed = folder.read_dir().into_iter().flatten().flatten();
        let mut paths: Vec<PathBuf> = listed.map(|child| child.path()).collect();
        paths.sort();
        paths
    };
    let is_bucket = |folder: &PathBuf| folder.file_name().is_some_and(|name| name.len() == 1);
    let buckets = children(cache.into()).into_iter().filter(is_bucket).flat_map(children);
    buckets.filter(is_bucket).flat_map(children).filter_map(Entry::at)
}

/// [`entries`] passes over what it cannot list, so this says whether there is any such thing.
pub fn check_readable(cache: &Path) -> io::Result<()> {
    let children = match cache.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        other => other?,
    };
    let mut buckets = children.flatten().filter(|own| {
        own.file_name().len() == 1 && own.file_type().is_ok_and(|kind| kind.is_dir())
    });
    buckets.try_for_each(|bucket| check_readable(&bucket.path()))
}

pub(crate) fn name_of(hash: u64) -> String {
    format!("{:x}/{:x}/{:014x}", hash >> 60, hash >> 56 & 15, hash << 8 >> 8)
}

/// `None` for any other path, and so for all that lead out of the cache.
pub(crate) fn hash_of(name: &str) -> Option<u64> {
    let [first, second, rest] = name.split('/').collect::<Vec<_>>()[..] else { return None };
    let digits = [first, second, rest].concat();
    let is_hex = digits.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
    (is_hex && first.len() == 1 && second.len() == 1 && rest.len() == 14)
        .then(|| u64::from_str_radix(&digits, 16).ok())?
}

impl Entry {
    pub fn at(path: PathBuf) -> Option<Self> {
        let metadata = path.metadata().ok().filter(|found| found.is_file())?;
        Some(Self { path, size_bytes: metadata.len(), modified: metadata.modified().ok() })
    }

    /// Its path in its cache.
    pub(crate) fn name(&self) -> String {
        let mut parts: Vec<_> =
            self.path.iter().rev().take(3).map(|part| part.to_string_lossy()).collect();
        parts.reverse();
        parts.join("/")
    }

    /// What it counts for in the index, and against the limit.
    pub(crate) fn counted_bytes(&self) -> u64 {
        self.size_bytes.saturating_sub(HEADER_BYTES)
    }

    fn start(&self, bytes: u64) -> io::Result<Vec<u8>> {
        let mut start = Vec::new();
        File::open(&self.path)?.take(bytes).read_to_end(&mut start).map(|_| start)
    }

    /// `None` if it is of an unknown format.
    pub fn stamp(&self) -> Option<Stamp> {
        Stamp::parse(&self.start(HEAD_BYTES).ok()?, self.size_bytes)
    }

    /// About how much PTX it was compiled from. Its key is that, and a few words.
    pub fn ptx_bytes(&self) -> Option<u64> {
        const WORDS_BYTES: u64 = 32;
        let header = self.start(12).ok().filter(|header| number(header, 0, 4) == MAGIC)?;
        number(&header, 4, 8).checked_sub(WORDS_BYTES)
    }

    pub(crate) fn first_kernel(&self) -> Option<String> {
        let start = self.start(KERNEL_SEARCH_BYTES).ok()?;
        let name = &start[memmem::find(&start, b".entry ")? + b".entry ".len()..];
        let is_letter = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_$".contains(byte);
        Some(name.iter().take_while(is_letter).take(4000).map(|byte| char::from(*byte)).collect())
    }

    /// The options that follow the PTX in the key, if it is this PTX.
    pub(crate) fn options_after(&self, stamp: &Stamp, ptx: &Ptx) -> Option<String> {
        let mut key = vec![0; stamp.key_end.checked_sub(stamp.ptx_at)? as usize];
        File::open(&self.path).ok()?.read_exact_at(&mut key, stamp.ptx_at).ok()?;
        let tail = str::from_utf8(key.strip_prefix(ptx.text.as_slice())?).ok()?;
        let options = tail.trim_start_matches('\0').trim();
        (options.is_empty() || options.starts_with('-')).then(|| options.to_owned())
    }
}

impl Stamp {
    /// A key starts like `Jul  7 202612:14:08HOST64sm_90`.
    pub(crate) fn parse(head: &[u8], size_bytes: u64) -> Option<Self> {
        const MONTHS: &str = "JanFebMarAprMayJunJulAugSepOctNovDec";
        (number(head, 0, 4) == MAGIC).then_some(())?;
        let key = head.get(HEADER_BYTES as usize..)?;
        let text = |span: std::ops::Range<usize>| str::from_utf8(key.get(span)?).ok();
        let month = MONTHS.find(text(0..3)?).filter(|at| at % 3 == 0)? / 3 + 1;
        let (day, year): (u8, u16) = (text(3..6)?.trim().parse().ok()?, text(7..11)?.parse().ok()?);
        let is_time = |time: &&str| time.bytes().all(|byte| byte.is_ascii_digit() || byte == b':');
        let target_at = memmem::find(key, b"sm_").unwrap_or(key.len());
        let is_letter = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
        let ptx_at = target_at + key[target_at..].iter().take_while(is_letter).count();
        let key_end = HEADER_BYTES.saturating_add(number(head, 4, 8));
        Some(Self {
            date: format!("{year}-{month:02}-{day:02}"),
            time: text(11..19).filter(is_time).map(str::to_owned),
            target: text(target_at..ptx_at).and_then(|name| name.parse().ok()),
            is_whole: key_end.checked_add(number(head, 12, 8)) == Some(size_bytes),
            ptx_at: HEADER_BYTES + ptx_at as u64,
            key_end,
        })
    }

    /// The build of the driver's compiler. A driver uses the entries of its own alone.
    pub fn compiler(&self) -> String {
        format!("{} {}", self.date, self.time.as_deref().unwrap_or_default()).trim_end().to_owned()
    }

    pub fn is_by(&self, date: &str, time: Option<&str>) -> bool {
        self.date == date && self.time.as_deref() == time
    }

    pub(crate) fn is_for(&self, gpu: Arch) -> bool {
        self.target.is_some_and(|target| target.number == gpu.number)
    }
}

/// Finds entries by the PTX in their keys, reading only those of about the right length.
pub(crate) struct ByPtx(Vec<(u64, Entry, Stamp)>);

impl ByPtx {
    pub(crate) fn new(entries: &[Entry]) -> Self {
        let sized = |entry: &Entry| {
            let stamp = entry.stamp().filter(|stamp| stamp.is_whole)?;
            Some((stamp.key_end.checked_sub(stamp.ptx_at)?, entry.clone(), stamp))
        };
        let mut all: Vec<_> = entries.iter().filter_map(sized).collect();
        all.sort_by_key(|(length, ..)| *length);
        Self(all)
    }

    /// `ptx_bytes` is the size in the fat binary, which includes a little padding.
    pub(crate) fn candidates(&self, ptx_bytes: u64) -> impl Iterator<Item = (&Entry, &Stamp)> {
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
            stamp.is_whole && stamp.is_for(Arch::new(90)) && head[stamp.ptx_at as usize] == b'\n'
        );
        assert!(!Stamp::parse(&head, 5000).unwrap().is_whole);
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
