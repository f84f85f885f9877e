//! Lists the GPU code in a program, library, object or bare code file, and writes new entries.
//!
//! A fat binary is a run of containers, one for each source file. A container has an entry for each
//! architecture, which holds PTX or machine code (a cubin). docs/fat-binaries.md gives the format.
//!
//! ELF, PE and `ar` headers are parsed here rather than by the `object` crate, which needs random
//! access: a library inside a compressed archive can be gigabytes long and is read only once, front
//! to back. No size in a file is trusted.

mod archive;
mod code;
mod container;
mod host;
mod input;
mod ptx;
mod search;
mod sections;
#[cfg(test)]
mod tests;
pub mod write;

use std::io::{self, Read};
use std::ops::Range;

use object::elf::{EM_CUDA, ET_CORE, ET_REL};

pub use input::{FileInput, Input, StreamInput};
pub use ptx::{Ptx, PtxSink, read_ptx};
pub use sections::SUPERSEDED_SECTION;

/// How much of a file [`identify`] needs.
const HEAD_BYTES: u64 = 4096;
const TRUNCATED: &str = "runs past the end of the file, which may be truncated";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the {structure} at byte {offset} {problem}")]
    Malformed { structure: &'static str, offset: u64, problem: &'static str },
    #[error(transparent)]
    Io(#[from] io::Error),
}

type Result<T, E = Error> = std::result::Result<T, E>;

fn malformed<T>(structure: &'static str, offset: u64, problem: &'static str) -> Result<T> {
    Err(Error::Malformed { structure, offset, problem })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// An executable or shared library, ELF or PE.
    Loadable,
    Object,
    Archive,
    /// An `ar` archive that holds only the paths of its members.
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
    /// The `a` of sm_90a, or the `f` of sm_100f.
    pub suffix: Option<char>,
    /// For PTX, its ISA version.
    pub version: (u16, u16),
    /// The uncompressed size.
    pub bytes: u64,
}

impl Entry {
    pub fn is_code(&self) -> bool {
        matches!(self.kind, Kind::Cubin | Kind::Ptx)
    }
}

/// The section that a container is in, which decides how it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeSection {
    /// The CUDA runtime registers it, and the driver picks one of its entries.
    Loadable,
    /// An input of the device link (`-rdc`), from which the driver can link again.
    Relocatable,
    /// Outside the CUDA sections. The library loads it by its own rules.
    Elsewhere,
    /// The old copy that `gpuwhy bake` leaves behind. It is never listed.
    Superseded,
}

/// The code of one source file, of which the driver picks one entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    pub place: CodeSection,
    pub entries: Vec<Entry>,
    /// It is known to have no kernels, as when it comes from the link step or from host-only code.
    pub is_empty: bool,
    /// Hashes of its kernels' names, if a payload was read.
    pub kernels: Vec<u64>,
    /// Where it is in the input.
    pub span: Range<u64>,
    /// Where the [`PtxSink`] stored its PTX.
    pub stored_ptx: Option<Range<u64>>,
}

