//! Unpacks the binaries of a Python wheel, and repacks it with the baked ones and a new RECORD.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use zip::{ZipArchive, ZipWriter};

use super::binary::{is_baked_elf, is_loadable, kind_of};
use super::python_record;
use crate::scratch::ScratchFolder;

const MAX_MEMBER_BYTES: u64 = 16 << 30;
/// Real libraries compress about 3 to 1, and a file of zeros 1000 to 1.
const MAX_RATIO: u64 = 200;
const MAX_RECORD_BYTES: u64 = 64 << 20;

type Archive = ZipArchive<BufReader<File>>;
/// A member's name in the wheel, and the path of its copy.
type Unpacked = (String, PathBuf);

pub(super) fn has_wheel_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("whl"))
}

fn open(wheel: &Path) -> Result<Archive> {
    let archive =
        ZipArchive::new(BufReader::new(File::open(wheel)?)).context("it is not a valid wheel")?;
    ensure!(!archive.has_duplicate_names(), "two of its members have the same name");
    Ok(archive)
}

/// Unpacks the programs, libraries and fat binaries lazily, one for each item.
pub(super) fn unpack_binaries<'a>(
    wheel: &Path,
    scratch: &'a ScratchFolder,
) -> Box<dyn Iterator<Item = Result<Unpacked>> + 'a> {
    match open(wheel) {
        Ok(mut archive) => {
            Box::new((0..archive.len()).filter_map(move |index| {
                unpack_if_binary(&mut archive, index, scratch).transpose()
            }))
        }
        Err(error) => Box::new(std::iter::once(Err(error))),
    }
}

fn unpack_if_binary(
    archive: &mut Archive,
    index: usize,
    scratch: &ScratchFolder,
) -> Result<Option<Unpacked>> {
    if kind_of(archive.by_index(index)?)?.filter(is_loadable).is_none() {
        return Ok(None);
    }
    let member = archive.by_index(index)?;
    let (name, bytes) = (member.name()?.into_owned(), member.size());
    let limit =
        member.compressed_size().saturating_mul(MAX_RATIO).clamp(64 << 20, MAX_MEMBER_BYTES);
    ensure!(bytes <= limit, "{name} is past the limit of 16 GiB, or of 200 times its packed size");
    let path = scratch.join(index.to_string());
    let copied =
        File::create(&path).and_then(|mut to| io::copy(&mut member.take(bytes + 1), &mut to));
    copied.with_context(|| format!("{name} cannot be unpacked"))?;
    Ok(Some((name, path)))
}

/// Whether it is a valid wheel in which some library has been baked.
pub(super) fn is_baked(wheel: &Path) -> bool {
    let check = |scratch: ScratchFolder| {
        unpack_binaries(wheel, &scratch).try_fold(false, |found, unpacked| {
            let (_, copy) = unpacked?;
            let found = found || is_baked_elf(&copy);
            Ok(std::fs::remove_file(copy).map(|()| found)?)
        })
    };
    has_wheel_name(wheel) && ScratchFolder::in_temp_dir().and_then(check).unwrap_or(false)
}

/// `baked` maps the name of each changed member to its new file.
pub(super) fn repack(wheel: &Path, baked: &BTreeMap<String, PathBuf>, draft: &Path) -> Result<()> {
    let (mut archive, mut to) = (open(wheel)?, ZipWriter::new(File::create_new(draft)?));
    to.set_raw_comment(archive.comment().into())?;
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index)?;
        let (name, options) = (member.name()?.into_owned(), member.options());
        let metadata = name.split_once('/').filter(|(folder, _)| folder.ends_with(".dist-info"));
        let is_signature = matches!(metadata, Some((_, "RECORD.jws" | "RECORD.p7s")));
        ensure!(!is_signature, "it is signed, and baking would invalidate the signature");
        if let Some(file) = baked.get(&name) {
            to.start_file(&name, options.large_file(file.metadata()?.len() >= 2 << 30))?;
            io::copy(&mut File::open(file)?, &mut to)?;
        } else if let Some((_, "RECORD")) = metadata {
            ensure!(member.size() <= MAX_RECORD_BYTES, "its RECORD is past the limit of 64 MiB");
            drop(member);
            let rows = io::read_to_string(archive.by_index(index)?.take(MAX_RECORD_BYTES));
            let rows = python_record::update_rows(&rows.context("its RECORD is damaged")?, baked)?;
            to.start_file(&name, options)?;
            to.write_all(rows.as_bytes())?;
        } else {
            to.raw_copy_file(member)?;
        }
    }
    to.finish()?;
    // Reading a member to its end verifies its CRC.
    let mut written = open(draft)?;
    for name in baked.keys() {
        io::copy(&mut written.by_name(name)?, &mut io::sink())?;
    }
    Ok(())
}
