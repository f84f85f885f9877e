//! The destination of `bake -o`, which gets the complete result or nothing.

use std::fs::DirEntry;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpuwhy_sys::replace::{
    check_replaceable, copy_attributes, fallback_names, folder_of, sync_and_rename,
    with_canonical_parent,
};

use super::backup::Backup;
use super::{binary, wheel};
use crate::scratch::{ScratchFolder, is_scratch_name};
use crate::sha256_of;

pub(super) struct Output {
    pub(super) path: PathBuf,
    /// An existing empty folder is filled rather than replaced, since it may be a mount point.
    is_existing_folder: bool,
    scratch: ScratchFolder,
}

impl Output {
    /// Checks the destination first, since compiling can take an hour.
    pub(super) fn prepare(input: &Path, named: &Path) -> Result<Self> {
        let is_taken = input.is_dir() && !is_absent_or_empty(named);
        ensure!(!is_taken, "{} exists; name a new folder, or use --in-place", named.display());
        let path =
            if input.is_dir() { named.components().collect() } else { file_path(input, named)? };
        let is_existing_folder = path.is_dir();
        let absolute = std::path::absolute(&path)?;
        let mut folders = absolute.ancestors().skip(usize::from(!is_existing_folder));
        let existing = folders.find(|folder| folder.exists()).unwrap_or(Path::new("/"));
        Ok(Self { scratch: ScratchFolder::inside(existing)?, is_existing_folder, path })
    }

    /// Where to write the result before [`Self::commit`].
    pub(super) fn draft(&self) -> PathBuf {
        self.scratch.join("output")
    }

    /// Moves the draft into place. If something has appeared there meanwhile, it goes beside that.
    pub(super) fn commit(&self, input: &Path) -> Result<PathBuf> {
        let (draft, mut path) = (self.draft(), self.path.clone());
        let is_free =
            if input.is_dir() { is_absent_or_empty(&path) } else { may_replace(&path, input) };
        if !is_free {
            // A name inside the existing folder is on the draft's file system.
            let taken = if self.is_existing_folder { path.join("baked") } else { path };
            let free = fallback_names(&taken).find(|name| name.symlink_metadata().is_err());
            path =
                free.with_context(|| format!("there is no free name beside {}", taken.display()))?;
        } else if self.is_existing_folder {
            for entry in draft.read_dir()? {
                let name = entry?.file_name();
                let moved = std::fs::rename(draft.join(&name), path.join(&name));
                moved.with_context(|| format!("cannot write {}", path.display()))?;
            }
            return Ok(path);
        }
        let failed = || format!("cannot write {}", path.display());
        std::fs::create_dir_all(folder_of(&path)).with_context(failed)?;
        sync_and_rename(&draft, &path)?;
        // This comes last, since a read-only folder cannot be moved.
        if input.is_dir() {
            copy_attributes(input, &path).with_context(failed)?;
        }
        Ok(path)
    }
}

fn is_absent_or_empty(folder: &Path) -> bool {
    let is_ours =
        |entry: io::Result<DirEntry>| entry.is_ok_and(|file| is_scratch_name(&file.file_name()));
    folder.symlink_metadata().is_err() || folder.read_dir().is_ok_and(|mut all| all.all(is_ours))
}

/// Allows an empty file, a copy of the input, or an earlier output. A file with a backup was baked
/// in place, and is not an output.
fn may_replace(output: &Path, input: &Path) -> bool {
    let Ok(found) = output.metadata() else { return true };
    let is_copy = || sha256_of(output).is_ok_and(|sum| sha256_of(input).ok() == Some(sum));
    let is_baked = || {
        binary::is_baked_elf(output)
            || binary::is_baked_fat_binary(output, input)
            || wheel::is_baked(output)
    };
    // An output gets its input's mode, so it is read-only on purpose only if the input is not.
    let is_protected = found.permissions().readonly()
        && input.metadata().is_ok_and(|input| !input.permissions().readonly());
    found.is_file()
        && !is_protected
        && (found.len() == 0 || !Backup::of(output).exists() && is_baked() || is_copy())
}

fn file_path(input: &Path, named: &Path) -> Result<PathBuf> {
    // pip parses a wheel's file name, so a wheel keeps its name inside a new folder.
    let is_folder = named.is_dir()
        || named.as_os_str().as_encoded_bytes().ends_with(b"/")
        || wheel::has_wheel_name(input) && !wheel::has_wheel_name(named) && !named.exists();
    let name = input.file_name().unwrap_or_default();
    let output = if is_folder { named.join(name) } else { named.to_owned() };
    check_replaceable(&output)?;
    let inputs = [with_canonical_parent(input), input.canonicalize().ok()];
    let name = output.display();
    let is_input =
        with_canonical_parent(&output).is_some_and(|output| inputs.contains(&Some(output)));
    ensure!(!is_input, "{name} is the input; --in-place replaces it and keeps a backup");
    ensure!(
        may_replace(&output, input),
        "-o would overwrite {name}, which is read-only or not the output of a bake; name another file, or move it away"
    );
    Ok(output)
}
