//! Has the driver compile a program's modules, without running the program.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use gpuwhy_evidence::{Arch, Binary, WarmedFile};
use gpuwhy_fatbin::{self as fatbin, Container, Place, Ptx};

use super::compiler::{Compiler, Failure, Identity};
use super::entry::{ByPtx, Entry, Stamp};
use super::store::Store;
use crate::need::UNUSED;
use crate::queue::{Queue, Turn};
use crate::{Limits, Progress, Scratch, Spool, Targets, lock};

/// On the host, beside what compiling takes. 330 MiB was measured, compiling included.
const WORKER_BYTES: u64 = 200 << 20;
/// On the GPU. An H200's context takes 530 MiB.
const CONTEXT_BYTES: u64 = 600 << 20;

pub struct Warming {
    // Workers go before their folders.
    first: Mutex<Option<Compiler>>,
    scratch: Scratch,
    identity: Identity,
    free_bytes: u64,
    deadline: Duration,
    workers_started: AtomicUsize,
    store: Mutex<Store>,
}

struct Task {
    gpu: Arch,
    code: Range<u64>,
    ptx_bytes: u64,
    is_relocatable: bool,
    /// Positions in the plan's files, once for each module.
    files: Vec<usize>,
}

pub struct Plan {
    tasks: Vec<Task>,
    files: Vec<WarmedFile>,
}

/// The compilations for one kind of GPU.
struct Round<'a> {
    device: u32,
    tasks: Vec<&'a Task>,
    queue: Queue<'a>,
    spool: &'a Spool,
    files: &'a Mutex<Vec<WarmedFile>>,
}

impl Plan {
    pub fn ptx_bytes(&self) -> u64 {
        self.tasks.iter().map(|task| task.ptx_bytes).sum()
    }

    /// The path of the file with the largest module.
    pub fn dearest_file(&self) -> Option<&str> {
        let largest = self.tasks.iter().max_by_key(|task| task.ptx_bytes)?;
        Some(&self.files[*largest.files.first()?].path)
    }

    pub fn modules(&self) -> usize {
        self.tasks.len()
    }
}

impl Warming {
    /// `deadline` is for the driver to start.
    pub fn start(store: Store, deadline: Duration) -> Result<Self> {
        let scratch = store.scratch()?;
        let mut first = Compiler::start(0, &scratch.path("first"), deadline)?;
        let (identity, free_bytes) = (first.identify(deadline)?, first.devices.free_bytes);
        if identity.stamp.is_some() {
            store.check_index()?;
        }
        let first = Mutex::new(identity.stamp.is_some().then_some(first));
        let (store, workers_started) = (Mutex::new(store), AtomicUsize::new(0));
        Ok(Self { first, scratch, identity, free_bytes, deadline, workers_started, store })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Each kind once, in the order of the devices.
    pub fn gpus(&self) -> Vec<Arch> {
        let all = &self.identity.gpus;
        (0..all.len()).filter(|at| !all[..*at].contains(&all[*at])).map(|at| all[at]).collect()
    }

    pub fn store(&self) -> std::sync::MutexGuard<'_, Store> {
        lock(&self.store)
    }

    pub fn plan(&self, spool: &Spool, targets: &Targets, binaries: &[&Binary]) -> Plan {
        let cached = ByPtx::new(&self.store().found);
        let (mut tasks, mut files) = (BTreeMap::new(), Vec::new());
        let mut looked_up = HashMap::new();
        for binary in binaries {
            let containers = spool.containers(binary.kept_as);
            let mut file = WarmedFile { path: binary.path.clone(), ..WarmedFile::default() };
            let mut is_needy = false;
            for &gpu in &targets.gpus {
                let needs = targets.needs(&containers, gpu);
                if binary.found_in.is_some()
                    && targets.is_for_other_gpus(&file.path, &containers, &needs, gpu)
                {
                    (is_needy, file.reasons) = (true, vec![UNUSED.to_owned()]);
                    continue;
                }
                for (container, entry) in needs {
                    let Some(code) = container.kept.clone() else { continue };
                    let key = (gpu, code.start, container.place == Place::Relocatable);
                    let (is_cached, is_relocatable) = *looked_up
                        .entry(key)
                        .or_insert_with(|| self.look_up(&cached, spool, container, &entry, gpu));
                    is_needy = true;
                    file.already_cached += u64::from(is_cached);
                    if !is_cached {
                        let ptx_bytes = entry.bytes;
                        let task = Task { gpu, code, ptx_bytes, is_relocatable, files: Vec::new() };
                        tasks.entry(key).or_insert(task).files.push(files.len());
                    }
                }
            }
            files.extend(is_needy.then_some(file));
        }
        Plan { tasks: tasks.into_values().collect(), files }
    }

    /// Whether the cache has the module, and whether the driver would compile it for a link.
    fn look_up(
        &self,
        cached: &ByPtx,
        spool: &Spool,
        container: &Container,
        entry: &fatbin::Entry,
        gpu: Arch,
    ) -> (bool, bool) {
        let is_relocatable = container.place == Place::Relocatable;
        // What gpuwhy cannot read, the driver still may.
        let Ok(ptx) = spool.ptx(container, entry) else { return (false, is_relocatable) };
        let is_relocatable = is_relocatable || ptx.options.contains("--compile-only");
        let is_it = |(entry, stamp): &(&Entry, &Stamp)| {
            self.identity.has_compiler_of(stamp) == Some(true)
                && stamp.is_for(gpu)
                && has_options_of(entry.options_after(stamp, &ptx), &ptx, is_relocatable)
        };
        let found = cached.candidates(entry.bytes).find(is_it);
        found.inspect(|(entry, _)| self.store().want(&entry.name()));
        (found.is_some(), is_relocatable)
    }

