//! `gpuwhy cache import`: validates a whole bundle, and only then unpacks it into the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use gpuwhy_sys::{LimitedReader, copy_hashed};
use tar::EntryType;

use super::FOLDER;
use super::manifest::{self, ListedEntry, Manifest, Origin};
use crate::cache::entry::{Entry, HEAD_BYTES, HEADER_BYTES, Stamp, hash_of};
use crate::cache::{DriverInfo, Store};
use crate::read_up_to;

/// A full cache of 4 GiB, with room for the archive's own headers.
pub const MAX_BYTES: u64 = 5 << 30;
const MAX_MEMBERS: usize = 1_000_000;
/// The most that may lie between two members: a header, padding and a long name.
const MAX_OVERHEAD_BYTES: u64 = 1 << 20;

/// A bundle that has been read to its end and found valid.
pub struct Bundle {
    file: File,
    pub origin: Origin,
    members: BTreeMap<String, Member>,
}

struct Member {
    bytes: u64,
    sha256: String,
    stamp: Stamp,
}

impl Bundle {
    pub fn open(file: File) -> Result<Self> {
        let (mut manifest, mut members) = (None, BTreeMap::new());
        for_each_member(&file, |name, bytes, contents| {
            if name == manifest::NAME {
                ensure!(bytes <= manifest::MAX_BYTES, "its manifest is past the limit of 256 MiB");
                ensure!(manifest.is_none(), "it has two manifests");
                manifest = Some(Manifest::parse(&read_up_to(contents, bytes).map_err(damaged)?)?);
                return Ok(());
            }
            let entry = name.strip_prefix(FOLDER).filter(|entry| hash_of(entry).is_some());
            let entry =
                entry.with_context(|| format!("it holds {name:?}, which is not a cache entry"))?;
            let head = read_up_to(&mut *contents, HEAD_BYTES).map_err(damaged)?;
            let hashed = copy_hashed(&mut head.as_slice().chain(contents), &mut io::sink());
            let (length, sha256) = hashed.map_err(damaged)?;
            ensure!(length == bytes, "it is truncated");
            let stamp = Stamp::parse(&head, bytes).filter(|stamp| stamp.is_complete);
            let stamp = stamp.with_context(|| format!("its entry {name} is damaged"))?;
            let earlier = members.insert(entry.to_owned(), Member { bytes, sha256, stamp });
            ensure!(earlier.is_none(), "it holds {name} twice");
            Ok(())
        })?;
        let manifest = manifest.context("it has no manifest, so it is not from `cache export`")?;
        for ListedEntry { name, sha256, .. } in &manifest.entries {
            let member =
                members.get(name).with_context(|| format!("its entry {name:?} is missing"))?;
            ensure!(member.sha256 == *sha256, "it is damaged: {name} fails its checksum");
        }
        let listed = BTreeSet::from_iter(manifest.entries.iter().map(|entry| &entry.name));
        ensure!(listed.len() == members.len(), "it holds entries that its manifest does not list");
        ensure!(!members.is_empty(), "it holds no entries");
        Ok(Self { file, origin: manifest.origin, members })
    }

    /// Drops the entries that `machine` cannot use, and returns how many. It fails if none is left.
    pub fn retain_usable(&mut self, machine: &Origin, driver: Option<&DriverInfo>) -> Result<u64> {
        const RULE: &str = "a driver uses only what its own compiler made";
        let count = self.members.len();
        if let Some((made, here)) = self.origin.driver.as_ref().zip(machine.driver.as_ref()) {
            ensure!(made.agrees_with(here), "it is for driver {made}, not {here}, and {RULE}");
        }
        if let Some(driver @ DriverInfo { stamp: Some(stamp), .. }) = driver {
            let made = self.members.values().map(|member| member.stamp.compiler()).max();
            let (made, here) = (made.unwrap_or_default(), stamp.compiler());
            self.members.retain(|_, member| driver.may_have_compiler_of(&member.stamp));
            ensure!(
                !self.members.is_empty(),
                "it is for another driver, whose compiler was built at {made} and not {here}, and {RULE}"
            );
        }
        self.members.retain(|_, Member { stamp, .. }| {
            machine.gpus.iter().any(|gpu| stamp.is_for(gpu.arch))
                || driver.map_or(machine.gpus.is_empty(), |driver| driver.has_gpu_of(stamp))
        });
        let (made, here) = (self.origin.gpu_names(), machine.gpu_names());
        ensure!(!self.members.is_empty(), "it is for another GPU: {made}, not {here}");
        Ok((count - self.members.len()) as u64)
    }

