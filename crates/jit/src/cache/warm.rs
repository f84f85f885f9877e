//! `gpuwhy cache warm`: has the driver compile a program's modules, without running the program.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use gpuwhy_evidence::{Arch, Binary, WarmedFile};
use gpuwhy_fatbin::CodeSection;
use itertools::Itertools;

use super::compiler::{Compiler, DriverInfo};
use super::entry::{Entry, PtxLookup};
use super::store::Store;
use crate::child::Killed;
use crate::queue::Queue;
use crate::scratch::ScratchFolder;
use crate::targets::{Module, PTX_UNUSED};
use crate::{Limits, Progress, Spool, Targets, lock};

/// A worker's host memory when idle. 330 MiB was measured while compiling.
const WORKER_BYTES: u64 = 200 << 20;
/// A worker's GPU memory. A context takes 530 MiB on an H200.
const CONTEXT_BYTES: u64 = 600 << 20;
/// Compiling was measured at up to 10 s for each MiB of PTX.
const TIMEOUT_SECONDS_PER_MIB: u64 = 100;
const BASE_TIMEOUT_SECONDS: u64 = 600;

pub struct Warmer {
    /// The worker that identified the driver. It comes before `scratch`, to be dropped first.
    first_worker: Mutex<Option<Compiler>>,
    scratch: ScratchFolder,
    pub driver: DriverInfo,
    start_timeout: Duration,
    workers_started: AtomicUsize,
    store: Mutex<Store>,
}

/// One distinct module to compile for one kind of GPU.
struct Task {
    gpu: Arch,
    /// Its span in the spool.
    code: Range<u64>,
    ptx_bytes: u64,
    for_link: bool,
    /// The index in [`Plan::files`] of each file that has this module.
    files: Vec<usize>,
}

pub struct Plan<'a> {
    spool: &'a Spool,
    tasks: Vec<Task>,
    files: Mutex<Vec<WarmedFile>>,
}

impl Plan<'_> {
    /// The size of the PTX of each module to compile.
    pub fn ptx_sizes(&self) -> impl ExactSizeIterator<Item = u64> {
        self.tasks.iter().map(|task| task.ptx_bytes)
    }

    pub fn file_with_largest_module(&self) -> Option<String> {
        let largest = self.tasks.iter().max_by_key(|task| task.ptx_bytes)?;
        Some(lock(&self.files)[*largest.files.first()?].path.clone())
    }

    fn record(&self, task: &Task, error: Option<String>) {
        for &index in &task.files {
            let file = &mut lock(&self.files)[index];
            *if error.is_some() { &mut file.failed } else { &mut file.compiled } += 1;
            file.reasons.extend(error.clone().filter(|error| !file.reasons.contains(error)));
        }
    }
}

impl Warmer {
    pub fn start(store: Store, start_timeout: Duration) -> Result<Self> {
        let scratch = store.scratch()?;
        let mut worker = Compiler::start(0, &scratch.join("first"), start_timeout)?;
        let driver = worker.driver_info(start_timeout)?;
        if driver.stamp.is_some() {
            store.check_index()?;
        }
        let first_worker = Mutex::new(driver.stamp.is_some().then_some(worker));
        let (store, workers_started) = (Mutex::new(store), AtomicUsize::new(0));
        Ok(Self { first_worker, scratch, driver, start_timeout, workers_started, store })
    }

    /// The distinct architectures, in the order of the devices.
    pub fn gpus(&self) -> Vec<Arch> {
        self.driver.gpus.iter().copied().unique().collect()
    }

