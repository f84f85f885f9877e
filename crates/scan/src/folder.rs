//! Lists the files below a folder, each once however many links lead to it.

use std::collections::{HashSet, VecDeque};
use std::fs::Metadata;
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpuwhy_evidence::path_text;
use gpuwhy_jit::bake::BACKUP_SUFFIX;
use walkdir::WalkDir;

use crate::Contents;

/// Their files are endless, or block when read.
const KERNEL_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];
/// Most files of an environment have one of these, and need not be opened.
const IGNORED_SUFFIXES: [&str; 12] =
    [".py", ".pyc", ".pyi", ".h", ".hpp", ".cuh", ".txt", ".md", ".html", ".js", ".class", ".png"];

/// Whether the name shows that a file has no GPU code, or is a backup that nothing loads.
pub(crate) fn is_ignored(name: &str) -> bool {
    name.ends_with(BACKUP_SUFFIX) || IGNORED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

pub struct Entry {
    /// The path to open.
    pub path: PathBuf,
    /// The path to report.
    pub name: String,
    pub bytes: u64,
}

impl Entry {
    fn new(path: &Path, metadata: &Metadata) -> Self {
        Self { name: path_text::of(path), bytes: metadata.len(), path: path.to_owned() }
    }

    /// The regular file that `path` leads to, under its real name.
    pub fn resolved(path: &Path) -> Option<Self> {
        let real = path.canonicalize().ok()?;
        Some(Self::new(&real, &real.metadata().ok().filter(Metadata::is_file)?))
    }
}

/// Returns the files whose names are `wanted`, and a problem for each path that was skipped.
pub fn walk(root: &Path, wanted: &dyn Fn(&str) -> bool) -> (Vec<Entry>, Contents) {
    let mut walk = Walk::default();
    // Links are followed last, so that a file which is also below the root keeps its real name.
    let mut links = VecDeque::from([root.to_owned()]);
    while let Some(start) = links.pop_front() {
        if !walk.visit(&start, start == root) {
            continue;
        }
        let mut entries = WalkDir::new(&start).min_depth(1).sort_by_file_name().into_iter();
        while let Some(entry) = entries.next() {
            let Ok(entry) = entry.map_err(|error| walk.add_error(error, &start)) else { continue };
            let name = entry.file_name().to_string_lossy();
            if entry.file_type().is_dir() {
                if name == "__pycache__" || !walk.visit(entry.path(), false) {
                    entries.skip_current_dir();
                }
            } else if entry.path_is_symlink() && !name.ends_with(BACKUP_SUFFIX) {
                links.push_back(entry.into_path());
            } else if wanted(&name) && !is_ignored(&name) {
                walk.visit(entry.path(), false);
            }
        }
    }
    (walk.files, walk.skipped.sorted())
}

#[derive(Default)]
struct Walk {
    files: Vec<Entry>,
    skipped: Contents,
    /// Device and inode numbers.
    seen: HashSet<(u64, u64)>,
}

impl Walk {
    /// Records what `path` leads to. Returns true for a folder that should be entered.
    fn visit(&mut self, path: &Path, is_root: bool) -> bool {
        let skipped = |reason| Contents::skipped(&path.to_string_lossy(), reason);
        let problem = match path.metadata() {
            Err(error) if !path.is_symlink() || error.kind() == PermissionDenied => {
                Contents::error(&path.to_string_lossy(), error)
            }
            Err(error) if error.kind() == NotFound => skipped("a symbolic link to nothing"),
            Err(_) => skipped("a symbolic link loop"),
            Ok(target) if target.is_dir() && !is_root && links_to_ancestor(path) => {
                skipped("a symbolic link loop")
            }
            Ok(target) if !self.seen.insert((target.dev(), target.ino())) => return false,
            Ok(target) if target.is_dir() => return is_root || !is_kernel_folder(path),
            Ok(target) if target.is_file() => {
                self.files.push(Entry::new(path, &target));
                return false;
            }
            Ok(_) => skipped("a FIFO, socket or device, not a file"),
        };
        self.skipped.merge(problem);
        false
    }

    fn add_error(&mut self, error: walkdir::Error, root: &Path) {
        let reason = error.io_error().map_or(error.to_string(), ToString::to_string);
        self.skipped.add_error(&error.path().unwrap_or(root).to_string_lossy(), reason);
    }
}

fn links_to_ancestor(path: &Path) -> bool {
    let real = || Some((path.parent()?.canonicalize().ok()?, path.canonicalize().ok()?));
    path.is_symlink() && real().is_some_and(|(parent, target)| parent.starts_with(target))
}

fn is_kernel_folder(path: &Path) -> bool {
    path.canonicalize().is_ok_and(|real| KERNEL_FOLDERS.map(Path::new).contains(&&*real))
}
