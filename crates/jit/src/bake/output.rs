//! The place that `-o` names, which gets the whole result or nothing.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::backup::Backup;
use super::{binary, wheel};
use crate::replace::{
    check_replaceable, copy_attributes, folder_of, free_name_beside, place_of, put_in_place,
};
use crate::scratch::is_in_scratch;
use crate::{Scratch, sha256_of};

pub(crate) struct Output {
    pub path: PathBuf,
    /// It is an empty folder. That may be a mount point, which no rename can replace.
    is_filled_in: bool,
    scratch: Scratch,
}

impl Output {
    /// Compiling can take an hour, so a place that cannot be written is found out here.
    pub(crate) fn prepare(input: &Path, named: &Path) -> Result<Self> {
        let path = if input.is_dir() { for_folder(named)? } else { for_file(input, named)? };
        let is_filled_in = path.is_dir();
        let absolute = std::path::absolute(&path)?;
        let mut folders = absolute.ancestors().skip(usize::from(!is_filled_in));
        let existing = folders.find(|folder| folder.exists()).unwrap_or(Path::new("/"));
        Ok(Self { scratch: Scratch::inside(existing)?, is_filled_in, path })
    }

    /// Where to make the result.
    pub(crate) fn draft(&self) -> PathBuf {
        self.scratch.path("output")
    }

    /// Returns where the result is: beside its place, if something else has appeared there.
    pub(crate) fn keep(&self, input: &Path) -> Result<PathBuf> {
        let is_free =
            if input.is_dir() { is_vacant(&self.path) } else { may_replace(&self.path, input) };
        let draft = self.draft();
        if is_free && self.is_filled_in {
            let move_in = |entry: std::io::Result<std::fs::DirEntry>| {
                entry.and_then(|own| std::fs::rename(own.path(), self.path.join(own.file_name())))
            };
            let moved = draft.read_dir()?.try_for_each(move_in);
            moved.with_context(|| format!("cannot write {}", self.path.display()))?;
            return Ok(self.path.clone());
        }
        let path = match (is_free, self.is_filled_in) {
            (true, _) => self.path.clone(),
            // It stays on the draft's file system.
            (false, true) => free_name_beside(&self.path.join("baked"))?,
            (false, false) => free_name_beside(&self.path)?,
        };
        let failed = || format!("cannot write {}", path.display());
        std::fs::create_dir_all(folder_of(&path)).with_context(failed)?;
        put_in_place(&draft, &path)?;
        // Only now, since a read-only folder cannot be moved.
        if input.is_dir() {
            copy_attributes(input, &path).with_context(failed)?;
        }
        Ok(path)
    }
}

fn is_vacant(folder: &Path) -> bool {
    let is_ours = |entry: std::io::Result<std::fs::DirEntry>| {
        entry.is_ok_and(|entry| is_in_scratch(entry.file_name().as_ref()))
    };
    folder.symlink_metadata().is_err() || folder.read_dir().is_ok_and(|mut all| all.all(is_ours))
}

/// Only what is empty, or is the output of an earlier bake. One with a backup was baked in place.
fn may_replace(output: &Path, input: &Path) -> bool {
    let Ok(found) = output.metadata() else { return true };
    let is_copy = || sha256_of(output).is_ok_and(|sum| sha256_of(input).ok() == Some(sum));
    let is_baked = || {
        File::open(output).is_ok_and(|file| binary::is_baked(&file))
            || binary::is_baked_fat_binary(output, input)
            || wheel::is_baked(output)
    };
    // An output has its input's mode.
    let is_protected = found.permissions().readonly()
        && input.metadata().is_ok_and(|own| !own.permissions().readonly());
    found.is_file()
        && !is_protected
        && (found.len() == 0 || !Backup::of(output).exists() && is_baked() || is_copy())
}

fn for_folder(named: &Path) -> Result<PathBuf> {
    ensure!(is_vacant(named), "{} exists; name a new folder, or use --in-place", named.display());
    Ok(named.components().collect())
}

fn for_file(input: &Path, named: &Path) -> Result<PathBuf> {
    // pip reads a wheel's name, so it keeps that.
    let is_folder = named.is_dir()
        || named.as_os_str().as_encoded_bytes().ends_with(b"/")
        || wheel::is_named_like_one(input) && !wheel::is_named_like_one(named) && !named.exists();
    let name = input.file_name().unwrap_or_default();
    let output = if is_folder { named.join(name) } else { named.to_owned() };
    check_replaceable(&output)?;
    let inputs = [place_of(input), input.canonicalize().ok()];
    ensure!(
        place_of(&output).is_none_or(|own| !inputs.contains(&Some(own))),
        "{} is the input; --in-place replaces it and keeps a backup",
        output.display()
    );
    ensure!(
        may_replace(&output, input),
        "-o would overwrite {}, which is read-only or not known as the output of a bake; name another file, or move it away",
        output.display()
    );
    Ok(output)
}
