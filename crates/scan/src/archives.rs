//! The members of zip and tar archives. On disk they are read side by side; in a stream, in turn.

use std::cell::Cell;
use std::io::{self, Read};

use gpuwhy_sys::LimitedReader;
use rayon::prelude::*;
use tar::EntryType;

use super::contents::MAX_PROBLEMS;
use super::image::{self, Layer};
use super::member::{Context, Slice, is_passed_over};
use super::{Contents, limits};

const MAX_TAR_HEADER_BYTES: u64 = 1 << 20;

fn rationed<R: Read>(reader: R, allowance: &Cell<u64>) -> tar::Archive<LimitedReader<'_, R>> {
    let complaint = "a member's header is past the limit of 1 MiB";
    tar::Archive::new(LimitedReader { reader, allowance, complaint })
}

fn ends_within(inner: &str) -> io::Error {
    io::Error::other(format!("it ends in the middle of {inner}"))
}

/// The reader's own message would quote the damaged bytes.
fn without_quote(error: io::Error) -> io::Error {
    match error.to_string().contains("field") {
        true => io::Error::other("a member's header is damaged"),
        false => error,
    }
}

/// What has been found in a tar archive.
#[derive(Default)]
struct Tar {
    layer: Layer,
    members: Vec<(String, Contents)>,
    /// The problems of those members that are not kept, since there can be millions.
    further: Contents,
}

impl Tar {
    fn add(&mut self, inner: String, mut found: Contents) {
        if inner == image::PASSWD {
            self.layer.passwd = found.document.take().or(self.layer.passwd.take());
        }
        if found.has_results() || !found.problems.is_empty() && self.members.len() < MAX_PROBLEMS {
            self.members.push((inner, found));
        } else {
            self.further.absorb(found);
        }
    }

    fn finish(self, name: &str, listed: io::Result<()>) -> Contents {
        let Self { layer, members, further } = self;
        let mut contents = if image::is_among(&members) {
            image::assemble(name, layer.with_linked_members(members))
        } else {
            let all = Contents { layer: Some(Box::new(layer)), ..further };
            members.into_iter().map(|(_, found)| found).fold(all, Contents::joined)
        };
        if let Err(error) = listed {
            contents.absorb(Contents::problem(
                name,
                format!("the tar archive cannot be read to its end: {error}"),
            ));
        }
        contents.sorted()
    }
}

