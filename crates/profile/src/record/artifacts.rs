//! What is read once profiling has ended: the machine as the job saw it, the job's libraries, and the
//! caches that it wrote to. A file system can hang, so each read has a deadline.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

use gpuwhy_evidence::{Binary, Directory, Evidence, FindingId, Host, Job, Skipped};
use gpuwhy_fatbin::{FileInput, Kind};
use gpuwhy_host::{self as host, HostEvidence, caches, pci, system};
use gpuwhy_scan::folder::Entry;
use gpuwhy_scan::{Progress, Scanner};
use gpuwhy_sys::Machine;
use gpuwhy_sys::machine::under_root;
use walkdir::WalkDir;

use super::collector::Notes;
use super::{agent, software};
use crate::event::{End, Usage};

const MAX_CACHE_FILES: usize = 200_000;
const CACHE_CHECKS: [FindingId; 2] =
    [FindingId::JitCacheEphemeral, FindingId::CompileCacheEphemeral];
const DRIVER_LIBRARIES: [&str; 3] = ["/libcuda.so", "/libnvidia-", "/libcupti.so"];

pub(super) struct Artifacts {
    pub job: Job,
    pub notes: Notes,
    pub usage: Usage,
    /// From the job's start to the end of the profile.
    pub period: Range<SystemTime>,
    /// The root of the job's files, if it is in another container.
    pub root: Option<PathBuf>,
    pub driver_hangs: bool,
}

impl Artifacts {
    pub(super) fn read(mut self, machine: &Machine, fill_verdicts: fn(&mut Evidence)) -> End {
        let machine = self.with_job_variables(machine);
        let mut evidence = self.read_machine(&machine);
        evidence.merge(std::mem::take(&mut self.notes.gpus));
        evidence.job = Some(self.job.clone());
        let mut end = End { evidence, ..End::default() };
        let partial = end.clone();
        let read_files = move |_: &Machine| self.read_files(partial, fill_verdicts);
        let wait = host::start(&machine, Instant::now() + machine.deadline(), read_files);
        wait().unwrap_or_else(|| {
            let reason = "reading the job's libraries and caches did not finish in time";
            end.evidence.skipped.push(Skipped::new(FindingId::CompileCacheEphemeral, reason));
            end.evidence.host.get_or_insert_default().compile_caches.clear();
            end
        })
    }

    fn with_job_variables(&self, machine: &Machine) -> Machine {
        let inherited = || {
            let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
            std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
        };
        let seen = self.notes.variables.clone();
        let mut variables =
            seen.or_else(|| (!self.job.attached).then(inherited)).unwrap_or_default();
        if let Some(at_init) = &self.notes.variables_at_init {
            agent::variable_names().for_each(|name| drop(variables.remove(name)));
            variables.extend(at_init.clone());
        }
        variables.extend(self.notes.cache_variables.clone());
        machine.with_variables(variables)
    }

    fn read_machine(&self, machine: &Machine) -> Evidence {
        let Usage { gpus_used, ran_elsewhere, .. } = self.usage;
        // A job that never used a GPU may have been unable to. If so, a full `check` finds out why.
        if gpus_used == 0 && !ran_elsewhere && !self.job.attached && !self.driver_hangs {
            let checked = host::gather(machine, |_, _| false);
            if checked.host.as_ref().is_some_and(|host| host.cuda_devices.unwrap_or(0) == 0) {
                return Evidence { binaries: Vec::new(), ..checked };
            }
        }
        let deadline = Instant::now() + machine.deadline();
        let caches = self.root.is_none().then(|| host::start(machine, deadline, caches::gather));
        let bus = (gpus_used > 1).then(|| host::start(machine, deadline, pci::gather));
        let HostEvidence { mut evidence, mut host } = system::gather(machine);
        let found = caches.ok_or("the job is in another container; run gpuwhy there");
        match found.and_then(|caches| caches().ok_or("reading the caches did not finish in time")) {
            Ok(found) => {
                (host.jit_cache, host.compile_caches) = (found.jit_cache, found.compile_caches)
            }
            Err(reason) => evidence.skipped.extend(CACHE_CHECKS.map(|id| Skipped::new(id, reason))),
        }
        host.address_limit_bytes =
            self.notes.address_limit_bytes.unwrap_or(host.address_limit_bytes);
        host.hung_call = self.driver_hangs.then(|| "NVML's queries".to_owned());
        evidence.merge(bus.and_then(|bus| bus()).unwrap_or_default());
        Evidence { host: Some(host), ..evidence }
    }

