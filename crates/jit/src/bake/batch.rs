//! Collects the compilations that all files of one bake need, and runs each distinct one once.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use gpuwhy_evidence::{Arch, Assembler};
use gpuwhy_fatbin::{Container, Entry, PtxSink, write};

use super::{Request, ptxas};
use crate::child::Killed;
use crate::queue::Queue;
use crate::scratch::ScratchFolder;
use crate::targets::Module;
use crate::{Spool, arch_of};

struct Compilation {
    container: Container,
    ptx: Entry,
    target: Arch,
    assembler: Assembler,
    /// Where the new cubin entry is in the spool, or the error.
    result: OnceLock<Result<Range<u64>, String>>,
}

pub(super) struct Batch<'a> {
    pub(super) request: &'a Request<'a>,
    pub(super) spool: Spool,
    compilations: Vec<Compilation>,
    /// Indexes into `compilations`, by the PTX's span in the spool, the target and the ptxas.
    ids: HashMap<(Option<Range<u64>>, Arch, String), usize>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(request: &'a Request) -> Result<Self> {
        let spool = Spool::new(Some(request.targets.clone()))?;
        Ok(Self { request, spool, compilations: Vec::new(), ids: HashMap::new() })
    }

    /// Returns the id to pass to [`Self::result`].
    pub(super) fn add(&mut self, (container, ptx): Module, gpu: Arch, ptxas: &Assembler) -> usize {
        let target = Arch { number: gpu.number, suffix: arch_of(&ptx).suffix };
        let key = (container.stored_ptx.clone(), target, ptxas.path.clone());
        *self.ids.entry(key).or_insert_with(|| {
            let (container, assembler) = (container.clone(), ptxas.clone());
            let result = OnceLock::new();
            self.compilations.push(Compilation { container, ptx, target, assembler, result });
            self.compilations.len() - 1
        })
    }

    pub(super) fn assemblers(&self) -> Vec<Assembler> {
        let used = self.compilations.iter().map(|compilation| compilation.assembler.clone());
        BTreeSet::from_iter(used).into_iter().collect()
    }

    pub(super) fn result(&self, id: usize) -> Result<Range<u64>> {
        let result = self.compilations[id].result.get().context("it was not compiled")?;
        result.clone().map_err(anyhow::Error::msg)
    }

    pub(super) fn compile_all(&self) -> Result<()> {
        let Self { request: Request { limits, progress, .. }, spool, compilations, .. } = self;
        if compilations.is_empty() {
            return Ok(());
        }
        let scratch = ScratchFolder::in_temp_dir()?;
        let sizes = compilations.iter().map(|compilation| compilation.ptx.bytes);
        progress.add_modules(sizes.clone());
        let queue = Queue::new(sizes, limits.memory_bytes, progress);
        let work = |worker: usize| {
            while let Some(mut task) = queue.take() {
                let compilation = &compilations[task.index()];
                match compilation.run(spool, &scratch.join(worker.to_string())) {
                    Err(error) if error.is::<Killed>() && task.retry_alone() => {}
                    result => {
                        drop(compilation.result.set(result.map_err(|error| format!("{error:#}"))))
                    }
                }
            }
        };
        std::thread::scope(|scope| {
            // If a thread cannot start, the others do its share.
            for worker in 1..limits.jobs.min(compilations.len()) {
                drop(std::thread::Builder::new().spawn_scoped(scope, move || work(worker)));
            }
            work(0);
        });
        Ok(())
    }
}

impl Compilation {
    fn run(&self, spool: &Spool, folder: &Path) -> Result<Range<u64>> {
        let Self { container, ptx: entry, target, assembler, .. } = self;
        let ptx = spool.ptx(container, entry)?;
        let cubin = ptxas::assemble(assembler, &ptx, *target, folder)?;
        let entry = write::cubin_entry(&cubin, target.number, entry.suffix, ptx.is_debug)
            .with_context(|| format!("ptxas did not write a complete cubin for {target}"))?;
        Ok(spool.store(&entry)?)
    }
}
