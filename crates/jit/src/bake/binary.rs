//! One program, library or fat binary: what it lacks, and its baked copy.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gpuwhy_evidence::{Arch, BakeOutcome, BakedFile, Version};
use gpuwhy_fatbin::write::CONTAINER_HEADER_BYTES;
use gpuwhy_fatbin::{self as fatbin, Container, Entry, FileKind, Kind, Listing, Place, Positioned};

use super::compilations::Compilations;
use super::elf::{self, Elf};
use super::ptxas;
use super::rewrite::{Additions, Host, write_containers};
use super::wrappers::reachable;
use super::{Need, Request};
use crate::need::{Module, UNUSED};
use crate::{Spool, Targets, arch_of};

type Needs<'a> = Vec<(Arch, Vec<Module<'a>>)>;

pub(crate) struct Found<'a> {
    pub path: &'a Path,
    /// What to call it.
    pub name: String,
    pub kind: FileKind,
    /// As opposed to being found in a folder. The members of a named wheel are named.
    pub is_named: bool,
}

struct Order {
    container: Range<u64>,
    gpu: Arch,
    /// Of the compilation.
    number: usize,
}

pub(crate) struct Binary {
    source: PathBuf,
    /// Absent for a bare fat binary.
    host: Option<Host>,
    containers: Vec<Container>,
    orders: Vec<Order>,
    pub record: BakedFile,
}

pub(crate) fn kind_of(contents: impl Read) -> std::io::Result<Option<FileKind>> {
    let mut head = Vec::new();
    contents.take(fatbin::HEAD_BYTES as u64).read_to_end(&mut head)?;
    Ok(fatbin::identify(&head))
}

fn list(file: &File, everywhere: bool, spool: Option<&Spool>) -> Result<Listing> {
    let length = file.metadata()?.len();
    let keeper = spool.map(|spool| spool as _);
    Ok(fatbin::list_keeping(&mut Positioned::new(file, 0..length), length, everywhere, keeper)?)
}

pub(crate) fn is_baked(file: &File) -> bool {
    Elf::read(file).is_ok_and(|elf| elf.named(fatbin::SUPERSEDED_SECTION).next().is_some())
}

/// A bare fat binary has no sections, so a baked one is known by having all of its input's entries.
pub(crate) fn is_baked_fat_binary(output: &Path, input: &Path) -> bool {
    let entries = |path: &Path| {
        let file = File::open(path).ok()?;
        kind_of(&file).ok()?.filter(|kind| *kind == FileKind::FatBinary)?;
        let after_header = |container: &Container| {
            elf::read(&file, container.span.start + CONTAINER_HEADER_BYTES..container.span.end).ok()
        };
        list(&file, false, None)
            .ok()?
            .containers
            .iter()
            .map(after_header)
            .collect::<Option<Vec<_>>>()
    };
    entries(input).zip(entries(output)).is_some_and(|(before, after)| {
        before.len() == after.len()
            && before.iter().zip(&after).all(|(old, new)| new.ends_with(old))
    })
}

/// Code outside the usual sections cannot be baked, but the user is to hear of it.
fn survey(file: &File, is_named: bool, spool: &Spool) -> Result<Listing> {
    let usual = list(file, false, Some(spool))?;
    let may_hide_code = usual.containers.iter().all(|container| container.is_empty)
        && (is_named || !usual.containers.is_empty());
    if may_hide_code { list(file, true, Some(spool)) } else { Ok(usual) }
}

fn host_of(file: &File, kind: FileKind) -> Result<Option<Host>> {
    match kind {
        FileKind::Loadable => Host::read(file).map(Some),
        FileKind::FatBinary => Ok(None),
        FileKind::Ptx | FileKind::Cubin => {
            bail!("it is bare code, with no place for a second kind")
        }
        _ => bail!("it is not linked yet; bake the program or library that it goes into"),
    }
}

