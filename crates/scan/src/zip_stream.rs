//! A zip archive inside another archive, or from a pipe. Its directory comes last and cannot be
//! used. The zip crate's stream reader refuses members whose size follows their data, as a jar's do.

use std::io::{self, BufRead, BufReader, Read};

use gpuwhy_fatbin::number;

use super::member::{Context, is_passed_over};
use super::{Contents, limits};

const MEMBER: &[u8] = b"PK\x03\x04";
const DESCRIPTOR: &[u8] = b"PK\x07\x08";
const STORED: u64 = 0;
const DEFLATED: u64 = 8;
/// The true size is in the zip64 extra field.
const SIZE_ELSEWHERE: u64 = 0xffff_ffff;

fn bytes(reader: &mut impl Read, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    reader.read_exact(&mut bytes).map(|()| bytes)
}

/// The stored size, from the zip64 field.
fn large_size(mut extra: &[u8]) -> Option<u64> {
    while number(extra, 0, 2) != 1 {
        extra = extra.get(4 + number(extra, 2, 2) as usize..)?;
    }
    Some(number(extra, 12, 8))
}

impl Context<'_> {
    pub(crate) fn zip_stream(self, reader: &mut dyn Read, name: &str) -> Contents {
        let (mut reader, mut contents) =
            (BufReader::with_capacity(64 << 10, reader), Contents::default());
        let mut read_all = || -> io::Result<()> {
            let mut signature = bytes(&mut reader, 4)?;
            while signature == MEMBER {
                signature = self.zip_member(&mut reader, name, &mut contents)?;
            }
            if signature.starts_with(b"PK") {
                Ok(())
            } else {
                Err(io::Error::other("a member's header is damaged"))
            }
        };
        if let Err(error) = read_all() {
            contents.absorb(Contents::problem(
                name,
                format!("the zip archive cannot be read to its end: {error}"),
            ));
        }
        contents.sorted()
    }

    /// Returns the signature that follows the member.
    fn zip_member(
        self,
        reader: &mut impl BufRead,
        name: &str,
        contents: &mut Contents,
    ) -> io::Result<Vec<u8>> {
        let header = bytes(reader, 26)?;
        let (flags, method) = (number(&header, 2, 2), number(&header, 4, 2));
        let inner = String::from_utf8_lossy(&bytes(reader, number(&header, 22, 2))?).into_owned();
        let large = large_size(&bytes(reader, number(&header, 24, 2))?);
        let stored_bytes = Some(number(&header, 14, 4))
            .filter(|size| *size != SIZE_ELSEWHERE)
            .or(large)
            .unwrap_or(0);
        let (is_encrypted, size_follows, shown) =
            (flags & 1 != 0, flags & 8 != 0, format!("{name}!{inner}"));
        if stored_bytes > limits::MAX_MEMBER_BYTES {
            return Err(io::Error::other(format!("{inner}: {}", limits::TOO_LARGE)));
        }
        // Deflated data shows where it ends; stored data does not.
        let open_ended = size_follows && method == DEFLATED && !is_encrypted;
        if size_follows && !open_ended && stored_bytes == 0 && !inner.ends_with('/') {
            return Err(io::Error::other(format!(
                "{inner} gives no size; scan this archive as a file of its own"
            )));
        }
        let mut data = reader.by_ref().take(if open_ended { u64::MAX } else { stored_bytes });
        let mut scan = |member: &mut dyn Read| {
            if !is_passed_over(&inner) {
                contents.absorb(self.inside().stream(member, u64::MAX, &shown));
            }
        };
        match method {
            STORED if !is_encrypted => scan(&mut data),
            DEFLATED if !is_encrypted => {
                let mut member = self.inflating(flate2::bufread::DeflateDecoder::new(&mut data));
                scan(&mut member);
                if open_ended {
                    io::copy(&mut member, &mut io::sink())?;
                }
            }
            _ => contents.absorb(Contents::problem(
                &shown,
                "it is encrypted, or compressed in a way that gpuwhy does not read",
            )),
        }
        if !open_ended {
            io::copy(&mut data, &mut io::sink())?;
        }
        if size_follows {
            // A checksum and two sizes, with or without a signature of their own.
            let signed = bytes(reader, 4)? == DESCRIPTOR;
            bytes(reader, if signed { 4 } else { 0 } + if large.is_some() { 16 } else { 8 })?;
        }
        bytes(reader, 4)
    }
}
