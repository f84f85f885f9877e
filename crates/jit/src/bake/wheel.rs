//! A wheel: its libraries are baked, its RECORD is updated, and all else is copied as it is.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpuwhy_fatbin::FileKind;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use super::binary::{self, kind_of};
use super::record;
use crate::Scratch;

const MAX_MEMBER_BYTES: u64 = 16 << 30;
/// Real libraries shrink to a third. Deflate reaches a thousandth on nothing but zeros.
const MAX_RATIO: u64 = 200;
const MAX_RECORD_BYTES: u64 = 64 << 20;

type Archive = ZipArchive<BufReader<File>>;

pub(crate) fn is_named_like_one(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("whl"))
}

fn open(wheel: &Path) -> Result<Archive> {
    let archive =
        ZipArchive::new(BufReader::new(File::open(wheel)?)).context("it is no sound wheel")?;
    ensure!(!archive.has_duplicate_names(), "two of its members have one name");
    Ok(archive)
}

/// Gives `wanted` each member that may hold GPU code, as a file that stays if it says so.
pub(crate) fn unpack(
    wheel: &Path,
    scratch: &Scratch,
    wanted: &mut dyn FnMut(&str, &Path, FileKind) -> Result<bool>,
) -> Result<()> {
    let mut archive = open(wheel)?;
    for index in 0..archive.len() {
        let Some(kind) =
            kind_of(archive.by_index(index)?)?.filter(|kind| super::is_runnable(*kind))
        else {
            continue;
        };
        let member = archive.by_index(index)?;
        let (name, bytes, copy) =
            (member.name()?.into_owned(), member.size(), scratch.path(index.to_string()));
        let limit =
            MAX_MEMBER_BYTES.min(member.compressed_size().saturating_mul(MAX_RATIO).max(64 << 20));
        ensure!(
            bytes <= limit,
            "{name} is past the limit of 16 GiB, or of 200 times its packed size"
        );
        let copied =
            File::create(&copy).and_then(|mut to| io::copy(&mut member.take(bytes + 1), &mut to));
        copied.with_context(|| format!("{name} cannot be unpacked"))?;
        if !wanted(&name, &copy, kind)? {
            std::fs::remove_file(&copy)?;
        }
    }
    Ok(())
}

pub(crate) fn is_baked(wheel: &Path) -> bool {
    let mut found = false;
    let mut look = |_: &str, copy: &Path, _| {
        found |= binary::is_baked(&File::open(copy)?);
        Ok(false)
    };
    is_named_like_one(wheel)
        && Scratch::temporary().and_then(|scratch| unpack(wheel, &scratch, &mut look)).is_ok()
        && found
}

/// `baked` has the new file of each member that changes.
pub(crate) fn repack(wheel: &Path, baked: &BTreeMap<String, PathBuf>, made: &Path) -> Result<()> {
    let (mut archive, mut to) = (open(wheel)?, ZipWriter::new(File::create_new(made)?));
    to.set_raw_comment(archive.comment().into())?;
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index)?;
        let name = member.name()?.into_owned();
        let in_metadata = name.split_once('/').filter(|(folder, _)| folder.ends_with(".dist-info"));
        let role = in_metadata.map_or("", |(_, file)| file);
        ensure!(
            !["RECORD.jws", "RECORD.p7s"].contains(&role),
            "it is signed, and baking would void that"
        );
        let options: SimpleFileOptions = member.options();
        if let Some(file) = baked.get(&name) {
            to.start_file(&name, options.large_file(file.metadata()?.len() >= 2 << 30))?;
            io::copy(&mut File::open(file)?, &mut to)?;
        } else if role == "RECORD" {
            ensure!(member.size() <= MAX_RECORD_BYTES, "its RECORD is past the limit of 64 MiB");
            drop(member);
            let mut rows = String::new();
            archive
                .by_index(index)?
                .take(MAX_RECORD_BYTES)
                .read_to_string(&mut rows)
                .context("its RECORD is damaged")?;
            to.start_file(&name, options)?;
            to.write_all(record::of_wheel(&rows, baked)?.as_bytes())?;
        } else {
            to.raw_copy_file(member)?;
        }
    }
    to.finish()?;
    let mut written = open(made)?;
    // Reading a member to its end checks its CRC.
    baked
        .keys()
        .try_for_each(|name| Ok(io::copy(&mut written.by_name(name)?, &mut io::sink()).map(drop)?))
}