impl Binary {
    /// `None` if it has no GPU code. The errors are those that end the whole command.
    pub(crate) fn plan(
        found: Found,
        request: &Request,
        compilations: &mut Compilations,
    ) -> Result<Option<Self>> {
        let record = BakedFile { path: found.name.clone(), ..BakedFile::default() };
        let (source, containers, orders) = (found.path.to_owned(), Vec::new(), Vec::new());
        let mut binary = Self { source, host: None, containers, orders, record };
        let opened = File::open(found.path).map_err(Into::into).and_then(|file| {
            binary.record.bytes_before = file.metadata()?.len();
            Ok((survey(&file, found.is_named, &compilations.spool)?, file))
        });
        match opened {
            Ok((listing, _)) if listing.containers.is_empty() => return Ok(None),
            Ok((listing, file)) => {
                let needs = binary.needs(&listing.containers, &found, &request.targets);
                let needs = binary.bakeable(
                    needs,
                    &listing.containers,
                    &file,
                    found.kind,
                    &compilations.spool,
                );
                binary.order(needs, &listing, request, compilations)?;
                binary.containers = listing.containers;
            }
            Err(error) => binary.fail(&error),
        }
        binary.record.bytes_after = binary.record.bytes_before;
        Ok(Some(binary))
    }

    fn needs<'a>(&mut self, all: &'a [Container], found: &Found, targets: &Targets) -> Needs<'a> {
        let has_kernels =
            all.iter().any(|own| !own.is_empty && own.entries.iter().any(Entry::is_code));
        let mut needs = Needs::new();
        for &gpu in &targets.gpus {
            let modules = targets.needs(all, gpu);
            if !found.is_named && targets.is_for_other_gpus(&found.name, all, &modules, gpu) {
                self.leave(UNUSED.to_owned());
            } else if !modules.is_empty() {
                needs.push((gpu, modules));
            } else if has_kernels && targets.native_modules(all, gpu) == 0 {
                self.leave(format!("it has no PTX that can be compiled for {gpu}"));
            }
        }
        needs
    }

    /// What is taken out goes on record, with the reason.
    fn bakeable<'a>(
        &mut self,
        mut needs: Needs<'a>,
        all: &[Container],
        file: &File,
        kind: FileKind,
        spool: &Spool,
    ) -> Needs<'a> {
        if needs.is_empty() {
            return needs;
        }
        let reached = host_of(file, kind).and_then(|host| {
            self.host = host;
            self.host.as_ref().map(|host| reachable(file, &host.elf, all)).transpose()
        });
        let reached = match reached {
            Ok(reached) => reached,
            Err(error) => {
                self.record.needs_jit = true;
                self.leave(format!("{error:#}"));
                return Needs::new();
            }
        };
        let mut left: BTreeMap<String, BTreeSet<u64>> = BTreeMap::new();
        for (_, modules) in &mut needs {
            modules.retain(|module| {
                let reason = obstacle(module, reached.as_ref(), spool);
                reason.map(|why| left.entry(why).or_default().insert(module.0.span.start)).is_none()
            });
        }
        self.record.needs_jit = !left.is_empty();
        for (why, modules) in left {
            self.leave(format!("in {} of its modules, {why}", modules.len()));
        }
        needs
    }

    fn order(
        &mut self,
        needs: Needs,
        listing: &Listing,
        request: &Request,
        compilations: &mut Compilations,
    ) -> Result<()> {
        let entries = listing.containers.iter().flat_map(|container| &container.entries);
        let newest_ptx = newest(entries.filter(|entry| entry.kind == Kind::Ptx));
        let toolkit = listing.toolkit.map(|(major, minor)| Version::new(&[major, minor]));
        for (gpu, modules) in needs {
            let Some(ptx) = newest(modules.iter().map(|(_, ptx)| ptx)) else { continue };
            let (toolkit, newest_ptx) = (toolkit.clone(), newest_ptx.clone());
            let need = Need { file: &self.record.path, gpu, ptx, newest_ptx, toolkit };
            let assembler = (request.choose)(&need)?;
            for (container, ptx) in modules {
                let target = Arch { number: gpu.number, suffix: arch_of(&ptx).suffix };
                let number = compilations.order(container, ptx, target, &assembler);
                self.orders.push(Order { container: container.span.clone(), gpu, number });
            }
        }
        Ok(())
    }

    fn leave(&mut self, reason: String) {
        if !self.record.reasons.contains(&reason) {
            self.record.reasons.push(reason);
        }
    }

    pub(crate) fn fail(&mut self, error: &anyhow::Error) {
        let record = &mut self.record;
        (record.outcome, record.cubins_added) = (BakeOutcome::Failed, 0);
        record.bytes_after = record.bytes_before;
        record.needs_jit |= !self.orders.is_empty();
        self.leave(format!("{error:#}"));
    }

    pub(crate) fn has_orders(&self) -> bool {
        !self.orders.is_empty()
    }

    /// Writes the baked copy to a new file, and checks it.
    pub(crate) fn write(
        &mut self,
        made: &Path,
        targets: &Targets,
        compilations: &Compilations,
    ) -> Result<()> {
        let mut additions = Additions::new();
        for Order { container, number, .. } in &self.orders {
            let (_, entries) =
                additions.entry(container.start).or_insert((container.end, Vec::new()));
            entries.push(compilations.result(*number)?);
        }
        let from = File::open(&self.source)?;
        let write = || {
            let to = File::options().read(true).write(true).create_new(true).open(made)?;
            match &self.host {
                Some(host) => host.write(&from, &additions, &compilations.spool, &to)?,
                None => write_containers(
                    &from,
                    0..self.record.bytes_before,
                    &additions,
                    &compilations.spool,
                    &to,
                )?,
            }
            anyhow::Ok(to)
        };
        let to = write().context("the baked copy cannot be written")?;
        self.verify(&to, targets).context("the baked copy is not sound")?;
        self.record.outcome = BakeOutcome::Baked;
        self.record.cubins_added = self.orders.len() as u64;
        self.record.bytes_after = to.metadata()?.len();
        Ok(())
    }

    /// Reads the copy afresh: all old entries are there, and the runtime will find the new ones.
    fn verify(&self, made: &File, targets: &Targets) -> Result<()> {
        // Each section's containers keep their order, but the sections may not.
        let by_place = |containers: &[Container]| {
            let mut own = containers.to_vec();
            own.retain(|container| container.place != Place::Elsewhere);
            own.sort_by_key(|container| container.place as u8);
            own
        };
        let (before, after) =
            (by_place(&self.containers), by_place(&list(made, false, None)?.containers));
        ensure!(after.len() == before.len(), "containers are missing");
        let elf = self.host.as_ref().map(|_| Elf::read(made)).transpose()?;
        let reached = elf.map(|elf| reachable(made, &elf, &after)).transpose()?;
        for (old, new) in before.iter().zip(&after) {
            ensure!(new.entries.ends_with(&old.entries), "old code is missing");
            let is_reached = reached.as_ref().is_none_or(|all| all.contains(&new.span.start));
            for order in self.orders.iter().filter(|order| order.container == old.span) {
                ensure!(
                    is_reached && targets.is_native(&new.entries, order.gpu),
                    "new code is missing"
                );
            }
        }
        Ok(())
    }
}

fn newest<'a>(entries: impl Iterator<Item = &'a Entry>) -> Option<Version> {
    let (major, minor) = entries.map(|entry| entry.version).max()?;
    Some(Version::new(&[major.into(), minor.into()]))
}

/// `reached` has the containers that wrappers point at, in a file that has wrappers.
fn obstacle(
    (container, ptx): &Module,
    reached: Option<&BTreeSet<u64>>,
    spool: &Spool,
) -> Option<String> {
    if container.place == Place::Elsewhere
        || reached.is_some_and(|all| !all.contains(&container.span.start))
    {
        return Some(
            "the program loads the code by its own means, not through the CUDA runtime".to_owned(),
        );
    }
    match spool.ptx(container, ptx) {
        Ok(ptx) => ptxas::foreign_option(&ptx.options)
            .map(|option| format!("the option {option} names a file of the machine that built it")),
        Err(error) => Some(error.to_string()),
    }
}
