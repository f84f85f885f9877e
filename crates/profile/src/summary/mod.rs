//! Makes evidence of the log, and of what the job left on disk.

mod activity;
mod compiling;
mod phases;
mod software;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpuwhy_evidence::{Directory, Evidence, Host as Machine, Job, JobGpu, JobMemory, Traced};

use activity::{Activity, Track, length};
use phases::Moments;

use super::log::Log;
use super::timeline::{FINE_SECONDS, Gpu, Host, Span};
use gpuwhy_scan::folder::Entry;
use gpuwhy_scan::{Progress, Scanner};
use gpuwhy_sys::machine::beneath;

const TIMELINE_STEPS: usize = 240;
/// Longer than the usual time between two windows.
const WINDOW_GAP_SECONDS: f64 = 4.0;
const LISTED_FILES: usize = 3;
/// With less of the GPU's work sampled than this, its time counts as measured.
const ESTIMATED_SHARE: f64 = 0.02;
/// Less JIT time than this is not worth reading the job's libraries for.
const NOTICEABLE_JIT_SECONDS: f64 = 0.02;

/// What is read from disk when the watching is over. It can block, so it has a deadline.
#[derive(Default)]
pub(crate) struct Remains {
    /// The libraries, and those files with GPU code that were looked into.
    pub software: Evidence,
    frameworks: Vec<String>,
    jit_entries: Vec<(f64, PathBuf)>,
    /// The frameworks' caches that were written to, and when.
    cache_writes: Vec<(Directory, Vec<f64>)>,
}

pub(crate) fn may_have_compiled(log: &Log) -> bool {
    let traced: f64 = log.jit.by_ptx_bytes.values().map(|module| module.seconds).sum();
    traced > NOTICEABLE_JIT_SECONDS
        || !is_wholly_traced(log) && compiling::compiler_loaded(log).is_some()
}

fn is_wholly_traced(log: &Log) -> bool {
    log.traces.cupti.is_some() && log.traces.fallback.is_none() && !log.traces.is_cut_short
}

impl Remains {
    pub(crate) fn gather(
        files: &[String],
        root: &Path,
        caches: &Machine,
        job: &Range<SystemTime>,
        with_code: bool,
        saw_compiler: bool,
    ) -> Self {
        let mut remains = Self::default();
        let open = |file: &str| beneath(root, file);
        remains.frameworks = software::describe(files, open, &mut remains.software);
        if with_code {
            let entry = |name: &String| Entry { path: open(name), name: name.clone(), bytes: 0 };
            let is_drivers = |name: &&String| {
                name.contains("/libcuda.so")
                    || name.contains("/libnvidia-")
                    || name.contains("/libcupti.so")
            };
            let entries: Vec<Entry> =
                files.iter().filter(|name| !is_drivers(name)).map(entry).collect();
            let scanner = Scanner {
                worth_searching: &|_| false,
                progress: &Progress::default(),
                spool: None,
            };
            remains.software.binaries = scanner.files(&entries).binaries;
            let cached = caches
                .jit_cache
                .iter()
                .flat_map(|cache| gpuwhy_jit::cache::entries(cache.directory.path.as_ref()));
            remains.jit_entries = cached
                .filter_map(|entry| Some((compiling::written(entry.modified, job)?, entry.path)))
                .collect();
        }
        // Another job may be writing to the same caches. These two compile without a process to see.
        let can_compile =
            saw_compiler || remains.frameworks.iter().any(|name| name == "cupy" || name == "jax");
        let is_nested = |cache: &Directory| {
            let others = caches.compile_caches.iter().filter(|other| other.path != cache.path);
            others.into_iter().any(|other| Path::new(&cache.path).starts_with(&other.path))
        };
        for cache in caches.compile_caches.iter().filter(|cache| can_compile && !is_nested(cache)) {
            let times = compiling::cache_writes(cache, job);
            remains.cache_writes.extend((!times.is_empty()).then(|| (cache.clone(), times)));
        }
        remains
    }

    pub(crate) fn written_caches(&self) -> Vec<Directory> {
        self.cache_writes.iter().map(|(cache, _)| cache.clone()).collect()
    }
}

