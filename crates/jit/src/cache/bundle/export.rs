//! `gpuwhy cache export`: packs a cache's entries into a bundle.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flate2::write::GzEncoder;
use gpuwhy_evidence::{Arch, Binary, CacheWork, PackedEntry};
use gpuwhy_fatbin::Kind;
use gpuwhy_sys::replace::{check_replaceable, sync_and_rename};

use super::import::starts_like_a_bundle;
use super::manifest::{self, FORMAT, Gpu, ListedEntry, Manifest, Origin};
use super::{Bundle, FOLDER};
use crate::cache::DriverInfo;
use crate::cache::entry::{Entry, PtxLookup, Stamp, entries, hash_of};
use crate::scratch::ScratchFolder;
use crate::{Spool, sha256_of};

/// Packs the entries that `driver` can use, or all of them if it is `None`. With `programs`, it
/// packs only entries that were compiled from their PTX. What it did is added to `report`.
pub fn export(
    cache: &Path,
    target: &Path,
    (origin, driver): (Origin, Option<&DriverInfo>),
    programs: Option<(&Spool, &[Binary])>,
    report: &mut CacheWork,
) -> Result<()> {
    check_target(target)?;
    let mut chosen: Vec<Entry> = entries(cache).collect();
    let sources = programs.map(|(spool, binaries)| source_files(&chosen, spool, binaries));
    chosen.retain(|entry| sources.as_ref().is_none_or(|files| files.contains_key(&entry.name())));
    let usable = |entry: &Entry| {
        let stamp =
            entry.stamp().filter(|stamp| stamp.is_complete && hash_of(&entry.name()).is_some())?;
        let suits =
            |driver: &DriverInfo| driver.may_have_compiler_of(&stamp) && driver.has_gpu_of(&stamp);
        driver.is_none_or(suits).then_some(stamp)
    };
    let kept = Vec::from_iter(chosen.iter().filter_map(|entry| Some((entry, usable(entry)?))));
    if kept.is_empty() {
        let has = match (chosen.is_empty(), &sources) {
            (true, None) => "no entries",
            (true, Some(_)) => "no entries for that program",
            (false, _) => "only entries that are damaged, unknown, or for another driver or GPU",
        };
        bail!("the JIT cache in {} has {has}; `gpuwhy cache warm` fills it", cache.display());
    }

    let listed = |(entry, stamp): &(&Entry, Stamp)| {
        let sha256 = sha256_of(&entry.path)
            .with_context(|| format!("cannot read {}", entry.path.display()))?;
        let (compiler, target) = (Some(stamp.compiler()), stamp.target);
        Ok(ListedEntry { name: entry.name(), bytes: entry.size_bytes, sha256, compiler, target })
    };
    let gpus = gpus_of(&origin, kept.iter().filter_map(|(_, stamp)| stamp.target));
    let entries = kept.iter().map(listed).collect::<Result<_>>()?;
    let manifest =
        Manifest { gpuwhy_cache_bundle: FORMAT, origin: Origin { gpus, ..origin }, entries };
    let scratch = ScratchFolder::beside(target)?;
    let draft = scratch.join("bundle");
    write(&draft, &manifest, cache)
        .with_context(|| format!("cannot write {}", target.display()))?;
    Bundle::open(File::open(&draft)?)
        .context("the cache changed while it was packed; try again")?;
    check_target(target)?;
    sync_and_rename(&draft, target)?;

    let packed = kept.iter().map(|(entry, stamp)| PackedEntry {
        name: entry.name(),
        target: stamp.target,
        size_bytes: entry.size_bytes,
        kernel: entry.first_kernel(),
        file: sources.as_ref().and_then(|files| files.get(&entry.name()).cloned()),
    });
    report.packed = packed.collect();
    report.entries_left_out = (chosen.len() - kept.len()) as u64;
    report.bundle_origin = Some(manifest.origin.to_string());
    Ok(())
}

/// Overwrites only a bundle, since `cache export ./program` is an easy slip for `--for ./program`.
fn check_target(target: &Path) -> Result<()> {
    check_replaceable(target)?;
    let is_free = !target.metadata().is_ok_and(|file| file.len() > 0);
    let is_bundle = || File::open(target).is_ok_and(|file| starts_like_a_bundle(&file));
    ensure!(is_free || is_bundle(), "{} is not a bundle; name another file", target.display());
    Ok(())
}

/// Maps the name of each entry that was compiled from one of `binaries` to the first such file.
fn source_files(entries: &[Entry], spool: &Spool, binaries: &[Binary]) -> BTreeMap<String, String> {
    let (cache, mut files) = (PtxLookup::new(entries), BTreeMap::new());
    for binary in binaries {
        for container in spool.listing(binary.spool_id).iter() {
            for code in container.entries.iter().filter(|code| code.kind == Kind::Ptx) {
                // The PTX is decompressed only if some entry has about its size.
                let ptx = LazyCell::new(|| spool.ptx(container, code));
                for (entry, stamp) in cache.candidates(code.bytes) {
                    if ptx.as_ref().is_ok_and(|ptx| entry.options_for(stamp, ptx).is_some()) {
                        files.entry(entry.name()).or_insert_with(|| binary.path.clone());
                    }
                }
            }
        }
    }
    files
}

/// The entries' distinct targets, with the name of this machine's GPU where it is one of them.
fn gpus_of(machine: &Origin, targets: impl Iterator<Item = Arch>) -> Vec<Gpu> {
    let archs = BTreeSet::from_iter(targets.map(|target| Arch::new(target.number)));
    let present = |arch| machine.gpus.iter().find(|gpu| gpu.arch == arch).cloned();
    archs.into_iter().map(|arch| present(arch).unwrap_or(Gpu { name: None, arch })).collect()
}

fn write(file: &Path, manifest: &Manifest, cache: &Path) -> io::Result<()> {
    let mut archive =
        tar::Builder::new(GzEncoder::new(File::create(file)?, flate2::Compression::new(3)));
    let mut append = |name: &str, bytes: u64, contents: &mut dyn Read| {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, contents.take(bytes))
    };
    let text = serde_json::to_vec_pretty(manifest)?;
    append(manifest::NAME, text.len() as u64, &mut text.as_slice())?;
    for ListedEntry { name, bytes, .. } in &manifest.entries {
        append(&format!("{FOLDER}{name}"), *bytes, &mut File::open(cache.join(name))?)?;
    }
    archive.into_inner()?.finish().map(drop)
}