    pub fn store(&self) -> MutexGuard<'_, Store> {
        lock(&self.store)
    }

    pub fn plan<'a>(&self, spool: &'a Spool, targets: &Targets, binaries: &[&Binary]) -> Plan<'a> {
        let cache = PtxLookup::new(&self.store().initial_entries);
        let (mut tasks, mut files, mut lookups) = (BTreeMap::new(), Vec::new(), HashMap::new());
        for binary in binaries {
            let containers = spool.listing(binary.spool_id);
            let is_named = binary.found_in.is_none();
            let mut file = WarmedFile { path: binary.path.clone(), ..WarmedFile::default() };
            let mut needs_jit = false;
            for &gpu in &targets.gpus {
                let modules = targets.jit_modules(&containers, gpu);
                if !is_named && targets.is_ptx_unused(&file.path, &containers, &modules, gpu) {
                    (needs_jit, file.reasons) = (true, vec![PTX_UNUSED.to_owned()]);
                    continue;
                }
                for module @ (container, ptx) in modules {
                    let Some(code) = container.stored_ptx.clone() else { continue };
                    let key = (gpu, code.start, container.place == CodeSection::Relocatable);
                    let look_up = || self.look_up(&cache, spool, module, gpu);
                    let (is_cached, for_link) = *lookups.entry(key).or_insert_with(look_up);
                    needs_jit = true;
                    file.already_cached += u64::from(is_cached);
                    if !is_cached {
                        let task =
                            Task { gpu, code, ptx_bytes: ptx.bytes, for_link, files: vec![] };
                        tasks.entry(key).or_insert(task).files.push(files.len());
                    }
                }
            }
            files.extend(needs_jit.then_some(file));
        }
        Plan { spool, tasks: tasks.into_values().collect(), files: Mutex::new(files) }
    }

    /// Returns whether the cache has the module, and whether it is compiled as input for a link.
    fn look_up(&self, cache: &PtxLookup, spool: &Spool, module: Module, gpu: Arch) -> (bool, bool) {
        let (container, entry) = module;
        let is_relocatable = container.place == CodeSection::Relocatable;
        // The driver may be able to read PTX that gpuwhy cannot.
        let Ok(ptx) = spool.ptx(container, &entry) else { return (false, is_relocatable) };
        let for_link = is_relocatable || ptx.options.contains("--compile-only");
        // For a link, the driver puts `-c` before the recorded options.
        let has_options = |in_key: String| {
            let recorded = in_key.strip_prefix(if for_link { "-c" } else { "" });
            recorded.is_some_and(|all| all.split_whitespace().eq(ptx.options.split_whitespace()))
        };
        let found = cache.candidates(entry.bytes).find(|(cached, stamp)| {
            let is_current = self.driver.stamp.is_some() && self.driver.may_have_compiler_of(stamp);
            is_current
                && stamp.is_for(gpu)
                && cached.options_for(stamp, &ptx).is_some_and(has_options)
        });
        found.inspect(|(cached, _)| self.store().pin(&cached.name()));
        (found.is_some(), for_link)
    }

    /// Each entry is added to the cache as soon as it is compiled, so an interruption loses little.
    pub fn run(&self, plan: &Plan, limits: Limits, progress: &Progress) -> Result<Vec<WarmedFile>> {
        progress.add_modules(plan.ptx_sizes());
        for gpu in self.gpus() {
            self.run_on(gpu, plan, limits, progress)?;
        }
        if self.driver.stamp.is_some() {
            // This repairs the index even if nothing was compiled.
            self.store().add(&[])?;
        }
        Ok(lock(&plan.files).clone())
    }

    fn run_on(&self, gpu: Arch, plan: &Plan, limits: Limits, progress: &Progress) -> Result<()> {
        // The first worker is already on the first GPU, and compiles while the others start.
        let first = lock(&self.first_worker).take();
        let tasks: Vec<&Task> = plan.tasks.iter().filter(|task| task.gpu == gpu).collect();
        if tasks.is_empty() {
            return Ok(());
        }
        let first = first.map_or_else(|| self.start_worker(gpu), Ok)?;
        // Other jobs may be running, so workers take at most half of the free memory.
        let fitting =
            (limits.memory_bytes / WORKER_BYTES).min(self.driver.free_bytes / CONTEXT_BYTES) / 2;
        let count = (fitting as usize).clamp(1, limits.jobs).min(tasks.len());
        let memory_bytes = limits.memory_bytes.saturating_sub(count as u64 * WORKER_BYTES);
        let queue = Queue::new(tasks.iter().map(|task| task.ptx_bytes), memory_bytes, progress);
        let work = |worker| self.work(worker, plan, &tasks, &queue).inspect_err(|_| queue.cancel());
        // If a worker cannot start, as on a full or exclusive GPU, the others do its share.
        let start_and_work = || {
            let worker =
                self.start_worker(gpu).inspect_err(|error| log::debug!("no worker: {error}"));
            worker.map_or(Ok(()), work)
        };
        std::thread::scope(|scope| {
            let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, start_and_work).ok();
            let others: Vec<_> = (1..count).filter_map(spawn).collect();
            work(first)?;
            others
                .into_iter()
                .try_for_each(|thread| thread.join().expect("a worker's thread panicked"))
        })
    }

    /// A driver whose entry format is unknown writes directly to the user's cache.
    fn start_worker(&self, gpu: Arch) -> Result<Compiler> {
        let device = self.driver.gpus.iter().position(|arch| *arch == gpu).unwrap_or(0);
        let cache = match self.driver.stamp {
            Some(_) => self.scratch.join(self.workers_started.fetch_add(1, Relaxed).to_string()),
            None => self.store().folder.clone(),
        };
        Compiler::start(device as u32, &cache, self.start_timeout)
    }

    /// An error ends the whole command. A module that fails to compile is only recorded.
    fn work(&self, worker: Compiler, plan: &Plan, tasks: &[&Task], queue: &Queue) -> Result<()> {
        let mut idle_worker = Some(worker);
        while let Some(mut running) = queue.take() {
            let task = tasks[running.index()];
            let mut worker = idle_worker.take().map_or_else(|| self.start_worker(task.gpu), Ok)?;
            let seconds = BASE_TIMEOUT_SECONDS + (task.ptx_bytes >> 20) * TIMEOUT_SECONDS_PER_MIB;
            let code = plan.spool.read(&task.code)?;
            match worker.compile(&code, task.for_link, Duration::from_secs(seconds)) {
                Ok(reply) => {
                    plan.record(task, self.collect(idle_worker.insert(worker), reply.err())?)
                }
                Err(error) if error.is::<Killed>() && running.retry_alone() => {}
                Err(error) => plan.record(task, Some(error.to_string())),
            }
        }
        Ok(())
    }

    /// Moves the worker's new entries to the user's cache, and returns the module's error. Loading
    /// can fail after compiling, as for lack of GPU memory, and the entry is then still good.
    fn collect(&self, worker: &Compiler, load_error: Option<String>) -> Result<Option<String>> {
        if self.driver.stamp.is_none() {
            return Ok(load_error);
        }
        let entries = worker.entries();
        let is_saved = !entries.is_empty() && entries.iter().all(Entry::is_complete);
        if is_saved {
            self.store().add(&entries)?;
        }
        entries.iter().for_each(|entry| drop(std::fs::remove_file(&entry.path)));
        let save_error = "the driver could not save what it compiled; is the disk full?";
        Ok((!is_saved).then(|| load_error.unwrap_or(save_error.to_owned())))
    }
}
