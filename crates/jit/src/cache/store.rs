//! Adds finished entries to a cache that drivers and other gpuwhy processes may be using.

use std::collections::HashSet;
use std::fs::{DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::entry::{self, Entry, HEADER_BYTES, hash_of};
use super::index::{self, LockedIndex, Row};
use crate::scratch::ScratchFolder;

#[derive(Debug, thiserror::Error)]
#[error("the JIT cache is full")]
pub struct CacheFull {
    /// What the cache would have held.
    pub needed_bytes: u64,
}

#[derive(Default)]
pub struct Store {
    pub(super) folder: PathBuf,
    limit_bytes: u64,
    may_evict: bool,
    /// The entries found at the start. Cleared once the index has been made to list them.
    pub(super) initial_entries: Vec<Entry>,
    /// The hashes of the entries that this command needs, and so never evicts.
    pinned: HashSet<u64>,
    pub added: u64,
    pub present: u64,
    pub evicted: u64,
}

fn row(entry: &Entry) -> Option<Row> {
    Some((hash_of(&entry.name())?, entry.size_bytes.saturating_sub(HEADER_BYTES)))
}

impl Store {
    pub fn new(folder: &Path, limit_bytes: u64, may_evict: bool) -> Self {
        let initial_entries =
            entry::entries(folder).sorted_by_key(|entry| entry.modified).collect();
        Self { folder: folder.into(), limit_bytes, may_evict, initial_entries, ..Self::default() }
    }

    /// The size of the initial entries that may not be evicted.
    pub fn kept_bytes(&self) -> u64 {
        let stays = |(hash, _): &Row| !self.may_evict || self.pinned.contains(hash);
        index::total(&self.initial_entries.iter().filter_map(row).filter(stays).collect::<Vec<_>>())
    }

    pub(super) fn pin(&mut self, name: &str) {
        self.pinned.extend(hash_of(name));
    }

    pub(super) fn has(&self, name: &str) -> bool {
        Entry::at(self.folder.join(name)).is_some_and(|entry| entry.is_complete())
    }

    /// Refuses a folder that is not a cache, before any work is done.
    pub(super) fn check_index(&self) -> Result<()> {
        let path = self.folder.join(index::NAME);
        index::check_is_index(&path).with_context(|| format!("cannot write {}", path.display()))
    }

    /// A folder in which to prepare entries. It also creates the cache, with the driver's mode.
    pub(super) fn scratch(&self) -> Result<ScratchFolder> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        made.with_context(|| format!("cannot make {}", self.folder.display()))?;
        ScratchFolder::inside(&self.folder)
    }

    /// Moves in all of the entries or none, and adds any unlisted entries to the index.
    pub(super) fn add(&mut self, entries: &[Entry]) -> Result<()> {
        let index_path = self.folder.join(index::NAME);
        let failed = |file: &Path| format!("cannot write {}", file.display());
        let cache = self.folder.metadata().with_context(|| failed(&self.folder))?;
        entries.iter().for_each(|entry| self.pin(&entry.name()));
        let new: Vec<&Entry> = entries.iter().filter(|entry| !self.has(&entry.name())).collect();
        for entry in &new {
            let file = File::open(&entry.path).inspect(|file| inherit_access(file, &cache, 0o666));
            file.and_then(|file| file.sync_all()).with_context(|| failed(&self.folder))?;
        }

        let index = LockedIndex::new(&index_path, |file| inherit_access(file, &cache, 0o666));
        let index = index.with_context(|| failed(&index_path))?;
        let mut rows = self.rows_with(&index.rows, entries);
        let evicted = self.evict(&mut rows, !new.is_empty())?;
        index.reserve(rows.len()).with_context(|| failed(&index_path))?;
        let moved = self.move_in(&new, &cache).inspect_err(|_| index.unreserve());
        moved.with_context(|| failed(&self.folder))?;
        index.write(&rows).with_context(|| failed(&index_path))?;
        evicted.iter().filter_map(|hash| self.path_of(*hash)).for_each(|path| remove_entry(&path));

        self.initial_entries.clear();
        self.added += new.len() as u64;
        self.present += (entries.len() - new.len()) as u64;
        self.evicted += evicted.len() as u64;
        Ok(())
    }

    /// The new index: the rows already listed, then unlisted files, then `entries` as the newest.
    fn rows_with(&self, listed: &[Row], entries: &[Entry]) -> Vec<Row> {
        let arriving: Vec<Row> = entries.iter().filter_map(row).collect();
        let mut seen: HashSet<u64> = arriving.iter().map(|(hash, _)| *hash).collect();
        let mut rows: Vec<Row> = listed.iter().copied().filter(|row| seen.insert(row.0)).collect();
        let unlisted = self.initial_entries.iter().filter_map(|entry| Some((row(entry)?, entry)));
        let unlisted = unlisted.filter(|(row, entry)| seen.insert(row.0) && entry.path.exists());
        rows.extend(unlisted.map(|(row, _)| row));
        rows.extend(arriving);
        rows
    }

    /// Removes the oldest rows until the rest fit, as the driver would, and returns their hashes.
    fn evict(&self, rows: &mut Vec<Row>, is_growing: bool) -> Result<Vec<u64>, CacheFull> {
        if index::total(rows) > self.limit_bytes {
            // Somebody may have deleted entries by hand.
            rows.retain(|(hash, _)| self.pinned.contains(hash) || self.path_of(*hash).is_some());
        }
        let (mut total, mut evicted) = (index::total(rows), Vec::new());
        let may_evict = is_growing && self.may_evict;
        rows.retain(|(hash, bytes)| {
            let is_evicted = may_evict && total > self.limit_bytes && !self.pinned.contains(hash);
            if is_evicted {
                total = total.saturating_sub(*bytes);
                evicted.push(*hash);
            }
            !is_evicted
        });
        if is_growing && total > self.limit_bytes {
            return Err(CacheFull { needed_bytes: total });
        }
        Ok(evicted)
    }

    fn path_of(&self, hash: u64) -> Option<PathBuf> {
        Some(self.folder.join(entry::name_of(hash))).filter(|path| path.is_file())
    }

    fn move_in(&self, entries: &[&Entry], cache: &Metadata) -> io::Result<()> {
        let path_of = |entry: &Entry| self.folder.join(entry.name());
        for (moved, entry) in entries.iter().enumerate() {
            let path = path_of(entry);
            let result =
                create_parents(&path, cache).and_then(|()| std::fs::rename(&entry.path, &path));
            if result.is_err() {
                entries[..moved].iter().for_each(|entry| remove_entry(&path_of(entry)));
                remove_empty_parents(&path);
                return result;
            }
        }
        Ok(())
    }
}

fn create_parents(entry: &Path, cache: &Metadata) -> io::Result<()> {
    for folder in [2, 1].into_iter().filter_map(|levels| entry.ancestors().nth(levels)) {
        match std::fs::create_dir(folder) {
            Ok(()) => inherit_access(&File::open(folder)?, cache, 0o2777),
            Err(_) if folder.is_symlink() => {
                return Err(io::Error::other("a folder in it is a link"));
            }
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn remove_entry(entry: &Path) {
    drop(std::fs::remove_file(entry));
    remove_empty_parents(entry);
}

fn remove_empty_parents(entry: &Path) {
    entry.ancestors().skip(1).take(2).for_each(|folder| drop(std::fs::remove_dir(folder)));
}

/// Gives a new file the mode of the cache's folder, and its owner too if gpuwhy runs as root.
fn inherit_access(file: &File, cache: &Metadata, mask: u32) {
    drop(std::os::unix::fs::fchown(file, Some(cache.uid()), Some(cache.gid())));
    drop(file.set_permissions(PermissionsExt::from_mode(cache.mode() & mask)));
}
