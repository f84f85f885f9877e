//! `gpuwhy bake`: compiles a file's PTX ahead of time, and adds the machine code to the file.
//!
//! It plans every file first, then runs all compilations, and only then writes. See docs/bake.md.

mod backup;
mod batch;
mod binary;
mod elf;
mod files;
mod header_space;
mod input_file;
mod output;
mod ptxas;
mod python_record;
mod rewrite;
mod wheel;
mod wrappers;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gpuwhy_evidence::{Arch, Assembler, Bake, BakeOutcome, BakedFile, Version, path_text};
use gpuwhy_sys::replace::copy_attributes;
use walkdir::DirEntry;

use crate::scratch::ScratchFolder;
use crate::{Limits, Progress, Targets};
pub use backup::BACKUP_SUFFIX;
use backup::Backup;
use batch::Batch;
use input_file::InputFile;
use output::Output;
pub use ptxas::identify_ptxas;

pub enum Destination {
    Output(PathBuf),
    InPlace { keep_backup: bool },
}

/// The facts that decide which ptxas can compile one file for one GPU.
pub struct PtxasQuery<'a> {
    pub file: &'a str,
    pub gpu: Arch,
    /// The newest ISA version among the PTX to compile.
    pub ptx: Version,
    /// The newest ISA version in the whole file, which hints at the CUDA version that built it.
    pub newest_ptx: Option<Version>,
    /// The CUDA version that the file's cubins record.
    pub toolkit: Option<Version>,
}

pub struct Request<'a> {
    pub input: &'a Path,
    pub destination: Destination,
    pub targets: Targets,
    pub limits: Limits,
    pub choose_ptxas: &'a dyn Fn(&PtxasQuery) -> Result<Assembler>,
    pub progress: &'a Progress,
}

/// Returns the report and the result's path. A file that cannot be baked is reported, not an error.
pub fn bake(request: &Request) -> Result<(Bake, PathBuf)> {
    let (input, name) = (request.input, request.input.display());
    let metadata = input.metadata().with_context(|| format!("cannot read {name}"))?;
    ensure!(metadata.is_dir() || metadata.is_file(), "{name} is neither a file nor a folder");
    if let Some(file) = Backup::baked_file_of(input) {
        bail!("{name} is the backup of {}; name that file", file.display());
    }
    let (output, _lock) = match &request.destination {
        Destination::Output(output) => (Some(Output::prepare(input, output)?), None),
        Destination::InPlace { .. } => (None, files::lock(input)?),
    };
    let tree = metadata.is_dir().then(|| files::list_tree(input)).transpose()?;
    let paths = match &tree {
        Some(tree) => tree.iter().filter_map(|entry| candidate(entry, input)).collect(),
        None if output.is_none() => vec![files::follow_sibling_links(input)],
        None => vec![input.to_owned()],
    };
    let (mut batch, mut inputs) = (Batch::new(request)?, Vec::new());
    for path in paths {
        inputs.extend(InputFile::plan(&path, tree.is_none(), &mut batch)?);
    }
    ensure!(
        !inputs.is_empty(),
        "{name} has no program or library with GPU code of its own; `gpuwhy scan` shows where the code is"
    );
    if let Some(file) = inputs.iter().find(|file| output.is_none() && file.needs_baking()) {
        // Fail now, and not after an hour of compiling, if the folder is read-only.
        ScratchFolder::beside(&file.path)?;
    }
    batch.compile_all()?;

    let (mut result, mut taken_output) = (input.to_owned(), None);
    if let Destination::InPlace { keep_backup } = request.destination {
        for file in &mut inputs {
            let path = file.path.clone();
            file.write(&path, keep_backup, &batch);
            file.update_python_record(&path);
        }
    } else if let Some(output) = output
        && write_draft(&output.draft(), tree.as_deref(), &mut inputs, &batch)?
    {
        result = output.commit(input)?;
        taken_output = (result != output.path).then(|| output.path.display().to_string());
    }
    let files = inputs.into_iter().flat_map(InputFile::into_reports).collect();
    let (assemblers, seconds) = (batch.assemblers(), 0.0);
    Ok((Bake { files, assemblers, result: path_text::of(&result), taken_output, seconds }, result))
}

/// A link to a file inside `root` is skipped, since that file is baked under its own name.
fn candidate(entry: &DirEntry, root: &Path) -> Option<PathBuf> {
    let path = entry.path();
    let is_file = path.is_file() && !(entry.path_is_symlink() && files::links_into(path, root));
    (is_file && Backup::baked_file_of(path).is_none()).then(|| path.to_owned())
}

/// Writes the whole output of `-o` to `draft`. Returns false if it must be discarded, because a
/// file failed or because the one named file could not be baked.
fn write_draft(
    draft: &Path,
    tree: Option<&[DirEntry]>,
    inputs: &mut [InputFile],
    batch: &Batch,
) -> Result<bool> {
    let input = batch.request.input;
    if let Some(tree) = tree {
        files::copy_tree(input, tree, draft)?;
        for file in inputs.iter_mut() {
            let target = draft.join(file.path.strip_prefix(input)?);
            file.write(&target, false, batch);
            file.update_python_record(&target);
        }
    } else if inputs[0].needs_baking() {
        inputs[0].write(draft, false, batch);
    } else if inputs[0].has_problems() {
        return Ok(false);
    } else {
        files::copy_file(input, draft).context("cannot copy it")?;
    }
    if inputs.iter().any(InputFile::has_failed) {
        for file in inputs {
            file.fail("nothing was written, as another file failed");
        }
        return Ok(false);
    }
    // This comes last, since it can make a folder read-only.
    for folder in tree.into_iter().flatten().rev().filter(|entry| entry.file_type().is_dir()) {
        copy_attributes(folder.path(), &draft.join(folder.path().strip_prefix(input)?))?;
    }
    Ok(true)
}

/// Puts back the original of a file, or of each baked file below a folder.
pub fn restore(input: &Path) -> Result<Bake> {
    let _lock = files::lock(input)?;
    let baked_file = |entry: &DirEntry| Backup::baked_file_of(entry.path());
    let baked = match input.is_dir() {
        true => files::list_tree(input)?.iter().filter_map(baked_file).collect(),
        false => vec![files::follow_sibling_links(input)],
    };
    let restore = |file: &PathBuf| {
        let backup = Some(Backup::of(file)).filter(Backup::is_restorable)?;
        let size = || file.metadata().map_or(0, |metadata| metadata.len());
        let bytes_before = size();
        let failure = backup.restore().and_then(|()| python_record::update_installed(file)).err();
        Some(BakedFile {
            path: file.display().to_string(),
            outcome: if failure.is_some() { BakeOutcome::Failed } else { BakeOutcome::Restored },
            bytes_before,
            bytes_after: size(),
            reasons: failure.iter().map(|error| format!("{error:#}")).collect(),
            ..BakedFile::default()
        })
    };
    let (files, result) = (Vec::from_iter(baked.iter().filter_map(restore)), input.display());
    ensure!(!files.is_empty(), "{result} has no backup; only `bake --in-place` makes one");
    Ok(Bake { files, result: result.to_string(), ..Bake::default() })
}
