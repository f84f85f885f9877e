//! Decides what a file or an archive's member is, and hands it on.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use gpuwhy_evidence::Binary;
use gpuwhy_fatbin::{Forward, HEAD_BYTES, Positioned, identify};
use gpuwhy_jit::bake::BACKUP_ENDING;

use super::limits::{self, Budget};
use super::{Contents, Scanner};

/// Most files of an environment, which need not be opened to know that they hold no GPU code.
const TEXT_ENDINGS: [&str; 12] =
    [".py", ".pyc", ".pyi", ".h", ".hpp", ".cuh", ".txt", ".md", ".html", ".js", ".class", ".png"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wrapper {
    Zip,
    Tar,
    Gzip,
    Zstandard,
    Xz,
    Bzip2,
}

fn wrapper(head: &[u8]) -> Option<Wrapper> {
    let by_magic: [(&[u8], _); 6] = [
        (b"PK\x03\x04", Wrapper::Zip),
        (b"PK\x05\x06", Wrapper::Zip),
        (b"\x1f\x8b\x08", Wrapper::Gzip),
        (b"\x28\xb5\x2f\xfd", Wrapper::Zstandard),
        (b"\xfd7zXZ\0", Wrapper::Xz),
        (b"BZh", Wrapper::Bzip2),
    ];
    let found =
        by_magic.into_iter().find(|(magic, _)| head.starts_with(magic)).map(|(_, wrapper)| wrapper);
    // An empty layer is a tar archive of nothing but its closing zeros.
    let is_tar = head.get(257..262) == Some(b"ustar")
        || head.len() >= 1024 && head.iter().all(|byte| *byte == 0);
    if is_tar { Some(Wrapper::Tar) } else { found }
}

/// Enough to tell what it is.
pub(crate) fn head_of(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::with_capacity(HEAD_BYTES);
    reader.take(HEAD_BYTES as u64).read_to_end(&mut head).map(|_| head)
}

/// Text, and the originals of baked files, which nothing loads.
pub(crate) fn is_passed_over(name: &str) -> bool {
    TEXT_ENDINGS.iter().chain([&BACKUP_ENDING]).any(|ending| name.ends_with(ending))
}

/// A stretch of a file on disk, which several threads can read at once.
#[derive(Clone)]
pub(crate) struct Slice<'a> {
    pub file: &'a File,
    pub span: Range<u64>,
    position: u64,
}

impl<'a> Slice<'a> {
    pub(crate) fn new(file: &'a File, span: Range<u64>) -> Self {
        Self { file, span, position: 0 }
    }

    pub(crate) fn len(&self) -> u64 {
        self.span.end - self.span.start
    }
}

impl Read for Slice<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.len().saturating_sub(self.position).min(buffer.len() as u64) as usize;
        let length = self
            .file
            .read_at(&mut buffer[..wanted], self.span.start + self.position.min(self.len()))?;
        self.position += length as u64;
        Ok(length)
    }
}

impl Seek for Slice<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(change) => self.len().checked_add_signed(change),
            SeekFrom::Current(change) => self.position.checked_add_signed(change),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub scanner: &'a Scanner<'a>,
    pub budget: &'a Budget,
    pub depth: u32,
    /// The user named it, so it is an error if it is nothing that can hold GPU code.
    pub is_named: bool,
    /// It is opened as an archive whatever its name, as an image's layers are.
    pub may_be_archive: bool,
}

impl<'a> Context<'a> {
    pub(crate) fn new(scanner: &'a Scanner<'a>, budget: &'a Budget) -> Self {
        Self { scanner, budget, depth: 0, is_named: false, may_be_archive: false }
    }

    pub(crate) fn inside(self) -> Self {
        Self { depth: self.depth + 1, ..Self::new(self.scanner, self.budget) }
    }

