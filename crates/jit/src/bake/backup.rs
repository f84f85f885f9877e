//! The backup that `bake --in-place` keeps, and `bake --restore` puts back.
//!
//! The original of `NAME` is kept as `.NAME.gpuwhy-original`, a name that ldconfig ignores. A JSON
//! record beside it holds checksums, so that a later change to either file is detected.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpuwhy_sys::replace::sync_and_rename;
use serde::{Deserialize, Serialize};

use super::files::copy_file;
use crate::scratch::ScratchFolder;
use crate::sha256_of;

pub const BACKUP_SUFFIX: &str = ".gpuwhy-original";
/// Increase it only for a change that an older release would misread.
const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    gpuwhy_backup: u64,
    original_sha256: String,
    /// One checksum for each time that the file was baked.
    baked_sha256: Vec<String>,
}

pub(super) struct Backup {
    file: PathBuf,
    pub(super) original: PathBuf,
    record: PathBuf,
}

impl Backup {
    pub(super) fn of(file: &Path) -> Self {
        let mut name = OsString::from(".");
        name.extend([file.file_name().unwrap_or_default(), BACKUP_SUFFIX.as_ref()]);
        let original = file.with_file_name(name);
        Self { file: file.to_owned(), record: original.with_added_extension("json"), original }
    }

    /// If `path` is a backup, the file that it belongs to.
    pub(super) fn baked_file_of(path: &Path) -> Option<PathBuf> {
        let name = path.file_name()?.as_bytes().strip_prefix(b".")?;
        Some(path.with_file_name(OsStr::from_bytes(name.strip_suffix(BACKUP_SUFFIX.as_bytes())?)))
    }

    /// The backup and its record, whether or not they exist, and the backups of earlier versions.
    pub(super) fn files_of(file: &Path) -> Vec<PathBuf> {
        let current = Self::of(file);
        let earlier = current.outdated_names().take_while(Self::exists).map(|old| old.original);
        [current.original.clone(), current.record.clone()].into_iter().chain(earlier).collect()
    }

    fn outdated_names(&self) -> impl Iterator<Item = Self> {
        (1..).map(|number| Self::of(&self.file.with_added_extension(format!("old{number}"))))
    }

    pub(super) fn exists(&self) -> bool {
        self.original.symlink_metadata().is_ok()
    }

    fn read_record(&self) -> Result<Record> {
        let failed = || format!("cannot read {}", self.record.display());
        let text = std::fs::read(&self.record).with_context(failed)?;
        let record: serde_json::Value = serde_json::from_slice(&text).with_context(failed)?;
        let format = record["gpuwhy_backup"].as_u64().unwrap_or(FORMAT);
        ensure!(format <= FORMAT, "its backup has the newer format {format}; upgrade gpuwhy");
        serde_json::from_value(record).with_context(failed)
    }

    /// The backup's record, if it lists this checksum.
    fn record_with(&self, sha256: &String) -> Option<Record> {
        let record = self.read_record().ok().filter(|_| self.exists())?;
        (record.baked_sha256.contains(sha256) || record.original_sha256 == *sha256)
            .then_some(record)
    }

    /// Whether there is a backup, and it belongs to the file's present contents.
    pub(super) fn is_current(&self) -> bool {
        self.exists() && sha256_of(&self.file).is_ok_and(|sum| self.record_with(&sum).is_some())
    }

    /// Backs up the file and renames `draft` over it, in an order that is safe to interrupt.
    /// Returns the new path of an earlier version's backup, if there was one.
    pub(super) fn replace_file(
        &self,
        draft: &Path,
        scratch: &ScratchFolder,
    ) -> Result<Option<PathBuf>> {
        let current = sha256_of(&self.file)?;
        let earlier = self.record_with(&current);
        let is_first = earlier.is_none();
        let outdated = (is_first && self.exists()).then(|| self.rename_outdated()).transpose()?;
        let first =
            Record { gpuwhy_backup: FORMAT, original_sha256: current, baked_sha256: Vec::new() };
        let mut record = earlier.unwrap_or(first);
        record.baked_sha256.push(sha256_of(draft)?);
        std::fs::write(scratch.join("record"), serde_json::to_vec_pretty(&record)?)?;
        if is_first {
            self.save_original(scratch).context("cannot keep a backup")?;
        }
        let replaced = sync_and_rename(&scratch.join("record"), &self.record)
            .and_then(|()| sync_and_rename(draft, &self.file));
        if replaced.is_err() && is_first {
            self.remove();
        }
        replaced.map(|()| outdated)
    }

    /// Prefers a hard link, which takes no space and restores the same inode. It never overwrites,
    /// since a bake on another machine may have just made the backup.
    fn save_original(&self, scratch: &ScratchFolder) -> Result<()> {
        if let Ok(target) = self.file.read_link() {
            return Ok(std::os::unix::fs::symlink(target, &self.original)?);
        }
        if std::fs::hard_link(&self.file, &self.original).is_err() {
            copy_file(&self.file, &scratch.join("original"))?;
            ensure!(!self.exists(), "another bake is changing it");
            sync_and_rename(&scratch.join("original"), &self.original)?;
        }
        Ok(())
    }

    /// A new version has replaced the baked file. The old backup may be the only copy, so keep it.
    fn rename_outdated(&self) -> Result<PathBuf> {
        let free = self.outdated_names().find(|other| !other.exists()).context("no free name")?;
        std::fs::rename(&self.original, &free.original)?;
        Ok(free.original)
    }

    fn remove(&self) {
        drop([&self.original, &self.record].map(std::fs::remove_file));
    }

    /// False for the backup of an earlier version, which has neither a record nor a baked file.
    pub(super) fn is_restorable(&self) -> bool {
        self.exists() && (self.record.exists() || self.file.exists())
    }

    pub(super) fn restore(&self) -> Result<()> {
        let original = self.original.display();
        let record = self.read_record().with_context(|| format!("{original} cannot be checked"))?;
        let is_changed = self.file.exists() && !self.is_current();
        ensure!(!is_changed, "it has changed since it was baked; its original is in {original}");
        let is_intact = sha256_of(&self.original).is_ok_and(|sum| sum == record.original_sha256);
        ensure!(is_intact, "its backup {original} has changed since it was made");
        std::fs::rename(&self.original, &self.file).context("it cannot be replaced")?;
        // If both names were hard links to one file, the rename has left the backup in place.
        self.remove();
        Ok(())
    }
}
