use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::thread::Builder;

use anyhow::{Context, Result, bail};
use clap::Args;
use gpuwhy_diagnose::analysis::{code, environment};
use gpuwhy_diagnose::{ErrorWithFix, in_use, words};
use gpuwhy_evidence::{Arch, Evidence, Gpu, Verdict, WarmedFile};
use gpuwhy_host as host;
use gpuwhy_jit::cache::warm::{Plan, Warmer};
use gpuwhy_jit::{Progress, Spool};

use super::CacheCommand;
use crate::output::{self, Coverage};
use crate::{progress, scan, target};

/// Multiplies the usual driver timeout. Creating a context is slow without persistence mode.
const START_TIMEOUT_FACTOR: u32 = 15;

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

impl CacheCommand {
    pub fn warm(&mut self, arguments: &Warm) -> Result<()> {
        for path in arguments.paths.iter().filter(|path| *path != Path::new("-")) {
            path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        }
        self.ensure_driver_answers()?;
        let timeout = self.machine.deadline() * START_TIMEOUT_FACTOR;
        let warmer = match Warmer::start(self.store(arguments.evict), timeout) {
            Err(error) if environment::has_no_gpu(&self.evidence) => bail!(ErrorWithFix {
                reason: format!("cannot warm the cache: {error:#}"),
                fix: "Run this where the GPU is. `gpuwhy bake` needs none.".to_owned(),
            }),
            started => started.context("cannot warm the cache")?,
        };
        self.driver = Some(warmer.driver.clone());
        let mut targets = target::compile_targets(warmer.gpus(), &self.evidence);
        if code::force_jit_variable(&self.evidence).is_some() {
            targets.machine_code_runs = |_, _| false;
        }
        let spool = Spool::new(Some(targets.clone()))?;
        let gpu = |arch: &Arch| Gpu { compute_capability: Some(*arch), ..Gpu::default() };
        let target =
            Evidence { gpus: targets.gpus.iter().map(gpu).collect(), ..Evidence::default() };
        let mut found =
            self.scan(&scan::inputs(&arguments.paths, &arguments.pid)?, target, &spool)?;
        let plan = warmer.plan(&spool, &targets, &in_use(&found));
        self.check_size_and_announce(&plan, warmer.store().kept_bytes())?;

        let (limits, progress) = (host::limits(&self.machine, arguments.jobs), Progress::default());
        self.work.warmed = std::thread::scope(|scope| {
            let list_gpus = || host::add_gpus(&self.machine, &mut self.evidence);
            Builder::new().spawn_scoped(scope, list_gpus).context("cannot start a thread")?;
            progress::of_compiling(&progress, || warmer.run(&plan, limits, &progress))
        })?;
        let store = warmer.store();
        (self.work.entries_added, self.work.entries_evicted) = (store.added, store.evicted);
        if self.work.warmed.iter().any(|file| file.failed > 0) {
            self.coverage = Coverage::Failed;
        }
        code::fill_verdicts(&mut found);
        self.report_unrunnable(&found);
        Ok(())
    }

    /// A file with no code for the GPU has nothing to compile, but must not be reported as ready.
    fn report_unrunnable(&mut self, found: &Evidence) {
        for binary in in_use(found) {
            let failing = binary.verdicts.iter().filter(|(_, verdict)| **verdict == Verdict::Fails);
            let gpus = words::list(failing.map(|(gpu, _)| gpu));
            if !gpus.is_empty() {
                let reasons = vec![format!("it has neither machine code nor PTX for {gpus}")];
                let path = binary.path.clone();
                self.work.warmed.push(WarmedFile { path, reasons, ..WarmedFile::default() });
                if binary.found_in.is_none() {
                    self.coverage = Coverage::Failed;
                }
            }
        }
    }

    /// An entry holds its PTX, which gives a lower bound. Its cubin's size is only an estimate.
    fn check_size_and_announce(&self, plan: &Plan, kept_bytes: u64) -> Result<()> {
        let Some(file) = plan.file_with_largest_module() else { return Ok(()) };
        let (limit, ptx_bytes) = (self.work.limit_bytes, plan.ptx_sizes().sum::<u64>());
        let expected = kept_bytes + code::cache_bytes(ptx_bytes);
        if kept_bytes + ptx_bytes > limit {
            bail!(self.too_large("the result will not fit: the cache would hold about", expected));
        }
        if expected > limit {
            let warning =
                self.too_large("the result may not fit: the cache would hold about", expected);
            output::complain(&warning.reason);
            output::print_fix(&warning);
        }
        let modules = words::count(plan.ptx_sizes().len(), "distinct module");
        let size = words::bytes(ptx_bytes);
        output::complain(&format!("compiling {modules}, {size} of PTX; the largest is in {file}"));
        Ok(())
    }
}