    /// Each entry joins the cache as soon as it is made, so an interrupted run loses little.
    pub fn run(
        &self,
        plan: Plan,
        spool: &Spool,
        limits: Limits,
        progress: &Progress,
    ) -> Result<Vec<WarmedFile>> {
        progress.expect(plan.tasks.iter().map(|task| task.ptx_bytes));
        let files = Mutex::new(plan.files);
        for gpu in self.gpus() {
            let tasks: Vec<&Task> = plan.tasks.iter().filter(|task| task.gpu == gpu).collect();
            // Others may be using the GPU, so half of what is free stays so.
            let room =
                [limits.memory_bytes / 2 / WORKER_BYTES, self.free_bytes / 2 / CONTEXT_BYTES];
            let workers = (room[0].min(room[1]) as usize).clamp(1, limits.jobs).min(tasks.len());
            let memory_bytes = limits.memory_bytes.saturating_sub(workers as u64 * WORKER_BYTES);
            let queue = Queue::new(tasks.iter().map(|task| task.ptx_bytes), memory_bytes, progress);
            let device = self.identity.gpus.iter().position(|own| *own == gpu).unwrap_or(0) as u32;
            self.round(&Round { device, tasks, queue, spool, files: &files }, workers)?;
        }
        if self.identity.stamp.is_some() {
            self.store().add(&[])?;
        }
        Ok(std::mem::take(&mut lock(&files)))
    }

    fn round(&self, round: &Round, workers: usize) -> Result<()> {
        // The first is running already, so the largest module starts while the others come up.
        let first = lock(&self.first).take();
        if workers == 0 {
            return Ok(());
        }
        let first = first.map_or_else(|| self.start_worker(round.device), Ok)?;
        std::thread::scope(|scope| {
            // One that cannot start, as on a full or an exclusive GPU, leaves its share to the rest.
            let helper = || match self.start_worker(round.device) {
                Ok(worker) => self.work(round, worker),
                Err(_) => Ok(()),
            };
            let start = |_| std::thread::Builder::new().spawn_scoped(scope, helper).ok();
            let helpers: Vec<_> = (1..workers).filter_map(start).collect();
            let own = self.work(round, first);
            let joined = helpers.into_iter().map(|helper| helper.join());
            joined.fold(own, |all, one| {
                all.and(one.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            })
        })
    }

    /// A driver whose entries are of an unknown format is left to fill the cache itself.
    fn start_worker(&self, device: u32) -> Result<Compiler> {
        let folder: PathBuf = match self.identity.stamp {
            Some(_) => self.scratch.path(self.workers_started.fetch_add(1, Relaxed).to_string()),
            None => self.store().folder.clone(),
        };
        Compiler::start(device, &folder, self.deadline)
    }

    fn work(&self, round: &Round, worker: Compiler) -> Result<()> {
        let mut worker = Some(worker);
        while let Some(mut turn) = round.queue.take() {
            self.compile(round, &mut turn, &mut worker).inspect_err(|_| round.queue.abandon())?;
        }
        Ok(())
    }

    /// An error ends the whole command. A module that does not compile is only noted.
    fn compile(&self, round: &Round, turn: &mut Turn, slot: &mut Option<Compiler>) -> Result<()> {
        let task = round.tasks[turn.number()];
        let mut worker = slot.take().map_or_else(|| self.start_worker(round.device), Ok)?;
        let code = round.spool.read(&task.code)?;
        let outcome = match worker.compile(&code, task.is_relocatable, task.ptx_bytes) {
            Err(Failure::Lost { was_killed: true, .. }) if turn.retry_alone() => return Ok(()),
            Err(Failure::Lost { reason, .. }) => Err(reason),
            Ok(()) => self.collect(slot.insert(worker), None)?,
            Err(Failure::Refused(reason)) => self.collect(slot.insert(worker), Some(reason))?,
        };
        let mut files = lock(round.files);
        for &position in &task.files {
            let file = &mut files[position];
            match &outcome {
                Ok(()) => file.compiled += 1,
                Err(reason) => {
                    file.failed += 1;
                    file.reasons.extend((!file.reasons.contains(reason)).then(|| reason.clone()));
                }
            }
        }
        Ok(())
    }

    /// A module that compiled is of use even if it then did not load, as for lack of GPU memory.
    fn collect(&self, worker: &Compiler, refusal: Option<String>) -> Result<Result<(), String>> {
        if self.identity.stamp.is_none() {
            return Ok(refusal.map_or(Ok(()), Err));
        }
        let (made, is_whole) = (worker.made(), |stamp: Stamp| stamp.is_whole);
        let is_sound = !made.is_empty() && made.iter().all(|own| own.stamp().is_some_and(is_whole));
        if is_sound {
            self.store().add(&made)?;
        }
        made.iter().for_each(|entry| drop(std::fs::remove_file(&entry.path)));
        let unsaved = || "the driver could not save what it compiled; is the disk full?".to_owned();
        Ok(if is_sound { Ok(()) } else { Err(refusal.unwrap_or_else(unsaved)) })
    }
}

/// For a link, the driver puts `-c` before the recorded options.
fn has_options_of(in_key: Option<String>, ptx: &Ptx, is_relocatable: bool) -> bool {
    let own =
        in_key.as_deref().and_then(|all| all.strip_prefix(if is_relocatable { "-c" } else { "" }));
    own.is_some_and(|own| own.split_whitespace().eq(ptx.options.split_whitespace()))
}
