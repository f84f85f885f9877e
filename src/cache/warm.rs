use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use gpuwhy_diagnose::analysis::{code, environment};
use gpuwhy_diagnose::{in_use, words};
use gpuwhy_evidence::{Arch, Evidence, Gpu, Verdict, WarmedFile};
use gpuwhy_host as host;
use gpuwhy_jit::Progress;
use gpuwhy_jit::Spool;
use gpuwhy_jit::cache::warm::{Plan, Warming};

use super::Invocation;
use crate::output::{self, Advised, Coverage};
use crate::{progress, target};

/// A context is slow to start on a large machine without persistence mode.
const CONTEXT_PATIENCE: u32 = 15;

const EXAMPLES: &str = "\
Examples:
  gpuwhy cache warm ./train                 A program and its libraries
  CUDA_CACHE_PATH=/cache gpuwhy cache warm .venv

It needs the GPU and the driver that the job will have.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Warm {
    /// Programs, libraries, folders, wheels, archives or saved images; `-` is standard input
    #[arg(value_name = "PATH", required_unless_present = "pid")]
    pub paths: Vec<PathBuf>,
    /// Take what a running process has loaded
    #[arg(long, value_delimiter = ',')]
    pid: Vec<u32>,
    /// Let the oldest entries make room
    #[arg(long)]
    evict: bool,
    /// Compile this many modules at once [default: the number of cores]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
}

impl Invocation {
    pub fn warm(&mut self, arguments: &Warm) -> Result<()> {
        for path in arguments.paths.iter().filter(|path| *path != Path::new("-")) {
            path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        }
        self.ensure_driver_answers()?;
        let store = self.store(arguments.evict);
        let warming =
            Warming::start(store, self.machine.deadline() * CONTEXT_PATIENCE).map_err(|error| {
                match environment::has_no_gpu(&self.evidence) {
                    false => error.context("cannot warm the cache"),
                    true => Advised {
                        reason: format!("cannot warm the cache: {error:#}"),
                        fix: "Run this where the GPU is. `gpuwhy bake` needs none.".to_owned(),
                    }
                    .into(),
                }
            })?;
        self.identity = Some(warming.identity().clone());
        let mut targets = target::with_rules(warming.gpus(), &self.evidence);
        if self.evidence.switch(code::FORCE_JIT).is_some() {
            targets.machine_code_runs = |_, _| false;
        }
        let spool = Spool::new(Some(targets.clone()))?;
        let gpu = |arch: &Arch| Gpu { compute_capability: Some(*arch), ..Gpu::default() };
        let target =
            Evidence { gpus: targets.gpus.iter().map(gpu).collect(), ..Evidence::default() };
        let mut found = self.read(&arguments.paths, &arguments.pid, target, &spool)?;
        let plan = warming.plan(&spool, &targets, &in_use(&found));
        self.announce(&plan, warming.store().kept_bytes())?;

        let (limits, progress) = (host::limits(&self.machine, arguments.jobs), Progress::default());
        self.work.warmed = std::thread::scope(|scope| {
            let ask = || host::add_gpus(&self.machine, &mut self.evidence);
            std::thread::Builder::new()
                .spawn_scoped(scope, ask)
                .context("cannot start a thread")?;
            progress::of_compiling(&progress, || warming.run(plan, &spool, limits, &progress))
        })?;
        (self.work.entries_added, self.work.entries_evicted) = {
            let store = warming.store();
            (store.added, store.evicted)
        };
        if self.work.warmed.iter().any(|file| file.failed > 0) {
            self.coverage = Coverage::Failed;
        }
        code::give_verdicts(&mut found);
        self.note_what_cannot_run(&found);
        Ok(())
    }

    /// Such a file needs no compiling either, but the user must not take it to be ready.
    fn note_what_cannot_run(&mut self, found: &Evidence) {
        for binary in in_use(found) {
            let failing = binary.verdicts.iter().filter(|(_, own)| **own == Verdict::Fails);
            let gpus = words::list(failing.map(|(gpu, _)| gpu));
            if !gpus.is_empty() {
                let reasons = vec![format!("it has neither machine code nor PTX for {gpus}")];
                self.work.warmed.push(WarmedFile {
                    path: binary.path.clone(),
                    reasons,
                    ..WarmedFile::default()
                });
                if binary.found_in.is_none() {
                    self.coverage = Coverage::Failed;
                }
            }
        }
    }

    /// An entry holds at least its PTX. How large its cubin is can only be estimated.
    fn announce(&self, plan: &Plan, kept_bytes: u64) -> Result<()> {
        let Some(dearest) = plan.dearest_file() else { return Ok(()) };
        let (limit, ptx_bytes) = (self.work.limit_bytes, plan.ptx_bytes());
        let expected = kept_bytes + code::cache_bytes(ptx_bytes);
        if kept_bytes + ptx_bytes > limit {
            bail!(self.too_large("the result will not fit: the cache would hold about", expected));
        }
        if expected > limit {
            let warning =
                self.too_large("the result may not fit: the cache would hold about", expected);
            output::complain(&warning.reason);
            warning.print_fix();
        }
        let (modules, size) =
            (words::count(plan.modules(), "distinct module"), words::bytes(ptx_bytes));
        output::complain(&format!(
            "compiling {modules}, {size} of PTX; the largest is in {dearest}"
        ));
        Ok(())
    }
}
