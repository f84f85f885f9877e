use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use flate2::write::GzEncoder;
use gpuwhy_evidence::{Arch, Binary, PackedEntry};
use gpuwhy_fatbin::Kind;

use super::import::starts_like_a_bundle;
use super::manifest::{self, Gpu, Listed, Manifest, Origin};
use super::{Bundle, FOLDER};
use crate::cache::Identity;
use crate::cache::entry::{ByPtx, Entry, Stamp, entries, hash_of};
use crate::replace::{check_replaceable, put_in_place};
use crate::{Scratch, Spool, sha256_of};

pub struct Exported {
    pub origin: Origin,
    pub packed: Vec<PackedEntry>,
    pub left_out: u64,
}

/// Packs the entries that this machine can use, or all if it has no driver to ask. With
/// `programs`, only those that were compiled from their PTX.
pub fn export(
    cache: &Path,
    target: &Path,
    (origin, identity): (Origin, Option<&Identity>),
    programs: Option<(&Spool, &[&Binary])>,
) -> Result<Exported> {
    check_target(target)?;
    let all: Vec<Entry> = entries(cache).collect();
    let owners = programs.map(|(spool, binaries)| owners(&all, spool, binaries));
    let is_chosen =
        |entry: &Entry| owners.as_ref().is_none_or(|own| own.contains_key(&entry.name()));
    let chosen: Vec<Entry> = all.into_iter().filter(is_chosen).collect();
    let usable = |entry: &Entry| {
        let stamp =
            entry.stamp().filter(|stamp| stamp.is_whole && hash_of(&entry.name()).is_some());
        stamp.filter(|stamp| identity.is_none_or(|identity| identity.can_use(stamp)))
    };
    let kept: Vec<(&Entry, Stamp)> =
        chosen.iter().filter_map(|entry| Some((entry, usable(entry)?))).collect();
    if kept.is_empty() {
        let lack = match (chosen.is_empty(), &owners) {
            (true, None) => "no entries",
            (true, Some(_)) => "no entries for that program",
            (false, _) => {
                "only entries that are damaged, of an unknown format, or for another driver or GPU"
            }
        };
        bail!("the JIT cache in {} has {lack}; `gpuwhy cache warm` fills it", cache.display());
    }

    let listed = |(entry, stamp): &(&Entry, Stamp)| {
        let sha256 = sha256_of(&entry.path)
            .with_context(|| format!("cannot read {}", entry.path.display()))?;
        let (compiler, target) = (Some(stamp.compiler()), stamp.target);
        Ok(Listed { name: entry.name(), bytes: entry.size_bytes, sha256, compiler, target })
    };
    let gpus = gpus_of(&origin, kept.iter().filter_map(|(_, stamp)| stamp.target));
    let listed = kept.iter().map(listed).collect::<Result<_>>()?;
    let manifest = Manifest::new(Origin { gpus, ..origin }, listed);
    let scratch = Scratch::beside(target)?;
    let made = scratch.path("bundle");
    write(&made, &manifest, cache).with_context(|| format!("cannot write {}", target.display()))?;
    Bundle::open(File::open(&made)?).context("the cache changed while it was packed; try again")?;
    check_target(target)?;
    put_in_place(&made, target)?;

    let packed = |(entry, stamp): &(&Entry, Stamp)| PackedEntry {
        name: entry.name(),
        target: stamp.target,
        size_bytes: entry.size_bytes,
        kernel: entry.first_kernel(),
        file: owners.as_ref().and_then(|owners| owners.get(&entry.name()).cloned()),
    };
    let left_out = (chosen.len() - kept.len()) as u64;
    Ok(Exported { origin: manifest.origin, packed: kept.iter().map(packed).collect(), left_out })
}

/// `cache export ./program` is an easy slip for `--for ./program`.
fn check_target(target: &Path) -> Result<()> {
    check_replaceable(target)?;
    let is_taken = target.metadata().is_ok_and(|own| own.len() > 0);
    if is_taken && !File::open(target).is_ok_and(|file| starts_like_a_bundle(&file)) {
        bail!("{} exists and is no bundle; name another file", target.display());
    }
    Ok(())
}

/// For each entry that was compiled from these files' PTX, the first such file.
fn owners(all: &[Entry], spool: &Spool, binaries: &[&Binary]) -> BTreeMap<String, String> {
    let (cached, mut owners) = (ByPtx::new(all), BTreeMap::new());
    for binary in binaries {
        for container in spool.containers(binary.kept_as).iter() {
            for code in container.entries.iter().filter(|code| code.kind == Kind::Ptx) {
                let mut candidates = cached.candidates(code.bytes).peekable();
                let Some(ptx) = candidates.peek().and_then(|_| spool.ptx(container, code).ok())
                else {
                    continue;
                };
                for (entry, _) in
                    candidates.filter(|(own, stamp)| own.options_after(stamp, &ptx).is_some())
                {
                    owners.entry(entry.name()).or_insert_with(|| binary.path.clone());
                }
            }
        }
    }
    owners
}

/// The entries' targets, with the name of this machine's GPU where it is one of them.
fn gpus_of(machine: &Origin, targets: impl Iterator<Item = Arch>) -> Vec<Gpu> {
    let numbers: std::collections::BTreeSet<u32> = targets.map(|target| target.number).collect();
    let gpu = |arch: Arch| {
        let own = machine.gpus.iter().find(|gpu| gpu.arch == arch);
        own.cloned().unwrap_or(Gpu { name: None, arch })
    };
    numbers.into_iter().map(Arch::new).map(gpu).collect()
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
    for Listed { name, bytes, .. } in &manifest.entries {
        append(&format!("{FOLDER}{name}"), *bytes, &mut File::open(cache.join(name))?)?;
    }
    archive.into_inner()?.finish().map(drop)
}
