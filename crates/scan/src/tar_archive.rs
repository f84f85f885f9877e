//! Scans the members of a tar archive, which may turn out to be an image or one of its layers.
//! A member of `a.tar` is reported as `a.tar!member`.

use std::cell::Cell;
use std::io::{self, Read};

use gpuwhy_sys::LimitedReader;
use rayon::prelude::*;
use tar::EntryType;

use crate::contents::MAX_PROBLEMS;
use crate::folder::is_ignored;
use crate::layer::{self, Layer};
use crate::{Contents, Context, FileSlice, image, limits};

const MAX_HEADER_BYTES: u64 = 1 << 20;

fn open<R: Read>(reader: R, remaining: &Cell<u64>) -> tar::Archive<LimitedReader<'_, R>> {
    let message = "a member's header is past the limit of 1 MiB";
    tar::Archive::new(LimitedReader { reader, remaining, message })
}

fn truncated(member: &str) -> io::Error {
    io::Error::other(format!("it ends in the middle of {member}"))
}

/// The tar crate's messages about a header's fields quote the damaged bytes.
fn hide_raw_bytes(error: io::Error) -> io::Error {
    let quotes_bytes = error.to_string().contains("field");
    if quotes_bytes { io::Error::other("a member's header is damaged") } else { error }
}

/// The results for an archive's members so far.
#[derive(Default)]
struct Results {
    layer: Layer,
    members: Vec<(String, Contents)>,
    /// The problems of the other members. They are merged, since there can be millions.
    overflow: Contents,
}

impl Results {
    fn add(&mut self, member: String, mut found: Contents) {
        if member == image::PASSWD {
            self.layer.passwd = found.document.take().or(self.layer.passwd.take());
        }
        if found.has_results() || !found.problems.is_empty() && self.members.len() < MAX_PROBLEMS {
            self.members.push((member, found));
        } else {
            self.overflow.merge(found);
        }
    }

    fn finish(self, name: &str, outcome: io::Result<()>) -> Contents {
        let mut contents = Contents::default();
        if self.members.iter().any(|(member, found)| image::is_manifest(member, found)) {
            let members = self.members.into_iter().chain(self.layer.into_layer_links());
            contents.merge(image::assemble(name, &members.collect()));
        } else {
            contents = Contents { layer: Some(Box::new(self.layer)), ..self.overflow };
            self.members.into_iter().for_each(|(_, found)| contents.merge(found));
        }
        if let Err(error) = outcome {
            contents.add_error(name, format!("the tar archive cannot be read to its end: {error}"));
        }
        contents.sorted()
    }
}

impl Context<'_> {
    /// Adds every member to `results`, calling `scan` for the regular files.
    fn visit_members<'a, R: Read + 'a>(
        self,
        mut entries: tar::Entries<'a, R>,
        remaining: &Cell<u64>,
        name: &str,
        results: &mut Results,
        mut scan: impl FnMut(&str, &mut tar::Entry<'a, R>) -> io::Result<Contents>,
    ) -> io::Result<()> {
        remaining.set(MAX_HEADER_BYTES);
        while let Some(mut entry) = entries.next().transpose().map_err(hide_raw_bytes)? {
            remaining.set(u64::MAX);
            let member = layer::normalise(&String::from_utf8_lossy(&entry.path_bytes()));
            let (kind, target) = (entry.header().entry_type(), entry.link_name_bytes());
            results.layer.add(&member, kind, target.as_deref().map(String::from_utf8_lossy))?;
            // A sparse file's size includes its holes.
            let (size, is_sparse) = (entry.size(), kind == EntryType::GNUSparse);
            let stored_bytes = if is_sparse { entry.header().entry_size()? } else { size };
            limits::check_member_size(&member, stored_bytes)?;
            let found = match kind {
                EntryType::Regular | EntryType::Continuous => scan(&member, &mut entry)?,
                EntryType::GNUSparse if is_ignored(&member) => Contents::default(),
                EntryType::GNUSparse => {
                    let mut data = self.budget.meter_output(entry);
                    self.nested().scan_stream(&mut data, size, &format!("{name}!{member}"))
                }
                _ => io::copy(&mut entry, &mut io::sink()).map(|_| Contents::default())?,
            };
            results.add(member, found);
            // The unread part of a sparse file is read on the way to the next header.
            remaining.set(MAX_HEADER_BYTES + if is_sparse { stored_bytes } else { 0 });
        }
        Ok(())
    }

    /// Lists the members first, and then scans them in parallel, the largest first.
    pub(crate) fn scan_tar_file(self, slice: FileSlice, name: &str) -> Contents {
        let (remaining, mut results, mut files) = (Cell::new(0), Results::default(), Vec::new());
        let outcome = open(slice.clone(), &remaining).entries_with_seek().and_then(|entries| {
            self.visit_members(entries, &remaining, name, &mut results, |member, entry| {
                let start = slice.span.start + entry.raw_file_position();
                let span = start..start + entry.size();
                if span.end > slice.span.end {
                    return Err(truncated(member));
                } else if !is_ignored(member) {
                    files.push((member.to_owned(), FileSlice::new(slice.file, span)));
                }
                Ok(Contents::default())
            })
        });
        files.sort_by_key(|(_, data)| std::cmp::Reverse(data.len()));
        let scanned = files.into_iter().par_bridge().filter_map(|(member, data)| {
            let start = data.span.start;
            let found = self.nested().scan_member(data, &member, &format!("{name}!{member}"));
            (found.has_results() || !found.problems.is_empty()).then_some((start, member, found))
        });
        let mut scanned: Vec<_> = scanned.collect();
        scanned.sort_by_key(|(start, ..)| *start);
        scanned.into_iter().for_each(|(_, member, found)| results.add(member, found));
        results.finish(name, outcome)
    }

    pub(crate) fn scan_tar_stream(self, reader: &mut dyn Read, name: &str) -> Contents {
        let (remaining, mut results) = (Cell::new(0), Results::default());
        let outcome = open(&mut *reader, &remaining).entries().and_then(|entries| {
            self.visit_members(entries, &remaining, name, &mut results, |member, entry| {
                let (length, path) = (entry.size(), format!("{name}!{member}"));
                let mut data = entry.take(length);
                let found = match is_ignored(member) {
                    true => Contents::default(),
                    false => self.nested().scan_member_stream(&mut data, length, member, &path),
                };
                io::copy(&mut data, &mut io::sink())?;
                if data.limit() > 0 { Err(truncated(member)) } else { Ok(found) }
            })
        });
        // The checksum of a compressed archive comes after its last member.
        results.finish(name, outcome.and_then(|()| io::copy(reader, &mut io::sink()).map(drop)))
    }
}
