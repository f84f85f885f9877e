//! Bakes one program, library or fat binary: plans its missing cubins, writes a copy, verifies it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gpuwhy_evidence::{Arch, BakeOutcome, BakedFile, Version};
use gpuwhy_fatbin::write::CONTAINER_HEADER_BYTES;
use gpuwhy_fatbin::{
    self as fatbin, CodeSection, Container, Entry, FileInput, FileKind, Kind, Listing,
};

use super::batch::Batch;
use super::elf::{self, Elf};
use super::rewrite::{Additions, ElfRewriter, copy_containers};
use super::{PtxasQuery, ptxas, wrappers};
use crate::targets::{Module, PTX_UNUSED};
use crate::{Spool, Targets};

type ModulesByGpu<'a> = Vec<(Arch, Vec<Module<'a>>)>;

struct PlannedCubin {
    container: Range<u64>,
    gpu: Arch,
    compilation_id: usize,
}

#[derive(Default)]
pub(super) struct Binary {
    path: PathBuf,
    /// `None` for a `.fatbin` file.
    rewriter: Option<ElfRewriter>,
    containers: Vec<Container>,
    cubins: Vec<PlannedCubin>,
    pub(super) report: BakedFile,
}

pub(super) fn kind_of(contents: impl std::io::Read) -> std::io::Result<Option<FileKind>> {
    Ok(fatbin::identify(&fatbin::read_head(contents)?))
}

/// Whether a running program can load a file of this kind.
pub(super) fn is_loadable(kind: &FileKind) -> bool {
    matches!(kind, FileKind::Loadable | FileKind::FatBinary)
}

fn list(file: &File, everywhere: bool, spool: Option<&Spool>) -> Result<Listing> {
    let (length, sink) = (file.metadata()?.len(), spool.map(|spool| spool as _));
    Ok(fatbin::list(&mut FileInput::new(file, 0..length), length, everywhere, sink)?)
}

pub(super) fn is_baked_elf(path: &Path) -> bool {
    let elf = File::open(path).ok().and_then(|file| Elf::read(&file).ok());
    elf.is_some_and(|elf| elf.sections_named(fatbin::SUPERSEDED_SECTION).next().is_some())
}

/// A `.fatbin` has no section to mark it as baked. It counts if it has all the entries of `input`.
pub(super) fn is_baked_fat_binary(output: &Path, input: &Path) -> bool {
    let raw_entries = |path: &Path| -> Result<Vec<Vec<u8>>> {
        let file = File::open(path)?;
        ensure!(kind_of(&file)? == Some(FileKind::FatBinary));
        let spans = list(&file, false, None)?.containers.into_iter().map(|found| found.span);
        spans.map(|span| elf::read(&file, span.start + CONTAINER_HEADER_BYTES..span.end)).collect()
    };
    let (Ok(before), Ok(after)) = (raw_entries(input), raw_entries(output)) else { return false };
    before.len() == after.len() && before.iter().zip(&after).all(|(old, new)| new.ends_with(old))
}

impl Binary {
    /// Adds the file's compilations to `batch`. Returns `None` if it has no GPU code, and an error
    /// only if no ptxas suits it. `is_named` is false for a file that was found in a folder.
    pub(super) fn plan(
        path: &Path,
        name: String,
        is_named: bool,
        batch: &mut Batch,
    ) -> Result<Option<Self>> {
        let bytes = path.metadata().map_or(0, |metadata| metadata.len());
        let mut binary = Self { path: path.to_owned(), ..Self::default() };
        let report = &mut binary.report;
        (report.path, report.bytes_before, report.bytes_after) = (name, bytes, bytes);
        match list_for_baking(path, is_named, &batch.spool) {
            Ok(listing) if listing.containers.is_empty() => return Ok(None),
            Ok(listing) => {
                let all = &listing.containers;
                let mut modules = binary.jit_modules(all, is_named, &batch.request.targets);
                if !modules.is_empty() {
                    match binary.remove_unbakeable(&mut modules, all, &batch.spool) {
                        Ok(()) => binary.add_compilations(modules, &listing, batch)?,
                        Err(error) => binary.leave_to_jit(format!("{error:#}")),
                    }
                }
                binary.containers = listing.containers;
            }
            Err(error) => binary.fail(&format!("{error:#}")),
        }
        Ok(Some(binary))
    }

