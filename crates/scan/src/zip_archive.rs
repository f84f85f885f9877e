//! Scans the members of a zip archive, such as a wheel, a jar or a conda package.
//!
//! A file on disk is read with the `zip` crate. A zip in a pipe or inside a compressed archive is
//! parsed here: the crate's stream reader rejects members whose size follows their data, as in a
//! jar, and `scan` promises not to unpack anything to disk.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::DeflateDecoder;
use gpuwhy_fatbin::le_uint;
use itertools::Itertools;
use rayon::prelude::*;

use crate::folder::is_ignored;
use crate::{Contents, Context, FileSlice, UNKNOWN_LENGTH, limits};

const LOCAL_HEADER: &[u8] = b"PK\x03\x04";
const DATA_DESCRIPTOR: &[u8] = b"PK\x07\x08";
const STORED: u64 = 0;
const DEFLATED: u64 = 8;
const ZIP64_FIELD: u64 = 1;

fn read_bytes(reader: &mut impl Read, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    reader.read_exact(&mut bytes).map(|()| bytes)
}

/// Finds the compressed size among a header's extra fields, which start with an id and a length.
fn zip64_size(mut extra: &[u8]) -> Option<u64> {
    while le_uint(extra, 0, 2) != ZIP64_FIELD {
        extra = extra.get(4 + le_uint(extra, 2, 2) as usize..)?;
    }
    Some(le_uint(extra, 12, 8))
}

impl Context<'_> {
    /// Scans the members in parallel, the largest first.
    pub(crate) fn scan_zip_file(self, slice: FileSlice, name: &str) -> io::Result<Contents> {
        let archive = zip::ZipArchive::new(slice).map_err(|error| {
            io::Error::other(format!("its zip directory is damaged or truncated ({error})"))
        })?;
        let members = (0..archive.len()).filter_map(|index| {
            let entry = archive.by_index_data(index).ok().filter(|entry| entry.is_file())?;
            let path = format!("{name}!{}", String::from_utf8_lossy(entry.name_raw()));
            (!is_ignored(&path)).then(|| (entry.size(), index, path))
        });
        let largest_first = members.sorted_by_key(|(bytes, ..)| std::cmp::Reverse(*bytes));
        let scan = |(bytes, index, path): (u64, usize, String)| {
            Contents::or_error(&path, || {
                limits::check_member_size("it", bytes)?;
                let mut archive = archive.clone();
                let mut data = self.budget.meter_output(archive.by_index(index)?);
                Ok(self.nested().scan_stream(&mut data, bytes, &path))
            })
        };
        Ok(largest_first.par_bridge().map(scan).sum::<Contents>().sorted())
    }

    pub(crate) fn scan_zip_stream(self, reader: &mut dyn Read, name: &str) -> Contents {
        let mut reader = BufReader::with_capacity(64 << 10, reader);
        let mut contents = Contents::default();
        let mut scan_members = || loop {
            match read_bytes(&mut reader, 4)?.as_slice() {
                LOCAL_HEADER => self.scan_zip_member(&mut reader, name, &mut contents)?,
                // The central directory follows the last member.
                [b'P', b'K', ..] => return Ok(()),
                _ => return Err(io::Error::other("a member's header is damaged")),
            }
        };
        if let Err(error) = scan_members() {
            contents.add_error(name, format!("the zip archive cannot be read to its end: {error}"));
        }
        contents.sorted()
    }

    /// Reads from the end of a local header's signature to the start of the next signature.
    fn scan_zip_member(
        self,
        reader: &mut impl BufRead,
        name: &str,
        contents: &mut Contents,
    ) -> io::Result<()> {
        let header = read_bytes(reader, 26)?;
        let [flags, method, name_bytes, extra_bytes] =
            [2, 4, 22, 24].map(|at| le_uint(&header, at, 2));
        let member = String::from_utf8_lossy(&read_bytes(reader, name_bytes)?).into_owned();
        let zip64_size = zip64_size(&read_bytes(reader, extra_bytes)?);
        let size = match le_uint(&header, 14, 4) {
            0xffff_ffff => zip64_size.unwrap_or(0),
            size => size,
        };
        limits::check_member_size(&member, size)?;
        let (is_encrypted, has_descriptor) = (flags & 1 != 0, flags & 8 != 0);
        // With a data descriptor the header may lack the size, but deflated data marks its own end.
        let ends_itself = has_descriptor && method == DEFLATED && !is_encrypted;
        if has_descriptor && !ends_itself && size == 0 && !member.ends_with('/') {
            let reason = format!("{member} gives no size; scan this archive as a file of its own");
            return Err(io::Error::other(reason));
        }
        let mut data = reader.by_ref().take(if ends_itself { u64::MAX } else { size });
        let path = format!("{name}!{member}");
        let mut scan = |data: &mut dyn Read| {
            if !is_ignored(&member) {
                contents.merge(self.nested().scan_stream(data, UNKNOWN_LENGTH, &path));
            }
        };
        match method {
            STORED if !is_encrypted => scan(&mut data),
            DEFLATED if !is_encrypted => {
                let mut inflated = self.budget.meter_output(DeflateDecoder::new(&mut data));
                scan(&mut inflated);
                if ends_itself {
                    io::copy(&mut inflated, &mut io::sink())?;
                }
            }
            _ => contents.add_error(&path, "it is encrypted, or its compression is not supported"),
        }
        if !ends_itself {
            io::copy(&mut data, &mut io::sink())?;
        }
        if has_descriptor {
            // It has an optional signature, a checksum and two sizes.
            let unread_checksum = if read_bytes(reader, 4)? == DATA_DESCRIPTOR { 4 } else { 0 };
            read_bytes(reader, unread_checksum + if zip64_size.is_some() { 16 } else { 8 })?;
        }
        Ok(())
    }
}
