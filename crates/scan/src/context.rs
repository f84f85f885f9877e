//! Recognises the format of a file or an archive member, and calls the reader for that format.
//!
//! Every format is read in two ways: from a slice of a file on disk, which allows seeking and
//! parallel reads, and from a stream, such as a pipe or a decompressor's output.

use std::io::{self, BufReader, Read};
use std::sync::atomic::Ordering::Relaxed;

use gpuwhy_evidence::Binary;
use gpuwhy_fatbin::{FileInput, StreamInput, identify, read_head};

use crate::limits::{Budget, MAX_DEPTH, MAX_WINDOW_LOG};
use crate::{Contents, FileSlice, Scanner};

pub(crate) const UNKNOWN_LENGTH: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Zip,
    Tar,
    Gzip,
    Zstandard,
    Xz,
    Bzip2,
}

/// A file-type crate would miss an empty layer, and call some zip archives jars or documents.
fn archive_format(head: &[u8]) -> Option<Format> {
    // An empty image layer is a tar archive with only its closing zeros.
    let is_empty_tar = head.len() >= 1024 && head.iter().all(|byte| *byte == 0);
    match head {
        _ if is_empty_tar || head.get(257..262) == Some(b"ustar") => Some(Format::Tar),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Some(Format::Zip),
        [0x1f, 0x8b, 8, ..] => Some(Format::Gzip),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Format::Zstandard),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Format::Xz),
        [b'B', b'Z', b'h', ..] => Some(Format::Bzip2),
        _ => None,
    }
}

/// Where a scan is within one input. The module for each format adds its methods.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) scanner: &'a Scanner<'a>,
    pub(crate) budget: &'a Budget<'a>,
    /// How many archives and compressions enclose this file.
    pub(crate) depth: u32,
    /// The user named this file, so an unknown format is an error.
    pub(crate) is_named: bool,
    /// It may be an image layer, whose name does not show that it is an archive.
    pub(crate) is_blob: bool,
}

impl<'a> Context<'a> {
    pub(crate) fn new(scanner: &'a Scanner<'a>, budget: &'a Budget) -> Self {
        Self { scanner, budget, depth: 0, is_named: false, is_blob: false }
    }

    /// The context for a member of this archive.
    pub(crate) fn nested(self) -> Self {
        Self { depth: self.depth + 1, ..Self::new(self.scanner, self.budget) }
    }

    /// For a file that is not code: the format to open it as, or `None` to ignore it. Unless it was
    /// named, it must have an archive's name, since model checkpoints are zip files too.
    fn format_to_open(self, head: &[u8], name: &str) -> io::Result<Option<Format>> {
        let may_open = self.is_named || self.is_blob || Binary::is_named_like_an_archive(name);
        let reason = match archive_format(head).filter(|_| may_open) {
            Some(_) if self.depth >= MAX_DEPTH => "archives are nested past the limit of 10 levels",
            Some(Format::Tar) if self.is_named && self.depth == 0 && head[0] == 0 => {
                "it starts with nothing but zeros"
            }
            format if format.is_some() || !self.is_named => return Ok(format),
            _ if head.is_empty() => "it is empty",
            _ if head.starts_with(b"#!") => {
                "it is a script; scan the environment that it runs in, or the running process with --pid"
            }
            _ => "it is not a program, library, GPU code, archive or image that gpuwhy knows",
        };
        Err(io::Error::other(reason))
    }

    pub(crate) fn scan_slice(self, mut slice: FileSlice, name: &str) -> Contents {
        self.scanner.progress.files.fetch_add(1, Relaxed);
        Contents::or_error(name, || {
            let head = read_head(slice.clone())?;
            if let Some(kind) = identify(&head) {
                self.scanner.progress.bytes.fetch_add(slice.len(), Relaxed);
                let mut input = FileInput::new(slice.file, slice.span.clone());
                return self.scan_binary(&mut input, slice.len(), kind, name);
            }
            match self.format_to_open(&head, name)? {
                Some(Format::Zip) => self.scan_zip_file(slice, name),
                Some(Format::Tar) => Ok(self.scan_tar_file(slice, name)),
                Some(compression) => self.scan_compressed(compression, &mut slice, name),
                None => Ok(Contents::default()),
            }
        })
    }

    pub(crate) fn scan_stream(self, reader: &mut dyn Read, length: u64, name: &str) -> Contents {
        self.scanner.progress.files.fetch_add(1, Relaxed);
        Contents::or_error(name, || {
            let head = read_head(&mut *reader)?;
            let mut reader = head.as_slice().chain(reader);
            if let Some(kind) = identify(&head) {
                let found =
                    self.scan_binary(&mut StreamInput::new(&mut reader), length, kind, name)?;
                // A decompressor verifies its checksum only at the end.
                return io::copy(&mut reader, &mut io::sink()).map(|_| found);
            }
            match self.format_to_open(&head, name)? {
                Some(Format::Zip) => Ok(self.scan_zip_stream(&mut reader, name)),
                Some(Format::Tar) => Ok(self.scan_tar_stream(&mut reader, name)),
                Some(compression) => self.scan_compressed(compression, &mut reader, name),
                None => Ok(Contents::default()),
            }
        })
    }

    fn scan_compressed(
        self,
        format: Format,
        input: &mut dyn Read,
        name: &str,
    ) -> io::Result<Contents> {
        // With room for the decoder's own tables.
        const XZ_LIMIT_KIB: u32 = (1 << (MAX_WINDOW_LOG - 10)) + 1024;
        let input = BufReader::with_capacity(64 << 10, input);
        let decoder: Box<dyn Read> = match format {
            Format::Zstandard => {
                let mut decoder = zstd::Decoder::with_buffer(input)?;
                decoder.window_log_max(MAX_WINDOW_LOG)?;
                Box::new(decoder)
            }
            Format::Xz => Box::new(lzma_rust2::XzReader::new_mem_limit(input, true, XZ_LIMIT_KIB)),
            Format::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
            _ => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        };
        let context = Self { depth: self.depth + 1, ..self };
        Ok(context.scan_stream(&mut self.budget.meter_output(decoder), UNKNOWN_LENGTH, name))
    }
}