    fn jit_modules<'a>(
        &mut self,
        all: &'a [Container],
        is_named: bool,
        targets: &Targets,
    ) -> ModulesByGpu<'a> {
        let mut with_kernels = all.iter().filter(|container| !container.is_empty);
        let has_code = with_kernels.any(|container| container.entries.iter().any(Entry::is_code));
        let mut by_gpu = Vec::new();
        for &gpu in &targets.gpus {
            let modules = targets.jit_modules(all, gpu);
            if !is_named && targets.is_ptx_unused(&self.report.path, all, &modules, gpu) {
                self.add_reason(PTX_UNUSED.to_owned());
            } else if !modules.is_empty() {
                by_gpu.push((gpu, modules));
            } else if has_code && targets.count_native(all, gpu) == 0 {
                self.add_reason(format!("it has no PTX that can be compiled for {gpu}"));
            }
        }
        by_gpu
    }

    /// Reports why each removed module cannot be baked. An error says why the whole file cannot.
    fn remove_unbakeable(
        &mut self,
        by_gpu: &mut ModulesByGpu,
        all: &[Container],
        spool: &Spool,
    ) -> Result<()> {
        let file = File::open(&self.path)?;
        self.rewriter = match kind_of(&file)? {
            Some(FileKind::Loadable) => Some(ElfRewriter::new(&file)?),
            Some(FileKind::FatBinary) => None,
            Some(FileKind::Ptx | FileKind::Cubin) => bail!("it is bare code, not a fat binary"),
            _ => bail!("it is not linked yet; bake the program or library that it goes into"),
        };
        let registered = self.registered(&file, all)?;
        let check_bakeable = |(container, ptx): &Module| {
            ensure!(
                container.place != CodeSection::Elsewhere
                    && registered.contains(&container.span.start),
                "the program loads the code by its own means, not through the CUDA runtime"
            );
            if let Some(option) = ptxas::file_option(&spool.ptx(container, ptx)?.options) {
                bail!("the option {option} names a file of the machine that built it");
            }
            Ok(())
        };
        let mut removed: BTreeMap<String, BTreeSet<u64>> = BTreeMap::new();
        for (_, modules) in by_gpu {
            modules.retain(|module| {
                let Err(reason) = check_bakeable(module) else { return true };
                removed.entry(reason.to_string()).or_default().insert(module.0.span.start);
                false
            });
        }
        for (reason, modules) in removed {
            self.leave_to_jit(format!("in {} of its modules, {reason}", modules.len()));
        }
        Ok(())
    }

    /// The offsets of the containers that the CUDA runtime will find. In a `.fatbin` that is all.
    fn registered(&self, file: &File, containers: &[Container]) -> Result<BTreeSet<u64>> {
        let offsets = containers.iter().map(|container| container.span.start);
        match self.rewriter {
            Some(_) => wrappers::registered(file, offsets),
            None => Ok(offsets.collect()),
        }
    }

    fn add_compilations(
        &mut self,
        by_gpu: ModulesByGpu,
        listing: &Listing,
        batch: &mut Batch,
    ) -> Result<()> {
        let entries = listing.containers.iter().flat_map(|container| &container.entries);
        for (gpu, modules) in by_gpu {
            let Some(ptx) = newest_ptx(modules.iter().map(|(_, ptx)| ptx)) else { continue };
            let toolkit = listing.toolkit.map(|(major, minor)| Version::new(&[major, minor]));
            let (file, newest_ptx) = (&self.report.path, newest_ptx(entries.clone()));
            let query = PtxasQuery { file, gpu, ptx, newest_ptx, toolkit };
            let ptxas = (batch.request.choose_ptxas)(&query)?;
            log::debug!("{file}: {} modules for {gpu}, with {}", modules.len(), ptxas.path);
            for module in modules {
                let container = module.0.span.clone();
                let compilation_id = batch.add(module, gpu, &ptxas);
                self.cubins.push(PlannedCubin { container, gpu, compilation_id });
            }
        }
        Ok(())
    }

    fn add_reason(&mut self, reason: String) {
        if !self.report.reasons.contains(&reason) {
            self.report.reasons.push(reason);
        }
    }

    fn leave_to_jit(&mut self, reason: String) {
        self.report.needs_jit = true;
        self.add_reason(reason);
    }

    pub(super) fn fail(&mut self, reason: &str) {
        (self.report.outcome, self.report.cubins_added) = (BakeOutcome::Failed, 0);
        self.report.bytes_after = self.report.bytes_before;
        self.report.needs_jit |= self.needs_baking();
        self.add_reason(reason.to_owned());
    }

    pub(super) fn has_failed(&self) -> bool {
        self.report.outcome == BakeOutcome::Failed
    }

    pub(super) fn needs_baking(&self) -> bool {
        !self.cubins.is_empty()
    }

    /// Writes the baked copy to the new file `draft`, and verifies it.
    pub(super) fn write(&mut self, draft: &Path, batch: &Batch) -> Result<()> {
        let mut additions = Additions::new();
        for PlannedCubin { container, compilation_id, .. } in &self.cubins {
            let (_, entries) = additions.entry(container.start).or_insert((container.end, vec![]));
            entries.push(batch.result(*compilation_id)?);
        }
        let (from, to) = (File::open(&self.path)?, File::create_new(draft)?);
        let written = match &self.rewriter {
            Some(rewriter) => rewriter.write(&from, &additions, &batch.spool, &to),
            None => {
                copy_containers(&from, 0..self.report.bytes_before, &additions, &batch.spool, &to)
            }
        };
        written.context("the baked copy cannot be written")?;
        self.verify(&to, &batch.request.targets).context("the baked copy failed its check")?;
        self.report.outcome = BakeOutcome::Baked;
        self.report.cubins_added = self.cubins.len() as u64;
        self.report.bytes_after = to.metadata()?.len();
        Ok(())
    }

    /// Checks that the copy has all old entries, and that the runtime will find the new ones.
    fn verify(&self, copy: &File, targets: &Targets) -> Result<()> {
        // Containers keep their order within a section, but the sections may have been reordered.
        let by_section = |mut containers: Vec<Container>| {
            containers.retain(|container| container.place != CodeSection::Elsewhere);
            containers.sort_by_key(|container| container.place as u8);
            containers
        };
        let before = by_section(self.containers.clone());
        let after = by_section(list(copy, false, None)?.containers);
        ensure!(after.len() == before.len(), "containers are missing");
        let registered = self.registered(copy, &after)?;
        for (old, new) in before.iter().zip(&after) {
            ensure!(new.entries.ends_with(&old.entries), "old code is missing");
            for cubin in self.cubins.iter().filter(|cubin| cubin.container == old.span) {
                ensure!(registered.contains(&new.span.start), "new code is not registered");
                ensure!(targets.is_native(&new.entries, cubin.gpu), "new code is missing");
            }
        }
        Ok(())
    }
}

/// Code outside the CUDA sections cannot be baked. It is searched for only to tell the user so.
fn list_for_baking(path: &Path, is_named: bool, spool: &Spool) -> Result<Listing> {
    let file = File::open(path)?;
    let listing = list(&file, false, Some(spool))?;
    let may_hide_code = listing.containers.iter().all(|container| container.is_empty)
        && (is_named || !listing.containers.is_empty());
    if may_hide_code { list(&file, true, Some(spool)) } else { Ok(listing) }
}

fn newest_ptx<'a>(entries: impl Iterator<Item = &'a Entry>) -> Option<Version> {
    let (major, minor) =
        entries.filter(|entry| entry.kind == Kind::Ptx).map(|ptx| ptx.version).max()?;
    Some(Version::new(&[major.into(), minor.into()]))
}
