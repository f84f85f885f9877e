//! Finding the files to bake, and copying them, without ever following a link to write.

use std::fs::{File, Metadata};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use gpuwhy_evidence::Binary;
use sha2::{Digest, Sha256};

use crate::replace::{MAX_LINKS, copy_attributes, folder_of};
use crate::scratch::is_in_scratch;

/// What changes when a file is replaced or written to. Making a hard link to it changes none.
pub(crate) type Fingerprint = (u64, u64, u64, Option<SystemTime>);

pub(crate) fn fingerprint(path: &Path) -> Option<Fingerprint> {
    path.metadata().ok().map(|own| (own.dev(), own.ino(), own.len(), own.modified().ok()))
}

/// Waits until no other gpuwhy on this machine is changing `path`, as when a job array starts.
///
/// The lock is a name for a socket, which leaves no file, and is not in the way of a user's `flock`.
pub(crate) fn take_turn(path: &Path) -> Result<Option<UnixListener>> {
    let path = own_file(path);
    let folder = if path.is_dir() { &path } else { folder_of(&path) };
    check_not_shared(folder)?;
    let (device, inode, ..) = fingerprint(folder).unwrap_or_default();
    let file = path.file_name().filter(|_| !path.is_dir()).unwrap_or_default();
    let name = format!(
        "gpuwhy-bake-{device:x}-{inode:x}-{:.32x}",
        Sha256::digest(file.as_encoded_bytes())
    );
    loop {
        match UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                std::thread::sleep(Duration::from_millis(50))
            }
            other => return Ok(other.ok()),
        }
    }
}

/// Some installers link a package's whole folder into their cache.
fn check_not_shared(folder: &Path) -> Result<()> {
    let is_site =
        |path: &Path| ["site-packages", "dist-packages"].iter().any(|own| path.ends_with(own));
    let is_cache = |path: &Path| {
        Binary::is_in_package_cache(&format!("{}/", path.display()))
            || path.iter().any(|own| own == ".cache")
    };
    // Without its last slash, which would have a link followed.
    let named: PathBuf = std::path::absolute(folder)?.components().collect();
    for link in named.ancestors().filter(|ancestor| ancestor.is_symlink()) {
        let real = link.canonicalize().unwrap_or_default();
        if link.ancestors().skip(1).any(is_site) || is_cache(&real) && !is_cache(link) {
            let (link, real) = (link.display(), real.display());
            bail!(
                "{link} is a link to {real}, which other environments may share; use -o, or name that path"
            );
        }
    }
    Ok(())
}

/// Follows links within a folder, as from `libx.so` to `libx.so.1`. One that leads elsewhere may
/// lead into a package cache, so it is that link which gets replaced.
pub(crate) fn own_file(path: &Path) -> PathBuf {
    let next = |link: &PathBuf| {
        let target = folder_of(link).join(link.read_link().ok()?);
        let is_beside =
            folder_of(&target).canonicalize().ok()? == folder_of(link).canonicalize().ok()?;
        is_beside.then(|| link.with_file_name(target.file_name().unwrap_or_default()))
    };
    std::iter::successors(Some(path.to_owned()), next).take(MAX_LINKS).last().unwrap_or_default()
}

/// All that is below a folder, each folder before its contents. Links are not entered.
pub(crate) fn below(root: &Path) -> Result<Vec<(PathBuf, Metadata)>> {
    let (mut found, mut folders) = (Vec::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        let listed = folder.read_dir().and_then(Iterator::collect::<io::Result<Vec<_>>>);
        for entry in listed.with_context(|| format!("cannot read {}", folder.display()))? {
            if !is_in_scratch(entry.file_name().as_ref()) {
                let metadata = entry
                    .metadata()
                    .with_context(|| format!("cannot read {}", entry.path().display()))?;
                folders.extend(metadata.is_dir().then(|| entry.path()));
                found.push((entry.path(), metadata));
            }
        }
    }
    found.sort_by(|(a, _), (b, _)| a.cmp(b));
    Ok(found)
}

/// Whether a link's next step is to something else below `root`, which is baked in its own right.
pub(crate) fn leads_inside(link: &Path, root: &Path) -> bool {
    let step = || {
        let target = folder_of(link).join(link.read_link().ok()?);
        Some(folder_of(&target).canonicalize().ok()?.starts_with(root.canonicalize().ok()?))
    };
    step() == Some(true)
}

/// Python trusts a `.pyc` by its source's time, so that is kept too.
pub(crate) fn copy_file(from: &Path, to: &Path) -> io::Result<()> {
    let (mut source, mut copy) = (File::open(from)?, File::create_new(to)?);
    io::copy(&mut source, &mut copy)?;
    copy.set_modified(source.metadata()?.modified()?)?;
    copy_attributes(from, to)
}

/// Copies what [`below`] found, apart from devices and pipes. Folders stay writable until the end.
pub(crate) fn copy_tree(root: &Path, found: &[(PathBuf, Metadata)], to: &Path) -> Result<()> {
    std::fs::create_dir(to)?;
    for (path, metadata) in found {
        let copy = to.join(path.strip_prefix(root)?);
        let copied = match () {
            () if metadata.is_dir() => std::fs::create_dir(&copy),
            () if metadata.is_file() => copy_file(path, &copy),
            () if metadata.is_symlink() => {
                link_for_copy(path, root).and_then(|own| symlink(own, &copy))
            }
            () => Ok(()),
        };
        copied.with_context(|| format!("cannot copy {}", path.display()))?;
    }
    Ok(())
}

pub(crate) fn finish_tree(root: &Path, found: &[(PathBuf, Metadata)], to: &Path) -> Result<()> {
    for (folder, _) in found.iter().rev().filter(|(_, metadata)| metadata.is_dir()) {
        copy_attributes(folder, &to.join(folder.strip_prefix(root)?))?;
    }
    Ok(())
}

/// A link within the tree must lead into the copy, and one out of it to where it did.
fn link_for_copy(link: &Path, root: &Path) -> io::Result<PathBuf> {
    let (target, here) = (link.read_link()?, folder_of(link).canonicalize()?);
    let step = here.join(&target);
    let Ok(folder) = folder_of(&step).canonicalize() else { return Ok(target) };
    let whole =
        folder.join(step.components().next_back().map_or("".as_ref(), |own| own.as_os_str()));
    let root = root.canonicalize()?;
    Ok(match (whole.strip_prefix(&root), here.strip_prefix(&root)) {
        (Ok(inner), Ok(depth)) if target.is_absolute() => {
            depth.iter().map(|_| Path::new("..")).chain([inner]).collect()
        }
        (Err(_), _) if target.is_relative() => whole,
        _ => target,
    })
}
