//! A look inside one cubin or one PTX text, in a container or as a file of its own.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use memchr::memmem;

use crate::container::{MAX_CODE_BYTES, MAX_OPENED_BYTES};
use crate::{Container, Entry, Kind, Place, Reader, Result, layout, malformed, number};

pub(crate) const CUBIN_MACHINE: u64 = 190;
/// From CUDA 12.8 for sm_100, and from 13 for everything.
const NEW_LAYOUT: u8 = 0x41;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Compression {
    None,
    Lz4,
    Zstandard,
    /// An older scheme, or obfuscation.
    Unknown,
}

impl Compression {
    pub(crate) fn of_flags(flags: u64) -> Self {
        let known = [(0x1_1000, Self::Unknown), (0x2000, Self::Lz4), (0x8000, Self::Zstandard)];
        known
            .into_iter()
            .find(|(bits, _)| flags & bits != 0)
            .map_or(Self::None, |(_, compression)| compression)
    }

    pub(crate) fn undo(
        self,
        packed: &[u8],
        bytes: usize,
    ) -> std::result::Result<Option<Vec<u8>>, ()> {
        match self {
            Self::None => Ok(Some(packed.to_vec())),
            Self::Lz4 => lz4_flex::block::decompress(packed, bytes).map(Some).map_err(drop),
            Self::Zstandard => zstd::bulk::decompress(packed, bytes).map(Some).map_err(drop),
            Self::Unknown => Ok(None),
        }
    }
}

/// In doubt it has some: a container is only ever ignored on proof.
pub(crate) fn has_kernels(kind: Kind, code: &[u8]) -> bool {
    let has = |text: &str| memmem::find(code, text.as_bytes()).is_some();
    match kind {
        Kind::Cubin if code.starts_with(b"\x7fELF") => has(".text."),
        Kind::Ptx if has(".target") => has(".entry") || has(".func"),
        _ => true,
    }
}

/// Hashes of the kernels' names. A cubin has a section `.text.NAME` for each.
pub(crate) fn kernels(kind: Kind, code: &[u8]) -> Vec<u64> {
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
    let length = rest
        .iter()
        .take(32)
        .take_while(|byte| byte.is_ascii_alphanumeric() || b"._".contains(byte))
        .count();
    str::from_utf8(&rest[..length]).ok()
}

fn dotted<T: std::str::FromStr>(text: &str) -> Option<(T, T)> {
    let (major, minor) = text.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// `sm_90a` as 90 and `a`.
fn target(word: &str) -> Option<(u32, Option<char>)> {
    let name = word.strip_prefix("sm_").or(word.strip_prefix("compute_"))?;
    let digits = name.strip_suffix(['a', 'f']).unwrap_or(name);
    Some((
        digits.parse().ok().filter(|arch| (10..1000).contains(arch))?,
        name[digits.len()..].chars().next(),
    ))
}

pub(crate) fn toolkit(cubin: &[u8]) -> Option<(u32, u32)> {
    cubin.starts_with(b"\x7fELF").then_some(())?;
    if cubin.get(7) == Some(&NEW_LAYOUT) {
        return dotted(word_after(cubin, "tools, release ")?);
    }
    Some(number(cubin, 20, 4) as u32)
        .filter(|version| (50..200).contains(version))
        .map(|version| (version / 10, version % 10))
}

/// PTX must open with `.version` and then `.target`; only comments may come first.
pub(crate) fn ptx_header(head: &[u8]) -> Option<Entry> {
    let mut rest = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii_start();
    while let Some(end) = [(b"//", &b"\n"[..]), (b"/*", b"*/")]
        .iter()
        .find(|(start, _)| rest.starts_with(*start))
        .map(|(_, end)| *end)
    {
        rest = rest[memmem::find(rest, end)? + end.len()..].trim_ascii_start();
    }
    rest.starts_with(b".version").then_some(())?;
    let (arch, suffix) = target(word_after(rest, ".target")?)?;
    Some(Entry {
        kind: Kind::Ptx,
        arch,
        suffix,
        version: dotted(word_after(rest, ".version")?)?,
        bytes: 0,
    })
}

/// What the ELF header of a cubin says; `cubin` may be its start only.
pub(crate) fn cubin_header(cubin: &[u8]) -> Option<Entry> {
    (cubin.len() >= 52 && number(cubin, 18, 2) == CUBIN_MACHINE).then_some(())?;
    let flags = number(cubin, if cubin[4] == 1 { 36 } else { 48 }, 4) as u32;
    let (arch, suffix) = if cubin[7] == NEW_LAYOUT {
        // These flags have no room for the suffix, but the assembler's options are in a note.
        (
            flags >> 8 & 0xff,
            word_after(cubin, "-arch ").and_then(target).and_then(|(_, suffix)| suffix),
        )
    } else {
        // Before sm_90 that bit meant something else.
        (flags & 0xff, (flags & 0x800 != 0 && flags & 0xff >= 90).then_some('a'))
    };
    (arch >= 10).then_some(Entry { kind: Kind::Cubin, arch, suffix, version: (0, 0), bytes: 0 })
}

impl Reader<'_> {
    fn add_bare(&mut self, entry: Entry, start: u64, kept: Option<Range<u64>>) {
        let span = start..start.saturating_add(entry.bytes);
        let container = Container::new(Place::Loadable, vec![entry], span);
        self.listing.containers.push(Container { kept, ..container });
    }

    pub(crate) fn bare_ptx(&mut self, head: &[u8], span: Range<u64>) -> Result<()> {
        let Some(entry) = ptx_header(head) else { return Ok(()) };
        let mut kept = None;
        if let Some(keeper) = self.keeper.filter(|keeper| keeper.wants(&[entry])) {
            let wanted = (span.end - span.start).min(MAX_CODE_BYTES) as usize;
            let text = self.input.view(span.start, wanted, wanted)?;
            kept = Some(keeper.keep(&text[..text.len().min(wanted)])?);
        }
        let mut end = span.end;
        if end == u64::MAX {
            end = span.start;
            while let length @ 1.. = self.input.view(end, 1, 1)?.len() {
                end += length as u64;
            }
        }
        self.add_bare(Entry { bytes: end - span.start, ..entry }, span.start, kept);
        Ok(())
    }

    pub(crate) fn bare_cubin(&mut self, span: Range<u64>) -> Result<()> {
        let wanted = (span.end - span.start).min(MAX_OPENED_BYTES) as usize;
        let view = self.input.view(span.start, wanted, wanted)?;
        let cubin = &view[..view.len().min(wanted)];
        let length = if span.end == u64::MAX && cubin.len() < wanted {
            cubin.len() as u64
        } else {
            span.end - span.start
        };
        if layout::SectionTable::of_elf(cubin, span.start)?
            .is_some_and(|table| table.end() > length)
        {
            return malformed("cubin's section table", span.start, crate::CUT_SHORT);
        }
        let Some(entry) = cubin_header(cubin) else {
            return malformed("cubin's header", span.start, "names an impossible architecture");
        };
        self.listing.toolkit = self.listing.toolkit.max(toolkit(cubin));
        self.add_bare(Entry { bytes: length, ..entry }, span.start, None);
        Ok(())
    }
}
