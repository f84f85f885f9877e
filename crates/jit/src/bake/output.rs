//! The place that `-o` names, which gets the whole result or nothing.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{files, wheel};
use crate::Scratch;
use crate::scratch::{check_replaceable, folder_of, put_in_place};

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

    pub(crate) fn keep(&self, input: &Path) -> Result<()> {
        let (draft, failed) = (self.draft(), || format!("cannot write {}", self.path.display()));
        if self.is_filled_in {
            let move_in = |entry: std::io::Result<std::fs::DirEntry>| {
                entry.and_then(|own| std::fs::rename(own.path(), self.path.join(own.file_name())))
            };
            return draft.read_dir()?.try_for_each(move_in).with_context(failed);
        }
        std::fs::create_dir_all(folder_of(&self.path)).with_context(failed)?;
        put_in_place(&draft, &self.path)?;
        // Only now, since a read-only folder cannot be moved.
        if input.is_dir() {
            files::copy_attributes(input, &self.path).with_context(failed)?;
        }
        Ok(())
    }
}

fn for_folder(named: &Path) -> Result<PathBuf> {
    let is_empty = named.read_dir().is_ok_and(|mut all| all.next().is_none());
    ensure!(
        is_empty || named.symlink_metadata().is_err(),
        "{} exists; name a new folder, or use --in-place",
        named.display()
    );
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
    let place = |path: &Path| Some(folder_of(path).canonicalize().ok()?.join(path.file_name()?));
    let inputs = [place(input), input.canonicalize().ok()];
    ensure!(
        place(&output).is_none_or(|own| !inputs.contains(&Some(own))),
        "{} is the input; --in-place replaces it and keeps a backup",
        output.display()
    );
    Ok(output)
}