    fn read_files(&self, mut end: End, fill_verdicts: fn(&mut Evidence)) -> End {
        let open = |file: &str| under_root(self.root.as_deref().unwrap_or("/".as_ref()), file);
        let files: Vec<String> = self.notes.code_files.iter().cloned().collect();
        let mut loaded = Evidence::default();
        let frameworks = software::describe(&files, open, &mut loaded);
        let host = end.evidence.host.get_or_insert_default();
        if self.usage.may_have_used_jit || self.job.has_crashed() && self.usage.started_cuda {
            let entries: Vec<Entry> = (files.iter())
                .filter(|name| !DRIVER_LIBRARIES.iter().any(|driver| name.contains(driver)))
                .map(|name| Entry { path: open(name), name: name.clone(), bytes: 0 })
                .collect();
            let progress = &Progress::default();
            let scanner = Scanner { worth_searching: &|_| false, progress, spool: None };
            loaded.binaries = scanner.files(&entries).binaries;
            end.jit_entries = self.new_jit_entries(host);
        }
        // Another job may be writing to the same caches, so writes count only if this one compiles.
        // CuPy and JAX do that without starting a compiler's process.
        let compiles = self.usage.saw_compiler
            || frameworks.iter().any(|name| name == "cupy" || name == "jax");
        let caches = std::mem::take(&mut host.compile_caches);
        let is_nested = |cache: &Directory| {
            let mut others = caches.iter().filter(|other| other.path != cache.path);
            others.any(|other| Path::new(&cache.path).starts_with(&other.path))
        };
        for cache in caches.iter().filter(|cache| compiles && !is_nested(cache)) {
            let times = self.writes_below(cache);
            host.compile_caches.extend((!times.is_empty()).then(|| cache.clone()));
            end.cache_writes.extend(times);
        }
        end.evidence.merge(loaded);
        end.evidence.job.get_or_insert_default().frameworks = frameworks;
        fill_verdicts(&mut end.evidence);
        let sizes = |binary| ptx_sizes(binary, &open(&binary.path)).unwrap_or_default();
        end.ptx_sizes = end.evidence.binaries.iter().map(sizes).collect();
        end
    }

    /// Seconds since the job's start, for a time during the job.
    fn seconds(&self, time: SystemTime) -> Option<f64> {
        let elapsed = time.duration_since(self.period.start).ok()?;
        self.period.contains(&time).then_some(elapsed.as_secs_f64())
    }

    fn new_jit_entries(&self, host: &Host) -> Vec<(f64, u64)> {
        let folders = host.jit_cache.iter().map(|cache| Path::new(&cache.directory.path));
        let entries = folders.flat_map(gpuwhy_jit::cache::entries);
        let dated = entries.filter_map(|entry| Some((self.seconds(entry.modified?)?, entry.path)));
        dated.filter_map(|(seconds, path)| Some((seconds, caches::ptx_bytes(&path)?))).collect()
    }

    fn writes_below(&self, cache: &Directory) -> Vec<f64> {
        let entries = WalkDir::new(&cache.path).into_iter().flatten().take(MAX_CACHE_FILES);
        (entries.filter_map(|entry| entry.metadata().ok()))
            // Empty files are locks, which are touched also when the cache is only read.
            .filter(|file| !file.is_dir() && file.len() > 0)
            .filter_map(|file| self.seconds(file.modified().ok()?))
            .collect()
    }
}

fn ptx_sizes(binary: &Binary, path: &Path) -> Option<Vec<u64>> {
    if binary.coverage.values().all(|on_gpu| on_gpu.jit_modules == 0) {
        return None;
    }
    let file = File::open(path).ok()?;
    let length = file.metadata().ok()?.len();
    let listing =
        gpuwhy_fatbin::list(&mut FileInput::new(&file, 0..length), length, false, None).ok()?;
    let entries = listing.containers.into_iter().flat_map(|container| container.entries);
    Some(entries.filter(|entry| entry.kind == Kind::Ptx).map(|entry| entry.bytes).collect())
}