impl Context<'_> {
    /// Notes every member in `tar`, with what `read` finds in each regular file.
    fn each_member<'a, R: Read + 'a>(
        self,
        mut entries: tar::Entries<'a, R>,
        allowance: &Cell<u64>,
        name: &str,
        tar: &mut Tar,
        mut read: impl FnMut(&str, &mut tar::Entry<'a, R>) -> io::Result<Contents>,
    ) -> io::Result<()> {
        allowance.set(MAX_TAR_HEADER_BYTES);
        while let Some(mut entry) = entries.next().transpose().map_err(without_quote)? {
            allowance.set(u64::MAX);
            let inner = image::normalise(&String::from_utf8_lossy(&entry.path_bytes()));
            let (kind, target) = (entry.header().entry_type(), entry.link_name_bytes());
            let target = target.map(|target| String::from_utf8_lossy(&target).into_owned());
            tar.layer.note(&inner, kind, target)?;
            // A sparse file's size includes its holes.
            let (size, is_sparse) = (entry.size(), kind == EntryType::GNUSparse);
            let stored = if is_sparse { entry.header().entry_size()? } else { size };
            if stored > limits::MAX_MEMBER_BYTES {
                return Err(io::Error::other(format!("{inner}: {}", limits::TOO_LARGE)));
            }
            let found = match kind {
                EntryType::Regular | EntryType::Continuous => read(&inner, &mut entry)?,
                _ if is_sparse && is_passed_over(&inner) => Contents::default(),
                _ if is_sparse => {
                    let shown = format!("{name}!{inner}");
                    self.inside().stream(&mut self.inflating(entry), size, &shown)
                }
                _ => io::copy(&mut entry, &mut io::sink()).map(|_| Contents::default())?,
            };
            tar.add(inner, found);
            // What is left of a sparse file is passed over on the way to the next header.
            allowance.set(MAX_TAR_HEADER_BYTES + if is_sparse { stored } else { 0 });
        }
        Ok(())
    }

    pub(crate) fn tar_file(self, slice: Slice, name: &str) -> Contents {
        let (allowance, mut tar, mut files) = (Cell::new(0), Tar::default(), Vec::new());
        let listed = rationed(slice.clone(), &allowance).entries_with_seek().and_then(|entries| {
            self.each_member(entries, &allowance, name, &mut tar, |inner, entry| {
                let start = slice.span.start + entry.raw_file_position();
                let span = start..start + entry.size();
                if span.end > slice.span.end {
                    return Err(ends_within(inner));
                }
                files.extend((!is_passed_over(inner)).then(|| (inner.to_owned(), span)));
                Ok(Contents::default())
            })
        });
        files.sort_by_key(|(_, span)| std::cmp::Reverse(span.end - span.start));
        let members = files.into_iter().par_bridge().filter_map(|(inner, span)| {
            let (start, shown) = (span.start, format!("{name}!{inner}"));
            let found = self.inside().image_member(Slice::new(slice.file, span), &inner, &shown);
            (found.has_results() || !found.problems.is_empty()).then_some((start, inner, found))
        });
        let mut members: Vec<_> = members.collect();
        members.sort_by_key(|(start, ..)| *start);
        members.into_iter().for_each(|(_, inner, found)| tar.add(inner, found));
        tar.finish(name, listed)
    }

    pub(crate) fn tar_stream(self, reader: &mut dyn Read, name: &str) -> Contents {
        let (allowance, mut tar) = (Cell::new(0), Tar::default());
        let mut archive = rationed(reader, &allowance);
        let listed = archive.entries().and_then(|entries| {
            self.each_member(entries, &allowance, name, &mut tar, |inner, entry| {
                let (length, shown) = (entry.size(), format!("{name}!{inner}"));
                let mut data = entry.take(length);
                let found = match is_passed_over(inner) {
                    true => Contents::default(),
                    false => self.inside().image_stream(&mut data, length, inner, &shown),
                };
                io::copy(&mut data, &mut io::sink())?;
                if data.limit() > 0 { Err(ends_within(inner)) } else { Ok(found) }
            })
        });
        // The checksum of a compressed archive comes after its last member.
        let mut rest = archive.into_inner().reader;
        tar.finish(name, listed.and_then(|()| io::copy(&mut rest, &mut io::sink()).map(drop)))
    }

    pub(crate) fn zip_file(self, slice: Slice, name: &str) -> Contents {
        let archive = match zip::ZipArchive::new(slice) {
            Ok(archive) => archive,
            Err(error) => {
                return Contents::problem(
                    name,
                    format!("its zip directory cannot be read, so it may be truncated ({error})"),
                );
            }
        };
        let mut members: Vec<(u64, usize, String)> = (0..archive.len())
            .filter_map(|index| {
                let entry = archive.by_index_data(index).ok().filter(|entry| entry.is_file())?;
                let inner = String::from_utf8_lossy(entry.name_raw()).into_owned();
                (!is_passed_over(&inner)).then(|| (entry.size(), index, format!("{name}!{inner}")))
            })
            .collect();
        members.sort_by_key(|(bytes, ..)| std::cmp::Reverse(*bytes));
        let each = members.into_iter().par_bridge().map(|(bytes, index, shown)| {
            match archive.clone().by_index(index) {
                _ if bytes > limits::MAX_MEMBER_BYTES => {
                    Contents::problem(&shown, limits::TOO_LARGE)
                }
                Ok(member) => self
                    .inside()
                    .stream(&mut self.inflating(member), bytes, &shown)
                    .without_listing(),
                Err(error) => Contents::problem(&shown, error),
            }
        });
        each.reduce(Contents::default, Contents::joined).sorted()
    }
}
