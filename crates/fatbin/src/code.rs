//! Reads the target, CUDA version and kernel names from one cubin or one PTX text.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use memchr::memmem;
use object::elf::{ELFMAG, EM_CUDA};

use crate::container::{MAX_CODE_BYTES, MAX_INSPECTED_BYTES};
use crate::sections::SectionTable;
use crate::{CodeSection, Container, Entry, Kind, Reader, Result, TRUNCATED, le_uint, malformed};

/// The OS ABI byte of cubins from CUDA 13, and of those for sm_100 and later from CUDA 12.8.
const NEW_ABI: u8 = 0x41;

/// Code that cannot be recognised counts as having kernels, so that it is never wrongly ignored.
pub(crate) fn has_kernels(kind: Kind, code: &[u8]) -> bool {
    let contains = |text: &str| memmem::find(code, text.as_bytes()).is_some();
    match kind {
        Kind::Cubin if code.starts_with(&ELFMAG) => contains(".text."),
        Kind::Ptx if contains(".target") => contains(".entry") || contains(".func"),
        _ => true,
    }
}

/// Hashes the kernels' names. A cubin has a section `.text.NAME` for each kernel.
pub(crate) fn kernel_hashes(kind: Kind, code: &[u8]) -> Vec<u64> {
    let marker = if kind == Kind::Ptx { ".entry " } else { "\0.text." };
    let name_hash = |at: usize| {
        let rest = &code[at + marker.len()..];
        let name = rest.split(|byte| !byte.is_ascii_alphanumeric() && !b"_$".contains(byte)).next();
        BuildHasherDefault::<DefaultHasher>::default().hash_one(name)
    };
    let hashes: BTreeSet<u64> = memmem::find_iter(code, marker).map(name_hash).collect();
    hashes.into_iter().collect()
}

/// The word that follows the first `marker`.
fn word_after<'a>(bytes: &'a [u8], marker: &str) -> Option<&'a str> {
    let rest = bytes[memmem::find(bytes, marker.as_bytes())? + marker.len()..].trim_ascii_start();
    let is_in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"._".contains(byte);
    str::from_utf8(&rest[..rest.iter().take(32).take_while(is_in_word).count()]).ok()
}

fn parse_version<T: std::str::FromStr>(text: &str) -> Option<(T, T)> {
    let (major, minor) = text.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// Splits `sm_90a` into 90 and `a`.
fn parse_target(word: &str) -> Option<(u32, Option<char>)> {
    let name = word.strip_prefix("sm_").or(word.strip_prefix("compute_"))?;
    let digits = name.strip_suffix(['a', 'f']).unwrap_or(name);
    let arch = digits.parse().ok().filter(|arch| (10..1000).contains(arch))?;
    Some((arch, name[digits.len()..].chars().next()))
}

/// The CUDA version that built a cubin.
pub(crate) fn toolkit(cubin: &[u8]) -> Option<(u32, u32)> {
    if cubin.strip_prefix(&ELFMAG)?.get(3) == Some(&NEW_ABI) {
        return parse_version(word_after(cubin, "tools, release ")?);
    }
    // In older cubins, `e_version` is 118 for CUDA 11.8.
    let version = le_uint(cubin, 20, 4) as u32;
    (50..200).contains(&version).then_some((version / 10, version % 10))
}

/// PTX must start with `.version` and then `.target`. Only comments may come first.
pub(crate) fn ptx_header(head: &[u8]) -> Option<Entry> {
    let mut rest = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii_start();
    while !rest.starts_with(b".version") {
        let comment_end = match rest.get(..2)? {
            b"//" => "\n",
            b"/*" => "*/",
            _ => return None,
        };
        let end = memmem::find(rest, comment_end.as_bytes())? + comment_end.len();
        rest = rest[end..].trim_ascii_start();
    }
    let (arch, suffix) = parse_target(word_after(rest, ".target")?)?;
    let version = parse_version(word_after(rest, ".version")?)?;
    Some(Entry { kind: Kind::Ptx, arch, suffix, version, bytes: 0 })
}

/// Reads the target from the ELF header's flags. `cubin` may be only the start of the file.
pub(crate) fn cubin_header(cubin: &[u8]) -> Option<Entry> {
    if cubin.len() < 52 || le_uint(cubin, 18, 2) != EM_CUDA.0.into() {
        return None;
    }
    let flags = le_uint(cubin, if cubin[4] == 1 { 36 } else { 48 }, 4) as u32;
    let (arch, suffix) = if cubin[7] == NEW_ABI {
        // The flags lack the suffix, but a note records the options that ptxas was given.
        let target = word_after(cubin, "-arch ").and_then(parse_target);
        (flags >> 8 & 0xff, target.and_then(|(_, suffix)| suffix))
    } else {
        // Before sm_90, bit 0x800 meant something else.
        (flags & 0xff, (flags & 0x800 != 0 && flags & 0xff >= 90).then_some('a'))
    };
    (arch >= 10).then_some(Entry { kind: Kind::Cubin, arch, suffix, version: (0, 0), bytes: 0 })
}

impl Reader<'_> {
    /// Lists a `.ptx` or `.cubin` file as a container with one entry.
    fn add_bare(&mut self, entry: Entry, start: u64, stored_ptx: Option<Range<u64>>) {
        let span = start..start.saturating_add(entry.bytes);
        let container = Container::new(CodeSection::Loadable, vec![entry], span);
        self.listing.containers.push(Container { stored_ptx, ..container });
    }

    pub(crate) fn read_bare_ptx(&mut self, head: &[u8], span: Range<u64>) -> Result<()> {
        let Some(entry) = ptx_header(head) else { return Ok(()) };
        let sink = self.sink.filter(|sink| sink.wants(&[entry]));
        let stored = sink.map(|sink| sink.store(self.input.prefix(&span, MAX_CODE_BYTES)?));
        let stored = stored.transpose()?;
        let mut end = span.end;
        if end == u64::MAX {
            end = span.start;
            while let length @ 1.. = self.input.view(end, 1, 1)?.len() {
                end += length as u64;
            }
        }
        self.add_bare(Entry { bytes: end - span.start, ..entry }, span.start, stored);
        Ok(())
    }

    pub(crate) fn read_bare_cubin(&mut self, span: Range<u64>) -> Result<()> {
        let cubin = self.input.prefix(&span, MAX_INSPECTED_BYTES)?;
        let stream_has_ended = span.end == u64::MAX && (cubin.len() as u64) < MAX_INSPECTED_BYTES;
        let bytes = if stream_has_ended { cubin.len() as u64 } else { span.end - span.start };
        if SectionTable::locate(cubin, span.start)?.is_some_and(|table| table.end() > bytes) {
            return malformed("cubin's section table", span.start, TRUNCATED);
        }
        let Some(entry) = cubin_header(cubin) else {
            return malformed("cubin's header", span.start, "names an impossible architecture");
        };
        self.listing.toolkit = self.listing.toolkit.max(toolkit(cubin));
        self.add_bare(Entry { bytes, ..entry }, span.start, None);
        Ok(())
    }
}
