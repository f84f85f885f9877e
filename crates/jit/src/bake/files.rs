//! File system work for baking: locking, following links safely, and listing and copying folders.

use std::fs::File;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use gpuwhy_evidence::Binary;
use gpuwhy_sys::replace::{MAX_LINKS, copy_attributes, folder_of};
use sha2::{Digest, Sha256};
use walkdir::{DirEntry, WalkDir};

use crate::scratch::is_scratch_name;

/// Device, inode, size and modification time. Unlike ctime, a new hard link changes none of them.
pub(super) type Fingerprint = (u64, u64, u64, Option<SystemTime>);

pub(super) fn fingerprint(path: &Path) -> Option<Fingerprint> {
    path.metadata().ok().map(|file| (file.dev(), file.ino(), file.len(), file.modified().ok()))
}

/// Waits until no other gpuwhy on this machine is changing `path`, as when a job array starts.
///
/// The lock is an abstract socket name, which leaves no file and cannot block a user's `flock`.
pub(super) fn lock(path: &Path) -> Result<Option<UnixListener>> {
    let path = follow_sibling_links(path);
    let folder = if path.is_dir() { &path } else { folder_of(&path) };
    check_not_shared(folder)?;
    let (device, inode, ..) = fingerprint(folder).unwrap_or_default();
    let file = path.file_name().filter(|_| !path.is_dir()).unwrap_or_default();
    let hash = Sha256::digest(file.as_encoded_bytes());
    let name = format!("gpuwhy-bake-{device:x}-{inode:x}-{hash:.32x}");
    loop {
        match UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                std::thread::sleep(Duration::from_millis(50))
            }
            other => return Ok(other.ok()),
        }
    }
}

/// Refuses a folder reached through a link into a package cache, which some installers make.
fn check_not_shared(folder: &Path) -> Result<()> {
    let is_site = |path: &Path| path.ends_with("site-packages") || path.ends_with("dist-packages");
    let is_cache = |path: &Path| {
        Binary::is_in_package_cache(&format!("{}/", path.display()))
            || path.iter().any(|part| part == ".cache")
    };
    // This drops a trailing slash, which would make `is_symlink` follow the link.
    let named: PathBuf = std::path::absolute(folder)?.components().collect();
    for link in named.ancestors().filter(|ancestor| ancestor.is_symlink()) {
        let real = link.canonicalize().unwrap_or_default();
        if link.ancestors().skip(1).any(is_site) || is_cache(&real) && !is_cache(link) {
            let (link, real) = (link.display(), real.display());
            bail!("{link} links to {real}, which others may share; use -o, or name that path");
        }
    }
    Ok(())
}

/// Follows links within one folder, as from `libx.so` to `libx.so.1`. A link that leads elsewhere
/// may lead into a package cache, so that link is itself replaced by the baked file.
pub(super) fn follow_sibling_links(path: &Path) -> PathBuf {
    let next = |link: &PathBuf| {
        let target = link_target(link)?;
        let is_sibling = folder_of(&target) == folder_of(link).canonicalize().ok()?;
        is_sibling.then(|| link.with_file_name(target.file_name().unwrap_or_default()))
    };
    std::iter::successors(Some(path.to_owned()), next).take(MAX_LINKS).last().unwrap_or_default()
}

/// Follows one link, and canonicalises the folder that it leads to.
fn link_target(link: &Path) -> Option<PathBuf> {
    let target = folder_of(link).join(link.read_link().ok()?);
    Some(folder_of(&target).canonicalize().ok()?.join(target.components().next_back()?))
}

pub(super) fn links_into(link: &Path, root: &Path) -> bool {
    link_target(link).zip(root.canonicalize().ok()).is_some_and(|(to, root)| to.starts_with(root))
}

/// Lists everything below a folder, each folder before its contents. Links are not followed.
pub(super) fn list_tree(root: &Path) -> Result<Vec<DirEntry>> {
    let entries = WalkDir::new(root).min_depth(1).sort_by_file_name().into_iter();
    let entries = entries.filter_entry(|entry| !is_scratch_name(entry.file_name()));
    entries.collect::<Result<_, _>>().map_err(|error| anyhow!("cannot list the folder: {error}"))
}

/// Keeps the modification time too, since Python uses it to validate `.pyc` files.
pub(super) fn copy_file(from: &Path, to: &Path) -> io::Result<()> {
    let (mut source, mut copy) = (File::open(from)?, File::create_new(to)?);
    io::copy(&mut source, &mut copy)?;
    copy.set_modified(source.metadata()?.modified()?)?;
    copy_attributes(from, to)
}

/// Copies what [`list_tree`] found, except for devices, pipes and the attributes of folders.
pub(super) fn copy_tree(root: &Path, tree: &[DirEntry], to: &Path) -> Result<()> {
    std::fs::create_dir(to)?;
    for entry in tree {
        let (path, copy) = (entry.path(), to.join(entry.path().strip_prefix(root)?));
        let copied = match entry.file_type() {
            kind if kind.is_dir() => std::fs::create_dir(&copy),
            kind if kind.is_file() => copy_file(path, &copy),
            kind if kind.is_symlink() => copy_link(entry, root, &copy),
            _ => Ok(()),
        };
        copied.with_context(|| format!("cannot copy {}", path.display()))?;
    }
    Ok(())
}

/// A link within the tree must lead into the copy, and a link out of it must keep its destination.
fn copy_link(link: &DirEntry, root: &Path, copy: &Path) -> io::Result<()> {
    let target = link.path().read_link()?;
    let Some(resolved) = link_target(link.path()) else { return symlink(target, copy) };
    match resolved.strip_prefix(root.canonicalize()?) {
        Ok(inside) if target.is_absolute() => {
            let inside = if inside == "" { ".".as_ref() } else { inside };
            symlink(Path::new(&"../".repeat(link.depth() - 1)).join(inside), copy)
        }
        Err(_) if target.is_relative() => symlink(resolved, copy),
        _ => symlink(target, copy),
    }
}
