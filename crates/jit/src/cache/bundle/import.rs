use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use tar::EntryType;

use super::FOLDER;
use super::manifest::{self, Manifest, Origin};
use crate::cache::entry::{Entry, HEAD_BYTES, HEADER_BYTES, Stamp, hash_of};
use crate::cache::{Identity, Store};
use crate::copy_hashed;
use gpuwhy_sys::LimitedReader;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// A full cache of 4 GiB, with room for the archive's own headers.
pub const MAX_BYTES: u64 = 5 << 30;
const MAX_MEMBERS: usize = 1_000_000;
/// Beyond its members' contents: their headers, padding and long names.
const MAX_OVERHEAD_BYTES: u64 = 1 << 20;

/// A bundle that has been read to its end and found sound.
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
    /// Writes nothing.
    pub fn open(file: File) -> Result<Self> {
        let (mut manifest, mut members) = (None, BTreeMap::new());
        each_member(&file, &mut |name, bytes, contents| {
            if name == manifest::NAME {
                ensure!(bytes <= manifest::MAX_BYTES, "its manifest is past the limit of 256 MiB");
                let mut text = Vec::new();
                contents.read_to_end(&mut text).map_err(damaged)?;
                ensure!(
                    manifest.replace(Manifest::parse(&text)?).is_none(),
                    "it has two manifests"
                );
                return Ok(());
            }
            let Some(inner) = name.strip_prefix(FOLDER).filter(|own| hash_of(own).is_some()) else {
                bail!("it holds {name:?}, which is no path of a cache entry");
            };
            let mut head = Vec::new();
            contents.take(HEAD_BYTES).read_to_end(&mut head).map_err(damaged)?;
            let (length, sha256) =
                copy_hashed(&mut head.as_slice().chain(contents), &mut io::sink())
                    .map_err(damaged)?;
            ensure!(length == bytes, "it is cut short");
            let stamp = Stamp::parse(&head, bytes).filter(|stamp| stamp.is_whole);
            let stamp =
                stamp.with_context(|| format!("it is damaged: {name} is no cache entry"))?;
            let earlier = members.insert(inner.to_owned(), Member { bytes, sha256, stamp });
            ensure!(earlier.is_none(), "it holds {name} twice");
            Ok(())
        })?;
        let manifest =
            manifest.context("it has no manifest, so `gpuwhy cache export` did not write it")?;
        for listed in &manifest.entries {
            let name = &listed.name;
            let member =
                members.get(name).with_context(|| format!("it is damaged: {name:?} is missing"))?;
            ensure!(member.sha256 == listed.sha256, "it is damaged: {name} fails its checksum");
        }
        let named: std::collections::BTreeSet<_> =
            manifest.entries.iter().map(|own| &own.name).collect();
        ensure!(named.len() == members.len(), "it holds entries that its manifest does not list");
        ensure!(!members.is_empty(), "it holds no entries");
        Ok(Self { file, origin: manifest.origin, members })
    }

    /// Drops what that machine could not use, and returns how many. It is an error if that is all.
    pub fn narrow_to(&mut self, machine: &Origin, identity: Option<&Identity>) -> Result<u64> {
        const RULE: &str = "a driver uses only what its own compiler made";
        let all = self.members.len();
        if let Some((made, here)) = self.origin.driver.as_ref().zip(machine.driver.as_ref()) {
            ensure!(made.agrees_with(here), "it is for driver {made}, not {here}, and {RULE}");
        }
        let compiler = self.members.values().map(|member| member.stamp.compiler()).max();
        self.members.retain(|_, Member { stamp, .. }| {
            identity.is_none_or(|identity| identity.has_compiler_of(stamp) != Some(false))
        });
        if let Some(own) =
            identity.and_then(|own| own.stamp.as_ref()).filter(|_| self.members.is_empty())
        {
            let (made, here) = (compiler.unwrap_or_default(), own.compiler());
            bail!(
                "it is for another driver, whose compiler was built at {made} and not {here}, and {RULE}"
            );
        }
        self.members.retain(|_, Member { stamp, .. }| {
            machine.gpus.is_empty() && identity.is_none()
                || machine.gpus.iter().any(|gpu| stamp.is_for(gpu.arch))
                || identity.is_some_and(|identity| identity.has_gpu_of(stamp))
        });
        let (made, here) = (self.origin.gpu_names(), machine.gpu_names());
        ensure!(!self.members.is_empty(), "it is for another GPU: {made}, not {here}");
        Ok((all - self.members.len()) as u64)
    }

    /// What it would add to the cache's size.
    pub fn new_bytes(&self, store: &mut Store) -> u64 {
        self.members.keys().for_each(|name| store.want(name));
        let new = self.members.iter().filter(|(name, _)| !store.has(name));
        new.map(|(_, member)| member.bytes - HEADER_BYTES).sum()
    }

    pub fn unpack_into(&self, store: &mut Store) -> Result<()> {
        store.check_index()?;
        let (scratch, mut entries) = (store.scratch()?, Vec::new());
        let failed = format!("cannot write in {}", store.folder.display());
        each_member(&self.file, &mut |name, _, mut contents| {
            let wanted = name.strip_prefix(FOLDER).and_then(|own| self.members.get_key_value(own));
            let Some((name, member)) = wanted else { return Ok(()) };
            if store.has(name) {
                store.present += 1;
                return Ok(());
            }
            let path = scratch.path(name);
            let made = std::fs::create_dir_all(crate::replace::folder_of(&path));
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
    anyhow::anyhow!("it is damaged or cut short ({error})")
}

/// People unpack and repack bundles, and browsers take the gzip off.
fn decompressed(mut file: &File) -> Result<Box<dyn Read + '_>> {
    let mut head = Vec::new();
    file.rewind()?;
    file.take(512).read_to_end(&mut head)?;
    file.rewind()?;
    match () {
        () if head.starts_with(&GZIP_MAGIC) => {
            Ok(Box::new(MultiGzDecoder::new(BufReader::new(file))))
        }
        () if head.get(257..262) == Some(b"ustar") => Ok(Box::new(BufReader::new(file))),
        () if head.is_empty() => bail!("it is empty"),
        () => bail!("it is no bundle; `gpuwhy cache export` writes a gzipped tar archive"),
    }
}

pub(crate) fn starts_like_a_bundle(file: &File) -> bool {
    let mut head = Vec::new();
    drop(decompressed(file).map(|contents| contents.take(4096).read_to_end(&mut head)));
    memchr::memmem::find(&head, b"\"gpuwhy_cache_bundle\"").is_some()
}

type Visitor<'a> = dyn FnMut(&str, u64, &mut dyn Read) -> Result<()> + 'a;

/// Gives each regular file's name, size and contents.
fn each_member(file: &File, visit: &mut Visitor) -> Result<()> {
    let allowance = std::cell::Cell::new(MAX_OVERHEAD_BYTES);
    let complaint = "it holds data that is in no member";
    let reader = LimitedReader { reader: decompressed(file)?, allowance: &allowance, complaint };
    let (mut archive, mut total) = (tar::Archive::new(reader), 0u64);
    for (position, member) in archive.entries().map_err(damaged)?.enumerate() {
        let mut member = member.map_err(damaged)?;
        let path = String::from_utf8_lossy(&member.path_bytes()).into_owned();
        let (name, bytes) = (path.trim_start_matches("./"), member.size());
        total = total.saturating_add(bytes);
        ensure!(
            total <= MAX_BYTES && position < MAX_MEMBERS,
            "it is past the limit of 5 GiB or a million entries, which no cache could hold"
        );
        allowance.set(bytes + MAX_OVERHEAD_BYTES);
        let leads_out = name.starts_with('/') || name.split('/').any(|part| part == "..");
        ensure!(!leads_out, "it holds {name:?}, which is outside the cache");
        // macOS adds a file of attributes beside each one that it packs.
        let is_apples = name.rsplit('/').next().is_some_and(|own| own.starts_with("._"));
        match member.header().entry_type() {
            EntryType::Regular if !is_apples => visit(name, bytes, &mut member)?,
            EntryType::Regular | EntryType::Directory | EntryType::XGlobalHeader => {}
            _ => bail!("it holds {name:?}, which is a link or a device"),
        }
    }
    // Only at its end does gzip show whether all was intact.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop).map_err(damaged)
}