    /// What it would add to the cache's size. It also protects its entries there from eviction.
    pub fn new_bytes(&self, store: &mut Store) -> u64 {
        self.members.keys().for_each(|name| store.pin(name));
        let new = self.members.iter().filter(|(name, _)| !store.has(name));
        new.map(|(_, member)| member.bytes - HEADER_BYTES).sum()
    }

    pub fn unpack_into(&self, store: &mut Store) -> Result<()> {
        store.check_index()?;
        let (scratch, mut entries) = (store.scratch()?, Vec::new());
        let failed = format!("cannot write in {}", store.folder.display());
        for_each_member(&self.file, |name, _, mut contents| {
            let wanted = name.strip_prefix(FOLDER).and_then(|key| self.members.get_key_value(key));
            let Some((name, member)) = wanted else { return Ok(()) };
            if store.has(name) {
                store.present += 1;
                return Ok(());
            }
            let path = scratch.join(name);
            let made = std::fs::create_dir_all(gpuwhy_sys::replace::folder_of(&path));
            let copied = made.and_then(|()| copy_hashed(&mut contents, &mut File::create(&path)?));
            let (_, sha256) = copied.context(failed.clone())?;
            ensure!(sha256 == member.sha256, "it changed while it was read");
            entries.extend(Entry::at(path));
            Ok(())
        })?;
        store.add(&entries)
    }
}

fn damaged(error: io::Error) -> anyhow::Error {
    anyhow::anyhow!("it is damaged or truncated ({error})")
}

/// A plain tar is accepted too, since people repack bundles and browsers remove the gzip.
fn decompressed(mut file: &File) -> Result<Box<dyn Read + '_>> {
    file.rewind()?;
    let head = read_up_to(file, 512)?;
    file.rewind()?;
    match head[..] {
        [] => bail!("it is empty"),
        [0x1f, 0x8b, ..] => Ok(Box::new(MultiGzDecoder::new(BufReader::new(file)))),
        _ if head.get(257..262) == Some(b"ustar") => Ok(Box::new(BufReader::new(file))),
        _ => bail!("it is not a bundle; `gpuwhy cache export` writes a gzipped tar archive"),
    }
}

/// A truncated bundle counts too, so that it can be overwritten.
pub(super) fn starts_like_a_bundle(file: &File) -> bool {
    let mut head = Vec::new();
    drop(decompressed(file).map(|contents| contents.take(4096).read_to_end(&mut head)));
    memchr::memmem::find(&head, b"\"gpuwhy_cache_bundle\"").is_some()
}

/// Calls `visit` with each regular file's name, size and contents.
fn for_each_member(
    file: &File,
    mut visit: impl FnMut(&str, u64, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let remaining = std::cell::Cell::new(MAX_OVERHEAD_BYTES);
    let message = "it holds data that is in no member";
    let reader = LimitedReader { reader: decompressed(file)?, remaining: &remaining, message };
    let (mut archive, mut total) = (tar::Archive::new(reader), 0u64);
    for (position, member) in archive.entries().map_err(damaged)?.enumerate() {
        let mut member = member.map_err(damaged)?;
        let path = String::from_utf8_lossy(&member.path_bytes()).into_owned();
        let (name, bytes) = (path.trim_start_matches("./"), member.size());
        total = total.saturating_add(bytes);
        let fits = total <= MAX_BYTES && position < MAX_MEMBERS;
        ensure!(fits, "it is past the limit of 5 GiB or a million entries");
        remaining.set(bytes + MAX_OVERHEAD_BYTES);
        let escapes = name.starts_with('/') || name.split('/').any(|part| part == "..");
        ensure!(!escapes, "it holds {name:?}, which is outside the cache");
        // macOS adds a file of attributes beside each one that it packs.
        let is_apple_double = name.rsplit('/').next().is_some_and(|file| file.starts_with("._"));
        match member.header().entry_type() {
            EntryType::Regular if !is_apple_double => visit(name, bytes, &mut member)?,
            EntryType::Regular | EntryType::Directory | EntryType::XGlobalHeader => {}
            _ => bail!("it holds {name:?}, which is a link or a device"),
        }
    }
    // gzip verifies its checksum only at the end.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop).map_err(damaged)
}
