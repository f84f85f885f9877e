//! What is replaced in one step: a binary, or a wheel with all of its own.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpuwhy_evidence::{BakeOutcome, BakedFile, path_text};

use super::backup::Backup;
use super::binary::{self, Binary, Found, kind_of};
use super::compilations::Compilations;
use super::{Request, files, is_runnable, record, wheel};
use crate::replace::{copy_attributes, put_in_place};
use crate::{Scratch, Targets};

const CHANGED: &str = "something else changed it while it was baked";

pub(crate) struct Unit {
    pub source: PathBuf,
    /// From before it was read.
    fingerprint: Option<files::Fingerprint>,
    /// With their names in the wheel.
    binaries: Vec<(String, Binary)>,
    /// Where a wheel's members are.
    unpacked: Option<Scratch>,
    /// Why it could not be read at all.
    failure: Option<String>,
}

impl Unit {
    /// `None` if it has no GPU code. In a folder, only what a program loads is looked at.
    pub(crate) fn plan(
        source: &Path,
        is_named: bool,
        request: &Request,
        compilations: &mut Compilations,
    ) -> Result<Option<Self>> {
        let name = path_text::of(source);
        let mut unit = Self {
            source: source.to_owned(),
            fingerprint: files::fingerprint(source),
            binaries: Vec::new(),
            unpacked: None,
            failure: None,
        };
        match File::open(source).and_then(kind_of) {
            Ok(Some(kind)) if is_named || is_runnable(kind) => {
                let binary = Binary::plan(
                    Found { path: source, name, kind, is_named },
                    request,
                    compilations,
                )?;
                unit.binaries.extend(binary.map(|binary| (String::new(), binary)));
            }
            Ok(None) if wheel::is_named_like_one(source) => {
                unit.plan_wheel(is_named, request, compilations)?
            }
            Ok(_) => {}
            Err(error) => unit.failure = Some(error.to_string()),
        }
        Ok((!unit.binaries.is_empty() || unit.failure.is_some()).then_some(unit))
    }

    fn plan_wheel(
        &mut self,
        is_named: bool,
        request: &Request,
        compilations: &mut Compilations,
    ) -> Result<()> {
        let (scratch, mut fatal) = (Scratch::temporary()?, None);
        let unpacked = wheel::unpack(&self.source, &scratch, &mut |member, copy, kind| {
            let name = format!("{}!{member}", path_text::of(&self.source));
            let binary =
                Binary::plan(Found { path: copy, name, kind, is_named }, request, compilations)
                    .map_err(|error| {
                        fatal = Some(error);
                        anyhow::anyhow!("it was not planned")
                    })?;
            let is_needed = binary.as_ref().is_some_and(Binary::has_orders);
            self.binaries.extend(binary.map(|binary| (member.to_owned(), binary)));
            Ok(is_needed)
        });
        self.failure = unpacked.err().map(|error| format!("{error:#}"));
        self.unpacked = self.has_orders().then_some(scratch);
        fatal.map_or(Ok(()), Err)
    }

    pub(crate) fn has_orders(&self) -> bool {
        self.binaries.iter().any(|(_, binary)| binary.has_orders())
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.is_some()
            || self.binaries.iter().any(|(_, own)| own.record.outcome == BakeOutcome::Failed)
    }

    /// Whether there is anything to say of it.
    pub(crate) fn has_news(&self) -> bool {
        self.has_failed() || self.binaries.iter().any(|(_, own)| !own.record.reasons.is_empty())
    }

    /// A failure is noted in the records, and leaves `target` as it was.
    pub(crate) fn write(
        &mut self,
        target: &Path,
        keeps_backup: bool,
        targets: &Targets,
        compilations: &Compilations,
    ) {
        if !self.has_orders() {
            return;
        }
        if self.has_failed() {
            return self.abandon("another part of the wheel could not be read");
        }
        let was_link_to = target.read_link().ok().map(|own| own.display().to_string());
        // A backup that is there already has to learn of the new contents.
        let backup = Some(Backup::of(target)).filter(|own| keeps_backup || own.is_current());
        let written = self.try_write(target, backup.as_ref(), targets, compilations);
        for (_, binary) in self.binaries.iter_mut().filter(|(_, binary)| binary.has_orders()) {
            match &written {
                Err(error) => binary.fail(error),
                Ok(set_aside) => {
                    binary.record.earlier_backup =
                        set_aside.as_ref().map(|own| own.display().to_string());
                    binary.record.backup =
                        backup.as_ref().map(|own| own.original.display().to_string());
                    binary.record.was_link_to = was_link_to.clone();
                }
            }
        }
    }

    /// Also for a file that was baked earlier, so that baking again mends its package's RECORD.
    pub(crate) fn update_record(&mut self, target: &Path) {
        let is_baked = self.has_orders()
            || Backup::of(target).exists()
            || File::open(target).is_ok_and(|file| binary::is_baked(&file));
        if is_baked && !self.has_failed() {
            self.failure = record::update_installed(target).err().map(|error| format!("{error:#}"));
        }
    }

    /// For a result that is not kept after all.
    pub(crate) fn abandon(&mut self, reason: &str) {
        let is_lost = |own: &Binary| own.has_orders() && own.record.outcome != BakeOutcome::Failed;
        for (_, binary) in self.binaries.iter_mut().filter(|(_, binary)| is_lost(binary)) {
            binary.fail(&anyhow::anyhow!(reason.to_owned()));
        }
    }

    /// Returns where the backup of an earlier version has gone, if there was one.
    fn try_write(
        &mut self,
        target: &Path,
        backup: Option<&Backup>,
        targets: &Targets,
        compilations: &Compilations,
    ) -> Result<Option<PathBuf>> {
        let is_same = || files::fingerprint(&self.source) == self.fingerprint;
        ensure!(is_same(), CHANGED);
        let scratch = Scratch::beside(target)?;
        let made = scratch.path("baked");
        let mut needy = self.binaries.iter_mut().filter(|(_, binary)| binary.has_orders());
        if self.unpacked.is_some() {
            let mut baked = BTreeMap::new();
            for (number, (member, binary)) in needy.enumerate() {
                let copy = scratch.path(number.to_string());
                binary.write(&copy, targets, compilations).context(member.clone())?;
                baked.insert(member.clone(), copy);
            }
            wheel::repack(&self.source, &baked, &made).context("the wheel cannot be written")?;
        } else {
            needy.try_for_each(|(_, binary)| binary.write(&made, targets, compilations))?;
        }
        copy_attributes(&self.source, &made)?;
        ensure!(is_same(), CHANGED);
        match backup {
            Some(backup) => backup.replace(&made, &scratch),
            None => put_in_place(&made, target).map(|()| None),
        }
    }

    /// Of all that was baked, or needed to be.
    pub(crate) fn records(self) -> Vec<BakedFile> {
        let failure = self.failure.map(|reason| BakedFile {
            path: path_text::of(&self.source),
            outcome: BakeOutcome::Failed,
            reasons: vec![reason],
            ..BakedFile::default()
        });
        let records = self.binaries.into_iter().map(|(_, binary)| binary.record);
        let is_news = |own: &BakedFile| own.outcome != BakeOutcome::Left || !own.reasons.is_empty();
        failure.into_iter().chain(records.filter(is_news)).collect()
    }
}
