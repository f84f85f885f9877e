//! Replacing a file while keeping the original, and putting that back.
//!
//! The original of `NAME` is `.NAME.gpuwhy-original`, which no pattern of ldconfig's matches. A
//! record beside it says what it was replaced with.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::files::copy_file;
use crate::replace::put_in_place;
use crate::{Scratch, sha256_of};

pub const ENDING: &str = ".gpuwhy-original";
/// Raised only for a change that an older reader would misread.
const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    gpuwhy_backup: u64,
    original_sha256: String,
    /// One for each time that it was baked.
    baked_sha256: Vec<String>,
}

pub(crate) struct Backup {
    file: PathBuf,
    pub original: PathBuf,
    record: PathBuf,
}

impl Backup {
    pub(crate) fn of(file: &Path) -> Self {
        let beside = |ending: &str| {
            let mut name = OsString::from(".");
            name.extend([file.file_name().unwrap_or_default(), ENDING.as_ref(), ending.as_ref()]);
            file.with_file_name(name)
        };
        Self { file: file.to_owned(), original: beside(""), record: beside(".json") }
    }

    /// The file that `path` is the original of.
    pub(crate) fn owner(path: &Path) -> Option<PathBuf> {
        let name =
            path.file_name()?.as_bytes().strip_prefix(b".")?.strip_suffix(ENDING.as_bytes())?;
        Some(path.with_file_name(std::ffi::OsStr::from_bytes(name)))
    }

    /// The backup and its record, whether they exist or not, and those that were set aside.
    pub(crate) fn files_of(file: &Path) -> Vec<PathBuf> {
        let current = Self::of(file);
        let earlier = current.numbered().take_while(Self::exists).map(|old| old.original);
        [current.original.clone(), current.record.clone()].into_iter().chain(earlier).collect()
    }

    fn numbered(&self) -> impl Iterator<Item = Self> {
        (1..).map(|number| Self::of(&self.file.with_added_extension(format!("old{number}"))))
    }

    pub(crate) fn exists(&self) -> bool {
        self.original.symlink_metadata().is_ok()
    }

    fn read_record(&self) -> Result<Record> {
        let failed = || format!("cannot read {}", self.record.display());
        let record: serde_json::Value =
            serde_json::from_slice(&std::fs::read(&self.record).with_context(failed)?)
                .with_context(failed)?;
        if let Some(newer) = record["gpuwhy_backup"].as_u64().filter(|format| *format > FORMAT) {
            bail!(
                "its backup is in format {newer}, and this release reads format {FORMAT}: upgrade gpuwhy"
            );
        }
        serde_json::from_value(record).with_context(failed)
    }

    fn record_for(&self, sha256: &String) -> Option<Record> {
        let knows =
            |own: &Record| own.baked_sha256.contains(sha256) || own.original_sha256 == *sha256;
        self.exists().then(|| self.read_record().ok().filter(knows))?
    }

    /// Whether there is one, and it is of the file as it is now.
    pub(crate) fn is_current(&self) -> bool {
        self.exists() && sha256_of(&self.file).is_ok_and(|own| self.record_for(&own).is_some())
    }

    /// Returns where an earlier backup has gone. After each step, all agrees with the record.
    pub(crate) fn replace(&self, made: &Path, scratch: &Scratch) -> Result<Option<PathBuf>> {
        let current = sha256_of(&self.file)?;
        let earlier = self.record_for(&current);
        let is_first = earlier.is_none();
        let set_aside = (is_first && self.exists()).then(|| self.set_aside()).transpose()?;
        let first =
            Record { gpuwhy_backup: FORMAT, original_sha256: current, baked_sha256: Vec::new() };
        let mut record = earlier.unwrap_or(first);
        record.baked_sha256.push(sha256_of(made)?);
        std::fs::write(scratch.path("record"), serde_json::to_vec_pretty(&record)?)?;
        if is_first {
            self.keep_original(scratch).context("cannot keep a backup")?;
        }
        let replaced = put_in_place(&scratch.path("record"), &self.record)
            .and_then(|()| put_in_place(made, &self.file));
        if replaced.is_err() && is_first {
            self.discard();
        }
        replaced.map(|()| set_aside)
    }

    /// A hard link takes no space, and brings back the very same file. Nothing is replaced here,
    /// since a bake on another machine may just have made the backup.
    fn keep_original(&self, scratch: &Scratch) -> Result<()> {
        if let Ok(target) = self.file.read_link() {
            return Ok(std::os::unix::fs::symlink(target, &self.original)?);
        }
        if std::fs::hard_link(&self.file, &self.original).is_err() {
            copy_file(&self.file, &scratch.path("original"))?;
            ensure!(!self.exists(), "another bake is at work on it");
            put_in_place(&scratch.path("original"), &self.original)?;
        }
        Ok(())
    }

    /// The backup of a file that has since been replaced may be the only copy of something.
    fn set_aside(&self) -> Result<PathBuf> {
        let free = self.numbered().find(|other| !other.exists()).context("no free name")?;
        std::fs::rename(&self.original, &free.original)?;
        Ok(free.original)
    }

    fn discard(&self) {
        [&self.original, &self.record].into_iter().for_each(|own| drop(std::fs::remove_file(own)));
    }

    /// As one that was set aside is.
    pub(crate) fn is_orphan(&self) -> bool {
        !self.record.exists() && !self.file.exists()
    }

    pub(crate) fn restore(&self) -> Result<()> {
        let original = self.original.display();
        let record = self.read_record().with_context(|| format!("{original} cannot be checked"))?;
        if self.file.exists() {
            ensure!(
                self.is_current(),
                "it has changed since it was baked; its original is still in {original}"
            );
        }
        ensure!(
            sha256_of(&self.original).is_ok_and(|own| own == record.original_sha256),
            "its backup {original} has changed since it was made"
        );
        std::fs::rename(&self.original, &self.file).context("it cannot be replaced")?;
        // A rename between two links to one file does nothing.
        self.discard();
        Ok(())
    }
}
