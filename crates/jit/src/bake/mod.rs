//! Compiles a file's PTX ahead of time, and adds the machine code to it. See docs/bake.md.

mod backup;
mod binary;
mod compilations;
mod elf;
mod files;
mod output;
mod ptxas;
mod record;
mod rewrite;
mod room;
mod unit;
mod wheel;
mod wrappers;

use std::fs::Metadata;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gpuwhy_evidence::{Arch, Assembler, Bake, BakeOutcome, BakedFile, Version, path_text};
use gpuwhy_fatbin::FileKind;

use crate::{Limits, Progress, Scratch, Spool, Targets};
use backup::Backup;
pub use backup::ENDING as BACKUP_ENDING;
use compilations::Compilations;
use output::Output;
pub use ptxas::identify as identify_assembler;
use unit::Unit;

pub enum Destination {
    Output(PathBuf),
    InPlace { keeps_backup: bool },
}

/// What decides which ptxas may serve one file on one GPU.
pub struct Need<'a> {
    pub file: &'a str,
    pub gpu: Arch,
    /// The newest ISA version that is to be compiled.
    pub ptx: Version,
    /// These two show what built the file: its newest PTX of all, and what its cubins say.
    pub newest_ptx: Option<Version>,
    pub toolkit: Option<Version>,
}

pub struct Request<'a> {
    pub input: &'a Path,
    pub destination: Destination,
    pub targets: Targets,
    pub limits: Limits,
    pub choose: &'a dyn Fn(&Need) -> Result<Assembler>,
    pub progress: &'a Progress,
}

type Tree = Vec<(PathBuf, Metadata)>;

fn is_runnable(kind: FileKind) -> bool {
    matches!(kind, FileKind::Loadable | FileKind::FatBinary)
}

/// Also returns the path of the result. A file that cannot be baked is no error, but goes on record.
pub fn bake(request: &Request) -> Result<(Bake, PathBuf)> {
    let input = request.input;
    let metadata = input.metadata().with_context(|| format!("cannot read {}", input.display()))?;
    ensure!(
        metadata.is_dir() || metadata.is_file(),
        "{} is neither a file nor a folder",
        input.display()
    );
    if let Some(file) = Backup::owner(input) {
        bail!("{} is the backup of {}; name that file", input.display(), file.display());
    }
    let (output, _turn) = match &request.destination {
        Destination::Output(output) => (Some(Output::prepare(input, output)?), None),
        Destination::InPlace { .. } => (None, files::take_turn(input)?),
    };
    let tree = metadata.is_dir().then(|| files::below(input)).transpose()?;
    let mut compilations = Compilations::new(Spool::new(Some(request.targets.clone()))?);
    let mut units = Vec::new();
    for source in sources(input, tree.as_ref(), output.is_none()) {
        units.extend(Unit::plan(&source, tree.is_none(), request, &mut compilations)?);
    }
    if units.is_empty() {
        bail!(
            "{} has no program or library with GPU code of its own; `gpuwhy scan` shows where the code is",
            input.display()
        );
    }
    if let Some(unit) = units.iter().find(|unit| output.is_none() && unit.has_orders()) {
        // A place that cannot be written is found out before the compiling.
        Scratch::beside(&unit.source)?;
    }
    compilations.run(request.limits, request.progress)?;

    let (mut result, mut taken_output) = (input.to_owned(), None);
    if let Destination::InPlace { keeps_backup } = request.destination {
        for unit in &mut units {
            let file = unit.source.clone();
            unit.write(&file, keeps_backup, &request.targets, &compilations);
            unit.update_record(&file);
        }
    } else if let Some(output) = output
        && write_output(request, tree.as_ref(), &mut units, &compilations, &output.draft())?
    {
        result = output.keep(input)?;
        taken_output = (result != output.path).then(|| output.path.display().to_string());
    }
    let bake = Bake {
        files: units.into_iter().flat_map(Unit::records).collect(),
        assemblers: compilations.assemblers(),
        result: path_text::of(&result),
        taken_output,
        seconds: 0.0,
    };
    Ok((bake, result))
}

fn sources(input: &Path, tree: Option<&Tree>, is_in_place: bool) -> Vec<PathBuf> {
    let Some(tree) = tree else {
        return vec![if is_in_place { files::own_file(input) } else { input.to_owned() }];
    };
    let is_source = |(path, metadata): &&(PathBuf, Metadata)| {
        let is_own_link =
            metadata.is_symlink() && path.is_file() && !files::leads_inside(path, input);
        (metadata.is_file() || is_own_link) && Backup::owner(path).is_none()
    };
    tree.iter().filter(is_source).map(|(path, _)| path.clone()).collect()
}

/// Makes the whole output at `made`. False if it is not to be kept: something failed, or all that
/// needed baking was left.
fn write_output(
    request: &Request,
    tree: Option<&Tree>,
    units: &mut [Unit],
    compilations: &Compilations,
    made: &Path,
) -> Result<bool> {
    let (input, has_orders) = (request.input, units.iter().any(Unit::has_orders));
    if !has_orders && tree.is_none() && units.iter().any(Unit::has_news) {
        return Ok(false);
    }
    match tree {
        Some(tree) => files::copy_tree(input, tree, made)?,
        None if !has_orders => files::copy_file(input, made).context("cannot copy it")?,
        None => {}
    }
    for unit in units.iter_mut() {
        let inner = unit.source.strip_prefix(input)?;
        let target = if tree.is_some() { made.join(inner) } else { made.to_owned() };
        unit.write(&target, false, &request.targets, compilations);
        if tree.is_some() {
            unit.update_record(&target);
        }
    }
    if units.iter().any(Unit::has_failed) {
        units
            .iter_mut()
            .for_each(|unit| unit.abandon("nothing was written, as another file failed"));
        return Ok(false);
    }
    tree.map_or(Ok(()), |tree| files::finish_tree(input, tree, made))?;
    Ok(true)
}

/// Puts back the original of a file, or of each baked file below a folder.
pub fn restore(input: &Path) -> Result<Bake> {
    let _turn = files::take_turn(input)?;
    let baked: Vec<PathBuf> = match input.is_dir() {
        true => files::below(input)?.iter().filter_map(|(path, _)| Backup::owner(path)).collect(),
        false => vec![files::own_file(input)],
    };
    let restore = |file: &PathBuf| {
        let backup = Some(Backup::of(file)).filter(|own| own.exists() && !own.is_orphan())?;
        let bytes = || file.metadata().map_or(0, |found| found.len());
        let bytes_before = bytes();
        let failure = backup.restore().and_then(|()| record::update_installed(file)).err();
        Some(BakedFile {
            path: file.display().to_string(),
            outcome: if failure.is_some() { BakeOutcome::Failed } else { BakeOutcome::Restored },
            bytes_before,
            bytes_after: bytes(),
            reasons: failure.iter().map(|error| format!("{error:#}")).collect(),
            ..BakedFile::default()
        })
    };
    let files: Vec<BakedFile> = baked.iter().filter_map(restore).collect();
    ensure!(
        !files.is_empty(),
        "{} has no backup; only `bake --in-place` makes one",
        input.display()
    );
    Ok(Bake { files, result: input.display().to_string(), ..Bake::default() })
}
