//! Adds finished entries to a cache, beside drivers and other copies of gpuwhy that use it.

use std::collections::HashSet;
use std::fs::{DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::entry::{self, Entry, hash_of};
use super::index::{self, Locked, Row};
use crate::Scratch;

#[derive(Debug, thiserror::Error)]
#[error("the JIT cache is full")]
pub struct Full {
    /// What the cache would have held.
    pub needed_bytes: u64,
}

pub struct Store {
    pub folder: PathBuf,
    limit_bytes: u64,
    may_evict: bool,
    /// Entries that were there at the start, until the index is known to list them.
    pub(crate) found: Vec<Entry>,
    /// What this command wants to have there, and so never evicts.
    wanted: HashSet<u64>,
    pub added: u64,
    pub present: u64,
    pub evicted: u64,
}

fn row(entry: &Entry) -> Option<Row> {
    Some((hash_of(&entry.name())?, entry.counted_bytes()))
}

impl Store {
    pub fn new(folder: &Path, limit_bytes: u64, may_evict: bool) -> Self {
        let mut found: Vec<Entry> = entry::entries(folder).collect();
        found.sort_by_key(|entry| entry.modified);
        let (folder, wanted) = (folder.to_owned(), HashSet::new());
        Self { folder, limit_bytes, may_evict, found, wanted, added: 0, present: 0, evicted: 0 }
    }

    /// What new entries must find room beside, before any is added.
    pub fn kept_bytes(&self) -> u64 {
        let stays = |(hash, _): &Row| !self.may_evict || self.wanted.contains(hash);
        index::total(&self.found.iter().filter_map(row).filter(stays).collect::<Vec<_>>())
    }

    pub(crate) fn want(&mut self, name: &str) {
        self.wanted.extend(hash_of(name));
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        let entry = Entry::at(self.folder.join(name));
        entry.and_then(|entry| entry.stamp()).is_some_and(|stamp| stamp.is_whole)
    }

    /// So that a folder which is not a cache is refused before any work.
    pub(crate) fn check_index(&self) -> Result<()> {
        let place = self.folder.join(index::NAME);
        index::check_ours(&place).with_context(|| format!("cannot write {}", place.display()))
    }

    /// Where to make entries. The cache's folder is made as the driver would make it.
    pub(crate) fn scratch(&self) -> Result<Scratch> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        made.with_context(|| format!("cannot make {}", self.folder.display()))?;
        Scratch::inside(&self.folder)
    }

    /// Moves in all of the entries or none, and lists in the index whatever it lacks.
    pub(crate) fn add(&mut self, entries: &[Entry]) -> Result<()> {
        let place = self.folder.join(index::NAME);
        let failed = |file: &Path| format!("cannot write {}", file.display());
        let top = self.folder.metadata().with_context(|| failed(&self.folder))?;
        entries.iter().for_each(|entry| self.want(&entry.name()));
        let fresh: Vec<&Entry> = entries.iter().filter(|entry| !self.has(&entry.name())).collect();
        for entry in &fresh {
            let file = File::open(&entry.path).inspect(|file| adopt(file, &top, 0o666));
            file.and_then(|file| file.sync_all()).with_context(|| failed(&self.folder))?;
        }

        let index =
            Locked::new(&place, |file| adopt(file, &top, 0o666)).with_context(|| failed(&place))?;
        let mut rows = self.rows_with(&index.rows, entries);
        let evicted = self.make_room(&mut rows, !fresh.is_empty())?;
        index.reserve(rows.len()).with_context(|| failed(&place))?;
        self.move_in(&fresh, &top)
            .inspect_err(|_| index.release())
            .with_context(|| failed(&self.folder))?;
        index.write(&rows).with_context(|| failed(&place))?;
        evicted.iter().for_each(|hash| self.remove(*hash));

        self.found.clear();
        self.added += fresh.len() as u64;
        self.present += (entries.len() - fresh.len()) as u64;
        self.evicted += evicted.len() as u64;
        Ok(())
    }

    fn rows_with(&self, listed: &[Row], entries: &[Entry]) -> Vec<Row> {
        let arriving: Vec<Row> = entries.iter().filter_map(row).collect();
        let mut seen: HashSet<u64> = arriving.iter().map(|(hash, _)| *hash).collect();
        let mut rows: Vec<Row> = listed.iter().copied().filter(|row| seen.insert(row.0)).collect();
        let unlisted = self.found.iter().filter_map(|entry| Some((row(entry)?, entry)));
        let unlisted = unlisted.filter(|(row, entry)| seen.insert(row.0) && entry.path.exists());
        rows.extend(unlisted.map(|(row, _)| row));
        rows.extend(arriving);
        rows
    }

    /// Takes the oldest out of `rows`, as the driver would, and returns their hashes.
    fn make_room(&self, rows: &mut Vec<Row>, is_growing: bool) -> Result<Vec<u64>, Full> {
        if index::total(rows) > self.limit_bytes {
            // Somebody may have deleted entries by hand.
            rows.retain(|(hash, _)| self.wanted.contains(hash) || self.path_of(*hash).is_some());
        }
        let (mut total, mut evicted) = (index::total(rows), Vec::new());
        rows.retain(|(hash, bytes)| {
            let goes = is_growing
                && total > self.limit_bytes
                && self.may_evict
                && !self.wanted.contains(hash);
            if goes {
                total = total.saturating_sub(*bytes);
                evicted.push(*hash);
            }
            !goes
        });
        if is_growing && total > self.limit_bytes {
            return Err(Full { needed_bytes: total });
        }
        Ok(evicted)
    }

    fn path_of(&self, hash: u64) -> Option<PathBuf> {
        Some(self.folder.join(entry::name_of(hash))).filter(|path| path.is_file())
    }

    fn remove(&self, hash: u64) {
        if let Some(path) = self.path_of(hash) {
            drop(std::fs::remove_file(&path));
            remove_empty_buckets(&path);
        }
    }

    fn move_in(&self, entries: &[&Entry], top: &Metadata) -> io::Result<()> {
        let place = |entry: &Entry| self.folder.join(entry.name());
        let move_one = |entry: &Entry| {
            let path = place(entry);
            for bucket in [2, 1].into_iter().filter_map(|up| path.ancestors().nth(up)) {
                match std::fs::create_dir(bucket) {
                    Ok(()) => adopt(&File::open(bucket)?, top, 0o2777),
                    Err(_) if bucket.is_symlink() => {
                        return Err(io::Error::other("it has a link for a folder"));
                    }
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                    Err(error) => return Err(error),
                }
            }
            std::fs::rename(&entry.path, &path)
        };
        for (position, entry) in entries.iter().enumerate() {
            move_one(entry).inspect_err(|_| {
                for path in entries[..position].iter().map(|entry| place(entry)) {
                    drop(std::fs::remove_file(&path));
                    remove_empty_buckets(&path);
                }
                remove_empty_buckets(&place(entry));
            })?;
        }
        Ok(())
    }
}

fn remove_empty_buckets(entry: &Path) {
    entry.ancestors().skip(1).take(2).for_each(|bucket| drop(std::fs::remove_dir(bucket)));
}

/// Whoever can use the cache's folder can use what is put into it. Only root can give files away.
fn adopt(file: &File, top: &Metadata, mask: u32) {
    drop(std::os::unix::fs::fchown(file, Some(top.uid()), Some(top.gid())));
    drop(file.set_permissions(PermissionsExt::from_mode(top.mode() & mask)));
}