    /// `Err` has all that there is to say about a file that is no archive to be opened.
    fn archive_kind(self, head: &[u8], name: &str) -> Result<Wrapper, Contents> {
        let by_name = Binary::is_named_like_an_archive(name);
        match wrapper(head).filter(|_| self.is_named || self.may_be_archive || by_name) {
            Some(_) if self.depth >= limits::MAX_DEPTH => {
                Err(Contents::problem(name, limits::TOO_DEEP))
            }
            Some(Wrapper::Tar) if self.is_named && self.depth == 0 && head[0] == 0 => {
                Err(Contents::problem(name, "it starts with nothing but zeros"))
            }
            Some(wrapper) => Ok(wrapper),
            None if self.is_named && head.is_empty() => Err(Contents::problem(name, "it is empty")),
            None if self.is_named && head.starts_with(b"#!") => Err(Contents::problem(
                name,
                "it is a script; scan the environment that it runs in, or the running process with --pid",
            )),
            None if self.is_named => Err(Contents::problem(
                name,
                "it is no program, library, GPU code, archive or image that gpuwhy knows",
            )),
            None => Err(Contents::default()),
        }
    }

    pub(crate) fn slice(self, slice: Slice, name: &str) -> Contents {
        self.scanner.count(|progress| &progress.files, 1);
        let head = match head_of(slice.clone()) {
            Ok(head) => head,
            Err(error) => return Contents::problem(name, error),
        };
        if let Some(kind) = identify(&head) {
            self.scanner.count(|progress| &progress.bytes, slice.len());
            return self.code(
                &mut Positioned::new(slice.file, slice.span.clone()),
                slice.len(),
                kind,
                name,
            );
        }
        match self.archive_kind(&head, name) {
            Ok(Wrapper::Zip) => self.zip_file(slice, name),
            Ok(Wrapper::Tar) => self.tar_file(slice, name),
            Ok(compression) => self.decompressed(compression, &mut slice.clone(), name),
            Err(contents) => contents,
        }
    }

    /// `length` is `u64::MAX` when it is not known.
    pub(crate) fn stream(self, reader: &mut dyn Read, length: u64, name: &str) -> Contents {
        self.scanner.count(|progress| &progress.files, 1);
        let head = match head_of(&mut *reader) {
            Ok(head) => head,
            Err(error) => return Contents::problem(name, error),
        };
        let mut whole = head.as_slice().chain(reader);
        if let Some(kind) = identify(&head) {
            let found = self.code(&mut Forward::new(&mut whole), length, kind, name);
            // Only at its end does a compressed member show whether it was intact.
            return match io::copy(&mut whole, &mut io::sink()) {
                Err(error) if found.problems.is_empty() => Contents::problem(name, error),
                _ => found,
            };
        }
        match self.archive_kind(&head, name) {
            Ok(Wrapper::Zip) => self.zip_stream(&mut whole, name),
            Ok(Wrapper::Tar) => self.tar_stream(&mut whole, name),
            Ok(compression) => self.decompressed(compression, &mut whole, name),
            Err(contents) => contents,
        }
    }

    fn decompressed(self, compression: Wrapper, reader: &mut dyn Read, name: &str) -> Contents {
        let reader = BufReader::with_capacity(64 << 10, reader);
        let decoder: io::Result<Box<dyn Read>> = match compression {
            Wrapper::Zstandard => zstd::Decoder::with_buffer(reader).and_then(|mut decoder| {
                decoder.window_log_max(limits::MAX_WINDOW_LOG)?;
                Ok(Box::new(decoder) as _)
            }),
            Wrapper::Xz => Ok(Box::new(lzma_rust2::XzReader::new_mem_limit(
                reader,
                true,
                // In KiB, with room for the decoder's own tables.
                (1 << (limits::MAX_WINDOW_LOG - 10)) + 1024,
            ))),
            Wrapper::Bzip2 => Ok(Box::new(bzip2::bufread::MultiBzDecoder::new(reader))),
            _ => Ok(Box::new(flate2::bufread::MultiGzDecoder::new(reader))),
        };
        match decoder {
            Ok(decoder) => Self { depth: self.depth + 1, ..self }.stream(
                &mut self.inflating(decoder),
                u64::MAX,
                name,
            ),
            Err(error) => Contents::problem(name, error),
        }
    }

    /// Charges a decompressor's output to the budget, and shows it as progress.
    pub(crate) fn inflating(self, decoder: impl Read) -> impl Read {
        struct Shown<'a, R>(R, &'a Scanner<'a>);
        impl<R: Read> Read for Shown<'_, R> {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                let length = self.0.read(buffer).map_err(limits::naming_the_window)?;
                self.1.count(|progress| &progress.bytes, length as u64);
                Ok(length)
            }
        }
        Shown(self.budget.spending(decoder), self.scanner)
    }
}
