//! Lists the files below a folder, each once however many links lead to it.

use std::collections::{HashSet, VecDeque};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpuwhy_evidence::path_text;
use gpuwhy_jit::bake::BACKUP_ENDING;

use super::Contents;
use super::member::is_passed_over;

/// Their files are endless, or block when read.
const KERNEL_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];

pub struct Entry {
    /// Where to open it.
    pub path: PathBuf,
    /// What to call it.
    pub name: String,
    pub bytes: u64,
}

impl Entry {
    fn new(path: PathBuf, metadata: &Metadata) -> Self {
        Self { name: path_text::of(&path), bytes: metadata.len(), path }
    }

    /// The regular file that `path` leads to, under its real name.
    pub fn resolved(path: &Path) -> Option<Self> {
        let real = path.canonicalize().ok()?;
        let metadata = real.metadata().ok().filter(Metadata::is_file)?;
        Some(Self::new(real, &metadata))
    }
}

/// `wanted` sees each name that is no folder's. What cannot be entered is in the second result.
pub fn walk(root: &Path, wanted: &dyn Fn(&str) -> bool) -> (Vec<Entry>, Contents) {
    let (mut files, mut skipped, mut seen) = (Vec::new(), Contents::default(), HashSet::new());
    // Links wait at the back, so that a file goes by its real name when that is below the root too.
    let mut pending = VecDeque::from([root.to_owned()]);
    while let Some(path) = pending.pop_front() {
        let name = || path.display().to_string();
        let metadata = match path.metadata() {
            Ok(metadata) => metadata,
            Err(error)
                if path.is_symlink() && error.kind() != std::io::ErrorKind::PermissionDenied =>
            {
                let is_dangling = error.kind() == std::io::ErrorKind::NotFound;
                skipped.absorb(Contents::harmless(
                    &name(),
                    if is_dangling { "a symbolic link to nothing" } else { "a symbolic link loop" },
                ));
                continue;
            }
            Err(error) => {
                skipped.absorb(Contents::problem(&name(), error));
                continue;
            }
        };
        let leads_up = || {
            path.canonicalize()
                .ok()
                .zip(path.parent().and_then(|parent| parent.canonicalize().ok()))
                .is_some_and(|(target, here)| here.starts_with(target))
        };
        if metadata.is_dir() && path != root && path.is_symlink() && leads_up() {
            skipped.absorb(Contents::harmless(&name(), "a symbolic link loop"));
        } else if !seen.insert((metadata.dev(), metadata.ino())) {
            continue;
        } else if metadata.is_file() {
            files.push(Entry::new(path, &metadata));
        } else if !metadata.is_dir() {
            skipped.absorb(Contents::harmless(&name(), "a FIFO, socket or device, not a file"));
        } else if (path == root || !is_kernel_folder(&path))
            && let Err(error) = enter(&path, wanted, &mut pending)
        {
            skipped.absorb(Contents::problem(&name(), error));
        }
    }
    (files, skipped.sorted())
}

fn is_kernel_folder(path: &Path) -> bool {
    path.canonicalize()
        .is_ok_and(|real| KERNEL_FOLDERS.iter().any(|folder| real == Path::new(folder)))
}

fn enter(
    folder: &Path,
    wanted: &dyn Fn(&str) -> bool,
    pending: &mut VecDeque<PathBuf>,
) -> std::io::Result<()> {
    let mut entries = folder.read_dir()?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_cached_key(|entry| std::cmp::Reverse(entry.file_name()));
    for entry in entries {
        let (kind, name) = (entry.file_type()?, entry.file_name());
        let name = name.to_string_lossy();
        if name.ends_with(BACKUP_ENDING) {
            continue;
        } else if kind.is_symlink() {
            pending.push_back(entry.path());
        } else if kind.is_dir() && name != "__pycache__"
            || !kind.is_dir() && wanted(&name) && !is_passed_over(&name)
        {
            pending.push_front(entry.path());
        }
    }
    Ok(())
}
