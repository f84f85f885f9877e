//! Replaces files atomically, and picks a fallback name when the requested one is taken.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::XattrFlags;

/// The longest chain of symbolic links that Linux follows, for callers that follow one by hand.
pub const MAX_LINKS: usize = 40;
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;
const MAX_FALLBACK_NAMES: u32 = 1000;

pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Canonicalises all but the last component, which may be a link or may not exist yet.
pub fn with_canonical_parent(file: &Path) -> Option<PathBuf> {
    Some(folder_of(file).canonicalize().ok()?.join(file.file_name()?))
}

/// Refuses a device, a pipe or `-`, which a rename would replace with a regular file.
pub fn check_replaceable(target: &Path) -> Result<()> {
    // /dev/stdout may lead to a regular file, and /dev/shm is an ordinary folder.
    let is_special = ["/dev", "/proc"].iter().any(|folder| target.starts_with(folder))
        && !target.starts_with("/dev/shm");
    let is_file_or_absent = target.metadata().map_or(true, |found| found.is_file());
    let is_replaceable = !is_special && target != Path::new("-") && is_file_or_absent;
    ensure!(is_replaceable, "cannot write {}: name a regular file", target.display());
    Ok(())
}

/// Replaces a link at `target` too, and so never changes a file that others share.
pub fn sync_and_rename(draft: &Path, target: &Path) -> Result<()> {
    let synced = File::open(draft).and_then(|file| file.sync_all());
    synced
        .and_then(|()| std::fs::rename(draft, target))
        .with_context(|| format!("cannot write {}", target.display()))
}

/// For `a.json`: `a.gpuwhy.json`, `a.gpuwhy-2.json` and so on.
pub fn fallback_names(taken: &Path) -> impl Iterator<Item = PathBuf> {
    (1..=MAX_FALLBACK_NAMES).map(|number| {
        let infix = if number == 1 { "gpuwhy".to_owned() } else { format!("gpuwhy-{number}") };
        taken.with_extension(infix).with_added_extension(taken.extension().unwrap_or_default())
    })
}

/// Copies the mode, and also the owner and extended attributes if this user is allowed to.
pub fn copy_attributes(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = from.metadata()?;
    let kept_owner = chown(to, Some(metadata.uid()), Some(metadata.gid())).is_ok();
    // A user who may not set the owner may still set the group.
    drop(chown(to, None, Some(metadata.gid())));
    let (mut names, mut value) = (vec![0; MAX_ATTRIBUTE_BYTES], vec![0; MAX_ATTRIBUTE_BYTES]);
    let length = rustix::fs::listxattr(from, &mut names[..]).unwrap_or(0);
    for name in names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        if let Ok(length) = rustix::fs::getxattr(from, name, &mut value[..]) {
            let _ = rustix::fs::setxattr(to, name, &value[..length], XattrFlags::empty());
        }
    }
    // With a different owner, setuid and setgid bits would grant this user's rights.
    let mode = metadata.mode() & if kept_owner { 0o7777 } else { 0o1777 };
    std::fs::set_permissions(to, PermissionsExt::from_mode(mode))
}
