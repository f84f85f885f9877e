//! Lists the GPU code in a program, library, object or bare code file, and writes new entries.
//!
//! A listing reads only headers, apart from a few small entries, and trusts no size from the file.
//! docs/fat-binaries.md describes the format.

mod archive;
mod code;
mod container;
mod host;
mod input;
mod layout;
mod ptx;
mod search;
pub mod write;

use std::ops::Range;

pub use input::{Forward, Input, Positioned};
pub use layout::SUPERSEDED_SECTION;
pub use ptx::{Keeper, Ptx, read_ptx};

/// How much of a file [`identify`] wants to see.
pub const HEAD_BYTES: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the {structure} at byte {offset} {problem}")]
    Malformed { structure: &'static str, offset: u64, problem: &'static str },
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

fn malformed<T>(structure: &'static str, offset: u64, problem: &'static str) -> Result<T> {
    Err(Error::Malformed { structure, offset, problem })
}

const CUT_SHORT: &str = "runs past the end of the file, which may be truncated";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// An ELF executable or shared library, or a Windows one.
    Loadable,
    Object,
    Archive,
    /// An archive that only names its members.
    ThinArchive,
    FatBinary,
    Cubin,
    Ptx,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Cubin,
    Ptx,
    /// Input for link-time optimisation, which the driver does not load by itself.
    LinkTime,
    Unknown,
}

/// One piece of code, for one architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub kind: Kind,
    /// 90 for sm_90.
    pub arch: u32,
    /// `a` or `f`.
    pub suffix: Option<char>,
    /// For PTX, its ISA version.
    pub version: (u16, u16),
    /// Uncompressed.
    pub bytes: u64,
}

impl Entry {
    pub fn is_code(&self) -> bool {
        matches!(self.kind, Kind::Cubin | Kind::Ptx)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The runtime registers it, and the driver picks from it.
    Loadable,
    /// An input of the device link, from which the driver can link again.
    Relocatable,
    /// The library picks from it by rules of its own.
    Elsewhere,
    /// Left behind by baking, and never listed.
    Superseded,
}

/// The alternatives for one source file, of which the driver takes one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    pub place: Place,
    pub entries: Vec<Entry>,
    /// It was seen to have no kernels. The link step and files without kernels leave such ones.
    pub is_empty: bool,
    /// Hashes of its kernels' names, if an entry was opened.
    pub kernels: Vec<u64>,
    /// Where it is in the input.
    pub span: Range<u64>,
    /// Where a [`Keeper`] has put its PTX.
    pub kept: Option<Range<u64>>,
}

impl Container {
    fn new(place: Place, entries: Vec<Entry>, span: Range<u64>) -> Self {
        Self { place, entries, is_empty: false, kernels: Vec::new(), span, kept: None }
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Listing {
    pub containers: Vec<Container>,
    /// The newest toolkit among the cubins that were opened.
    pub toolkit: Option<(u32, u32)>,
    /// Whether code outside the usual sections would have been found.
    pub searched_everywhere: bool,
    /// The files that a thin archive names.
    pub members: Vec<String>,
}

/// What a file is, from its first [`HEAD_BYTES`]; `None` if it cannot hold GPU code.
pub fn identify(head: &[u8]) -> Option<FileKind> {
    const ELF_OBJECT: u64 = 1;
    const ELF_CORE: u64 = 4;
    match head {
        // The sixth byte says little-endian, as every CUDA host is.
        [0x7f, b'E', b'L', b'F', ..] if head.get(5) != Some(&2) => {
            match (number(head, 16, 2), number(head, 18, 2)) {
                (_, code::CUBIN_MACHINE) => Some(FileKind::Cubin),
                (ELF_OBJECT, _) => Some(FileKind::Object),
                (ELF_CORE, _) => None,
                _ => Some(FileKind::Loadable),
            }
        }
        [b'M', b'Z', ..] => layout::pe_header(head).map(|_| FileKind::Loadable),
        // A Windows object has no magic: x86-64, and no optional header.
        [0x64, 0x86, ..] if head.len() > 20 && number(head, 16, 2) == 0 && head[20] == b'.' => {
            Some(FileKind::Object)
        }
        _ if head.starts_with(b"!<arch>\n") => {
            (!head[8..].starts_with(b"debian-binary")).then_some(FileKind::Archive)
        }
        _ if head.starts_with(b"!<thin>\n") => Some(FileKind::ThinArchive),
        _ if head.starts_with(&container::MAGIC[..4]) => Some(FileKind::FatBinary),
        _ => code::ptx_header(head).map(|_| FileKind::Ptx),
    }
}

/// Lists the `length` bytes of `input`, which may be `u64::MAX` for a stream. Outside the usual
/// sections a seekable file is searched only with `everywhere`; a stream always is, in passing.
pub fn list(input: &mut dyn Input, length: u64, everywhere: bool) -> Result<Listing> {
    list_keeping(input, length, everywhere, None)
}

/// Like [`list`], and hands over the PTX that `keeper` wants.
pub fn list_keeping(
    input: &mut dyn Input,
    length: u64,
    everywhere: bool,
    keeper: Option<&dyn Keeper>,
) -> Result<Listing> {
    let everywhere = everywhere || !input.can_go_back();
    let mut reader = Reader {
        input,
        everywhere,
        keeper,
        kept_entries: Vec::new(),
        listing: Listing { searched_everywhere: true, ..Listing::default() },
        entries: 0,
    };
    reader.file(0..length, false)?;
    reader.listing.containers.retain(|container| container.place != Place::Superseded);
    Ok(reader.listing)
}

struct Reader<'a> {
    input: &'a mut dyn Input,
    everywhere: bool,
    keeper: Option<&'a dyn Keeper>,
    /// The PTX entries of the container that is being read, as they are stored.
    kept_entries: Vec<u8>,
    listing: Listing,
    entries: usize,
}

impl Reader<'_> {
    fn file(&mut self, span: Range<u64>, in_archive: bool) -> Result<()> {
        let head = self.head(&span)?;
        match identify(&head) {
            Some(FileKind::Loadable | FileKind::Object) => self.host_file(&head, span),
            Some(kind @ (FileKind::Archive | FileKind::ThinArchive)) if !in_archive => {
                self.archive(span, kind == FileKind::ThinArchive)
            }
            Some(FileKind::FatBinary) => {
                // It has no other places, so this is its one thorough listing.
                self.everywhere |= !in_archive;
                self.walk(span, Place::Loadable)
            }
            Some(FileKind::Cubin) => self.bare_cubin(span),
            Some(FileKind::Ptx) => self.bare_ptx(&head, span),
            _ => Ok(()),
        }
    }

    fn head(&mut self, span: &Range<u64>) -> Result<Vec<u8>> {
        let wanted = (span.end - span.start).min(HEAD_BYTES as u64) as usize;
        let head = self.input.view(span.start, wanted, wanted)?;
        Ok(head[..head.len().min(wanted)].to_vec())
    }

    /// Exactly `length` bytes, or an error that names what they were to be.
    fn exactly(&mut self, structure: &'static str, offset: u64, length: usize) -> Result<&[u8]> {
        match self.input.view(offset, length, length)?.get(..length) {
            Some(bytes) => Ok(bytes),
            None => malformed(structure, offset, CUT_SHORT),
        }
    }
}

/// A little-endian integer of up to 8 bytes; 0 if it is not all there.
pub fn number(bytes: &[u8], at: usize, size: usize) -> u64 {
    let field = bytes.get(at..).and_then(|rest| rest.get(..size)).unwrap_or_default();
    field.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}
