//! A file that `bake` adds machine code to, and replaces in one step: a binary, or a wheel of them.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpuwhy_evidence::{BakeOutcome, BakedFile, path_text};
use gpuwhy_sys::replace::{copy_attributes, sync_and_rename};

use super::backup::Backup;
use super::batch::Batch;
use super::binary::{Binary, is_baked_elf, is_loadable, kind_of};
use super::{files, python_record, wheel};
use crate::scratch::ScratchFolder;

#[derive(Default)]
pub(super) struct InputFile {
    pub(super) path: PathBuf,
    /// Taken before the file was read, to detect a change during the bake.
    fingerprint: Option<files::Fingerprint>,
    /// By their names in the wheel. The name is empty if the file is not a wheel.
    binaries: Vec<(String, Binary)>,
    /// Holds the members of a wheel that need baking.
    unpacked: Option<ScratchFolder>,
    /// A failure of the file as a whole.
    error: Option<String>,
}

impl InputFile {
    /// Returns `None` if it has no GPU code. An object, cubin or PTX file counts only if `is_named`:
    /// given on the command line, and not found in a folder.
    pub(super) fn plan(path: &Path, is_named: bool, batch: &mut Batch) -> Result<Option<Self>> {
        let fingerprint = files::fingerprint(path);
        let mut input = Self { path: path.to_owned(), fingerprint, ..Self::default() };
        match File::open(path).and_then(kind_of) {
            Ok(Some(kind)) if is_named || is_loadable(&kind) => {
                let binary = Binary::plan(path, path_text::of(path), is_named, batch)?;
                input.binaries.extend(binary.map(|binary| (String::new(), binary)));
            }
            // It is no kind of binary.
            Ok(None) if wheel::has_wheel_name(path) => input.plan_wheel(is_named, batch)?,
            Ok(_) => {}
            Err(error) => input.error = Some(error.to_string()),
        }
        Ok((!input.binaries.is_empty() || input.error.is_some()).then_some(input))
    }

    fn plan_wheel(&mut self, is_named: bool, batch: &mut Batch) -> Result<()> {
        let scratch = ScratchFolder::in_temp_dir()?;
        for unpacked in wheel::unpack_binaries(&self.path, &scratch) {
            self.error = unpacked.as_ref().err().map(|error| format!("{error:#}"));
            let Ok((member, copy)) = unpacked else { break };
            let name = format!("{}!{member}", path_text::of(&self.path));
            let binary = Binary::plan(&copy, name, is_named, batch)?;
            if !binary.as_ref().is_some_and(Binary::needs_baking) {
                std::fs::remove_file(&copy)?;
            }
            self.binaries.extend(binary.map(|binary| (member, binary)));
        }
        self.unpacked = self.needs_baking().then_some(scratch);
        Ok(())
    }

    pub(super) fn needs_baking(&self) -> bool {
        self.binaries.iter().any(|(_, binary)| binary.needs_baking())
    }

    fn binaries_to_bake(&mut self) -> impl Iterator<Item = &mut (String, Binary)> {
        self.binaries.iter_mut().filter(|(_, binary)| binary.needs_baking())
    }

    pub(super) fn has_failed(&self) -> bool {
        self.error.is_some() || self.binaries.iter().any(|(_, binary)| binary.has_failed())
    }

    /// Whether it has failed, or has code that cannot be baked.
    pub(super) fn has_problems(&self) -> bool {
        self.has_failed() || self.binaries.iter().any(|(_, file)| !file.report.reasons.is_empty())
    }

    /// Marks the binaries that were to be baked as failed, unless they already are.
    pub(super) fn fail(&mut self, reason: &str) {
        for (_, binary) in self.binaries_to_bake().filter(|(_, binary)| !binary.has_failed()) {
            binary.fail(reason);
        }
    }

    /// Replaces `target`, which is this file or its copy for `-o`. A failure leaves it unchanged.
    pub(super) fn write(&mut self, target: &Path, keep_backup: bool, batch: &Batch) {
        if !self.needs_baking() {
            return;
        } else if self.has_failed() {
            return self.fail("another part of the wheel could not be read");
        }
        let link_target = target.read_link().ok();
        // Even with --no-backup, an existing backup gets the new checksum, which --restore checks.
        let backup = Some(Backup::of(target)).filter(|backup| keep_backup || backup.is_current());
        let earlier_backup = match self.try_write(target, backup.as_ref(), batch) {
            Ok(earlier_backup) => earlier_backup,
            Err(error) => return self.fail(&format!("{error:#}")),
        };
        let text = |path: &PathBuf| path.display().to_string();
        for (_, Binary { report, .. }) in self.binaries_to_bake() {
            report.backup = backup.as_ref().map(|backup| text(&backup.original));
            report.earlier_backup = earlier_backup.as_ref().map(text);
            report.was_link_to = link_target.as_ref().map(text);
        }
    }

    /// Returns the new path of an earlier version's backup, if one had to be moved.
    fn try_write(
        &mut self,
        target: &Path,
        backup: Option<&Backup>,
        batch: &Batch,
    ) -> Result<Option<PathBuf>> {
        self.ensure_unchanged()?;
        let scratch = ScratchFolder::beside(target)?;
        let draft = scratch.join("baked");
        if self.unpacked.is_some() {
            let mut baked = BTreeMap::new();
            for (index, (member, binary)) in self.binaries_to_bake().enumerate() {
                let copy = scratch.join(index.to_string());
                binary.write(&copy, batch).context(member.clone())?;
                baked.insert(member.clone(), copy);
            }
            wheel::repack(&self.path, &baked, &draft).context("the wheel cannot be written")?;
        } else {
            self.binaries_to_bake().try_for_each(|(_, binary)| binary.write(&draft, batch))?;
        }
        copy_attributes(&self.path, &draft)?;
        self.ensure_unchanged()?;
        match backup {
            Some(backup) => backup.replace_file(&draft, &scratch),
            None => sync_and_rename(&draft, target).map(|()| None),
        }
    }

    fn ensure_unchanged(&self) -> Result<()> {
        let is_unchanged = files::fingerprint(&self.path) == self.fingerprint;
        ensure!(is_unchanged, "something else changed it while it was baked");
        Ok(())
    }

    /// Updates pip's list of file hashes. It also repairs that for a file that was baked earlier.
    pub(super) fn update_python_record(&mut self, target: &Path) {
        let is_baked = self.needs_baking() || Backup::of(target).exists() || is_baked_elf(target);
        if is_baked && !self.has_failed() {
            self.error =
                python_record::update_installed(target).err().map(|error| format!("{error:#}"));
        }
    }

    /// Omits the binaries that needed nothing.
    pub(super) fn into_reports(self) -> impl Iterator<Item = BakedFile> {
        let failure = self.error.map(|reason| BakedFile {
            path: path_text::of(&self.path),
            outcome: BakeOutcome::Failed,
            reasons: vec![reason],
            ..BakedFile::default()
        });
        let reports = self.binaries.into_iter().map(|(_, binary)| binary.report);
        let all = failure.into_iter().chain(reports);
        all.filter(|report| report.outcome != BakeOutcome::Unchanged || !report.reasons.is_empty())
    }
}