impl Container {
    fn new(place: CodeSection, entries: Vec<Entry>, span: Range<u64>) -> Self {
        Self { place, entries, is_empty: false, kernels: Vec::new(), span, stored_ptx: None }
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Listing {
    pub containers: Vec<Container>,
    /// The newest CUDA version among the cubins that were read.
    pub toolkit: Option<(u32, u32)>,
    /// Whether code outside the CUDA sections would have been found.
    pub searched_everywhere: bool,
    /// The paths that a thin archive lists.
    pub thin_members: Vec<String>,
}

/// Reads as much of a file as [`identify`] needs.
pub fn read_head(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::with_capacity(HEAD_BYTES as usize);
    reader.take(HEAD_BYTES).read_to_end(&mut head).map(|_| head)
}

/// Tells a file's kind from its first bytes; `None` if it cannot hold GPU code.
pub fn identify(head: &[u8]) -> Option<FileKind> {
    let field = |at| le_uint(head, at, 2) as u16;
    match head {
        // Byte 5 is 2 in a big-endian file, and every CUDA host is little-endian.
        [0x7f, b'E', b'L', b'F', ..] if head.get(5) != Some(&2) => match (field(16), field(18)) {
            (_, machine) if machine == EM_CUDA.0 => Some(FileKind::Cubin),
            (file_type, _) if file_type == ET_REL.0 => Some(FileKind::Object),
            (file_type, _) => (file_type != ET_CORE.0).then_some(FileKind::Loadable),
        },
        [b'M', b'Z', ..] => sections::coff_header_offset(head).map(|_| FileKind::Loadable),
        // A COFF object has no magic. Look for x86-64, no optional header and a section name.
        [0x64, 0x86, ..] if field(16) == 0 && head.get(20) == Some(&b'.') => Some(FileKind::Object),
        _ if head.starts_with(b"!<arch>\ndebian-binary") => None,
        _ if head.starts_with(b"!<arch>\n") => Some(FileKind::Archive),
        _ if head.starts_with(b"!<thin>\n") => Some(FileKind::ThinArchive),
        _ if head.starts_with(&container::MAGIC[..4]) => Some(FileKind::FatBinary),
        _ => code::ptx_header(head).map(|_| FileKind::Ptx),
    }
}

/// Lists the GPU code in `input`. `length` is `u64::MAX` for a stream of unknown length.
/// `everywhere` also searches outside the CUDA sections, which is always done for a stream.
/// `sink` gets the PTX that it wants.
pub fn list(
    input: &mut dyn Input,
    length: u64,
    everywhere: bool,
    sink: Option<&dyn PtxSink>,
) -> Result<Listing> {
    let everywhere = everywhere || input.is_stream();
    let listing = Listing { searched_everywhere: true, ..Listing::default() };
    let mut reader = Reader { input, everywhere, sink, listing, entry_count: 0 };
    reader.read_file(0..length, false)?;
    reader.listing.containers.retain(|container| container.place != CodeSection::Superseded);
    Ok(reader.listing)
}

/// The state of one listing. Each module adds the methods for its part of the format.
struct Reader<'a> {
    input: &'a mut dyn Input,
    everywhere: bool,
    sink: Option<&'a dyn PtxSink>,
    listing: Listing,
    /// The entries and containers read so far.
    entry_count: usize,
}

impl Reader<'_> {
    fn read_file(&mut self, span: Range<u64>, in_archive: bool) -> Result<()> {
        let head = self.input.prefix(&span, HEAD_BYTES)?.to_vec();
        match identify(&head) {
            Some(FileKind::Loadable | FileKind::Object) => self.read_host_file(&head, span),
            Some(FileKind::Archive) if !in_archive => self.read_archive(span, false),
            Some(FileKind::ThinArchive) if !in_archive => self.read_archive(span, true),
            Some(FileKind::FatBinary) => {
                // No second listing will follow, so collect the kernels' names now.
                self.everywhere |= !in_archive;
                self.read_containers(span, CodeSection::Loadable)
            }
            Some(FileKind::Cubin) => self.read_bare_cubin(span),
            Some(FileKind::Ptx) => self.read_bare_ptx(&head, span),
            _ => Ok(()),
        }
    }

    /// Reads `length` bytes. If the input ends first, the error names `structure`.
    fn read_exact(&mut self, structure: &'static str, offset: u64, length: u64) -> Result<&[u8]> {
        let length = length as usize;
        let bytes = self.input.view(offset, length, length)?.get(..length);
        bytes.map_or_else(|| malformed(structure, offset, TRUNCATED), Ok)
    }
}

/// The little-endian integer of `size` bytes at `at`, or 0 if that is out of bounds.
pub fn le_uint(bytes: &[u8], at: usize, size: usize) -> u64 {
    let field = bytes.get(at..).and_then(|rest| rest.get(..size)).unwrap_or_default();
    field.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}