/// Fills in the job's figures. `evidence` has the GPUs, and the binaries with their verdicts.
pub(crate) fn fill(
    job: &mut Job,
    mut log: Log,
    remains: Remains,
    root: &Path,
    evidence: &mut Evidence,
) {
    let slices = log.timeline.slices(job.wall_seconds);
    let held: Vec<(usize, f64)> =
        log.devices.held().map(|(number, since, _)| (number, since)).collect();
    let each: Vec<Vec<Activity>> =
        held.iter().map(|(number, since)| track(&log, &slices, *number).activity(*since)).collect();
    let activity = activity::combine(&each, &slices, log.facts.most_with_cuda <= 1);

    if !is_wholly_traced(&log) {
        let unseen = compiling::Unseen {
            entries: remains.jit_entries,
            binaries: &evidence.binaries,
            slices: &slices,
            activity: &activity,
            was_interrupted: job.still_running || job.has_failed(),
        };
        compiling::estimate_jit(&mut log, unseen);
    }
    for time in remains.cache_writes.iter().flat_map(|(_, times)| times) {
        log.timeline.hold(Host::Compiling, time - FINE_SECONDS / 10.0..*time, 1.0);
    }

    let first_context = held.iter().map(|(_, since)| *since).reduce(f64::min);
    let was_running = job.attached && first_context.is_some_and(|since| since < 1.0);
    let cuda_start = log.traces.first_started.into_iter().chain(first_context).reduce(f64::min);
    let cuda_start = if was_running { 0.0 } else { cuda_start.unwrap_or(job.wall_seconds) };
    let traces_first = remains
        .cache_writes
        .iter()
        .any(|(cache, _)| ["torch.compile", "vLLM"].contains(&cache.owner.as_str()));
    let moments = Moments::new(&log.timeline, &slices, &activity, cuda_start, traces_first);
    let start =
        first_context.filter(|_| !was_running).map_or(0, |since| moments.start_up_end(since));
    let has_exited = first_context.is_some() && !job.still_running;
    let end = if has_exited { moments.exit_start(start) } else { slices.len() };

    let tracks: Vec<Track> = held.iter().map(|(number, _)| track(&log, &slices, *number)).collect();
    let phase = |indices: Range<usize>, is_start_up: bool| gpuwhy_evidence::Phase {
        traced: traced(&tracks, &indices),
        ..moments.phase(indices, is_start_up, log.facts.shows_pressure)
    };
    job.time = moments.split(0..slices.len());
    (job.start_up, job.steady) = (phase(0..start, true), phase(start..end, false));
    job.exit_seconds = slices[end..].iter().fold(0.0, |sum, slice| sum + length(slice));
    let estimated: f64 =
        activity.iter().filter(|slice| slice.is_estimate).map(Activity::busy).sum();
    job.tracing.is_estimate = log.traces.cupti.is_none()
        || estimated > ESTIMATED_SHARE * (job.time.gpu_busy_seconds + job.time.copy_seconds);
    job.gpus = (tracks.iter().zip(&each))
        .map(|(track, activity)| gpu(&log, track, activity, start..end, evidence))
        .collect();

    let traced_slices =
        tracks.iter().map(|track| log.timeline.cells((track.number, Gpu::Kernels)).len()).max();
    let (seen, unseen) = activity.split_at(traced_slices.unwrap_or(0).min(slices.len()));
    let [seen_seconds, unseen_seconds] =
        [seen, unseen].map(|part| part.iter().map(|slice| slice.kernels).sum::<f64>());
    job.kernels_until_seconds =
        (slices[..seen.len()].last().map(|slice| slice.end)).filter(|until| {
            unseen_seconds > seen_seconds && job.wall_seconds - until > WINDOW_GAP_SECONDS
        });
    let covered =
        if job.kernels_until_seconds.is_some() { seen_seconds } else { job.time.gpu_busy_seconds };
    job.kernels = log.traces.kernels.top(covered);
    let open = |file: &str| beneath(root, file);
    job.jit = compiling::by_library(
        &log.jit.by_ptx_bytes,
        &evidence.binaries,
        open,
        job.time.jit_seconds,
    );
    let owners = remains.cache_writes.iter().map(|(cache, _)| cache.owner.clone());
    job.compilers = owners.collect();
    if job.compilers.is_empty() {
        job.compilers = log.facts.compilers.iter().cloned().collect();
    }
    job.frameworks = remains.frameworks;
    job.memory = JobMemory {
        host_peak_mib: log.facts.peak_resident_bytes >> 20,
        host_oom_kills: job.memory.host_oom_kills,
        ..log.memory.summary(log.traces.cupti.is_some() && log.traces.fallback.is_none())
    };
    if let Some(failed) = &mut job.memory.failed_allocation {
        let later = activity.iter().skip(log.timeline.index(failed.at_seconds) + 2);
        failed.busy_afterwards_seconds = later.fold(0.0, |sum, slice| sum + slice.busy());
    }
    job.slow_files = longest(&log.facts.slow_files);
    job.weight_files = log.facts.weight_files.iter().take(LISTED_FILES).cloned().collect();
    let own_cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    job.cpu_cores = Some(log.facts.cores).filter(|cores| *cores > 0).unwrap_or_else(own_cores);
}

