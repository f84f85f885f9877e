//! Puts a finished file in its place, or beside what must not be replaced.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::XattrFlags;

/// As many as the kernel follows.
pub const MAX_LINKS: usize = 40;
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;
const MAX_NAMES_BESIDE: u32 = 1000;

pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Its folder's real path, and its own name, which may be that of a link or of nothing yet.
pub fn place_of(file: &Path) -> Option<PathBuf> {
    Some(folder_of(file).canonicalize().ok()?.join(file.file_name()?))
}

/// A rename would put a file in the place of a device or a pipe.
pub(crate) fn check_replaceable(target: &Path) -> Result<()> {
    let is_kernels = ["/dev", "/proc"].iter().any(|folder| target.starts_with(folder))
        && !target.starts_with("/dev/shm");
    if is_kernels || target == Path::new("-") || target.metadata().is_ok_and(|own| !own.is_file()) {
        bail!("cannot write {}: name a regular file", target.display());
    }
    Ok(())
}

/// Replaces the name `target`, and so writes through no link of either kind.
pub(crate) fn put_in_place(made: &Path, target: &Path) -> Result<()> {
    let done = File::open(made).and_then(|file| file.sync_all());
    done.and_then(|()| std::fs::rename(made, target))
        .with_context(|| format!("cannot write {}", target.display()))
}

/// For `a.json`: `a.gpuwhy.json`, `a.gpuwhy-2.json` and so on.
pub fn names_beside(taken: &Path) -> impl Iterator<Item = PathBuf> {
    (1..=MAX_NAMES_BESIDE).map(|number| {
        let infix = if number == 1 { "gpuwhy".to_owned() } else { format!("gpuwhy-{number}") };
        taken.with_extension(infix).with_added_extension(taken.extension().unwrap_or_default())
    })
}

pub(crate) fn free_name_beside(taken: &Path) -> Result<PathBuf> {
    let free = names_beside(taken).find(|name| name.symlink_metadata().is_err());
    free.with_context(|| format!("there is no free name beside {}", taken.display()))
}

/// Gives `to` the mode of `from`, and its owner and extended attributes as far as this user may.
pub fn copy_attributes(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = from.metadata()?;
    let has_owner = chown(to, Some(metadata.uid()), Some(metadata.gid())).is_ok();
    drop(chown(to, None, Some(metadata.gid())));
    let (mut names, mut value) = (vec![0; MAX_ATTRIBUTE_BYTES], vec![0; MAX_ATTRIBUTE_BYTES]);
    let length = rustix::fs::listxattr(from, &mut names[..]).unwrap_or(0);
    for name in names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        if let Ok(length) = rustix::fs::getxattr(from, name, &mut value[..]) {
            let _ = rustix::fs::setxattr(to, name, &value[..length], XattrFlags::empty());
        }
    }
    // Set-id bits would lend this user's rights instead of the owner's.
    let mode = metadata.mode() & if has_owner { 0o7777 } else { 0o1777 };
    std::fs::set_permissions(to, PermissionsExt::from_mode(mode))
}