fn track<'a>(log: &'a Log, slices: &'a [Span], number: usize) -> Track<'a> {
    Track { timeline: &log.timeline, slices, number, was_traced: log.traces.cupti.is_some() }
}

fn traced(tracks: &[Track], indices: &Range<usize>) -> Traced {
    let sum = |measure| tracks.iter().fold(0.0, |sum, track| sum + track.sum(measure, indices));
    Traced {
        seconds: tracks
            .iter()
            .map(|track| track.traced_seconds(indices))
            .reduce(f64::min)
            .unwrap_or(0.0),
        kernels: sum(Gpu::KernelCount).round() as u64,
        kernel_seconds: sum(Gpu::KernelTotal),
        copies: sum(Gpu::CopyCount).round() as u64,
        copy_bytes: sum(Gpu::CopyBytes).round() as u64,
        copy_seconds: sum(Gpu::CopyTotal),
        copy_to_host_seconds: sum(Gpu::CopyToHostTotal),
        counted_seconds: sum(Gpu::Counted) / tracks.len().max(1) as f64,
        counted_launches: sum(Gpu::Launches).round() as u64,
    }
}

fn gpu(
    log: &Log,
    track: &Track,
    activity: &[Activity],
    steady: Range<usize>,
    evidence: &mut Evidence,
) -> JobGpu {
    let device = &log.devices.list[track.number];
    let described = evidence.gpus.iter_mut().find(|gpu| gpu.index == device.index);
    let sum = |part: fn(&Activity) -> f64| {
        activity[steady.clone()].iter().fold(0.0, |sum, slice| sum + part(slice))
    };
    JobGpu {
        index: device.index,
        busy_seconds: sum(Activity::busy),
        collective_seconds: sum(|slice| slice.collectives),
        others_seconds: track.sum(Gpu::Others, &steady),
        other_processes: device.others.values().cloned().collect(),
        others_memory_mib: device.others_peak_bytes >> 20,
        contention_seconds: track.sum(Gpu::OwnRivalry, &steady).max(track.overlap(&steady)),
        contending_processes: device.contending_processes,
        throttled_seconds: (described.and_then(|gpu| gpu.clocks.as_mut()))
            .map_or(0.0, |clocks| device.describe_clocks(clocks)),
        peak_memory_mib: Some(device.peak_bytes >> 20).filter(|mib| *mib > 0),
        timeline_percent: steps(track.slices, activity),
    }
}

fn steps(slices: &[Span], activity: &[Activity]) -> Vec<u8> {
    let count = slices.len().min(TIMELINE_STEPS);
    let seconds = slices.last().map_or(0.0, |last| last.end) / count as f64;
    let step = |number: usize| {
        let (start, end) = (number as f64 * seconds, (number + 1) as f64 * seconds);
        let first = slices.partition_point(|slice| slice.end <= start);
        let within =
            slices.iter().zip(activity).skip(first).take_while(|(slice, _)| slice.start < end);
        let busy: f64 = within
            .map(|(slice, part)| {
                part.busy() * (slice.end.min(end) - slice.start.max(start)) / length(slice)
            })
            .sum();
        (100.0 * busy / seconds).round() as u8
    };
    (0..count).map(step).collect()
}

/// A data set of many small files is named by its folder.
fn longest(waits: &BTreeMap<String, f64>) -> Vec<String> {
    let mut places: BTreeMap<&str, (f64, Vec<&str>)> = BTreeMap::new();
    for (file, seconds) in waits {
        let folder = file.rsplit_once('/').map_or(file.as_str(), |(folder, _)| folder);
        let (total, files) = places.entry(folder).or_default();
        *total += seconds;
        files.push(file);
    }
    let mut places: Vec<_> = places.into_iter().collect();
    places.sort_by(|a, b| b.1.0.total_cmp(&a.1.0));
    let most = places.first().map_or(0.0, |(_, (seconds, _))| *seconds);
    let name = |(folder, (_, files)): (&str, (f64, Vec<&str>))| match files[..] {
        [file] => file.to_owned(),
        _ => format!("{folder}/"),
    };
    places
        .into_iter()
        .filter(|(_, (seconds, _))| *seconds > most / 4.0)
        .take(LISTED_FILES)
        .map(name)
        .collect()
}
