//! What the job compiled: by the driver, whose modules are matched to the job's libraries, and by
//! its frameworks, which show in their caches.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpuwhy_evidence::{Binary, Directory, Jit};
use gpuwhy_fatbin::{Kind, Positioned};

use super::activity::{Activity, length};
use crate::log::Log;
use crate::timeline::{FINE_SECONDS, Gpu, Host, Span};
use gpuwhy_host::caches;

/// The driver loads it to compile, and not for a module that it finds in the cache.
const JIT_COMPILER: &str = "/libnvidia-ptxjitcompiler.so";
/// Half as much again as slow modules take, so that an estimate is seldom cut short by it.
const MAX_SECONDS_PER_PTX_BYTE: f64 = 6e-6;
/// A pause that does not end a compilation, as on a crowded machine. Chosen, not measured.
const MAX_STALL_SECONDS: f64 = 1.5;
/// A cache entry's key has the target's name and the compiler's options beside the PTX.
const KEY_SLACK_BYTES: u64 = 96;
/// Less is a kernel that does nothing, of which many libraries have one.
const TELLING_PTX_BYTES: u64 = 512;
const UNIQUE_PTX_BYTES: u64 = 64 << 10;
const MAX_CACHE_FILES: usize = 200_000;

/// When a file was written, if that was during the job.
pub(crate) fn written(modified: Option<SystemTime>, job: &Range<SystemTime>) -> Option<f64> {
    let time = modified.filter(|time| job.contains(time))?;
    Some(time.duration_since(job.start).ok()?.as_secs_f64())
}

/// The times at which the files below a framework's cache were written.
pub(crate) fn cache_writes(cache: &Directory, job: &Range<SystemTime>) -> Vec<f64> {
    let (mut folders, mut times, mut seen) = (vec![PathBuf::from(&cache.path)], Vec::new(), 0);
    while let Some(folder) = folders.pop().filter(|_| seen < MAX_CACHE_FILES) {
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            seen += 1;
            match entry.metadata() {
                Ok(metadata) if metadata.is_dir() => folders.push(entry.path()),
                // A lock is touched also when the cache is only read.
                Ok(metadata) if metadata.len() > 0 => {
                    times.extend(written(metadata.modified().ok(), job))
                }
                _ => {}
            }
        }
    }
    times
}

pub(crate) fn compiler_loaded(log: &Log) -> Option<f64> {
    log.facts.code_files.iter().find(|(file, _)| file.contains(JIT_COMPILER)).map(|(_, seen)| *seen)
}

/// Its PTX for the GPU, if that is what it mostly has.
fn jit_bytes(binary: &Binary) -> u64 {
    let needed = binary.coverage.values().filter(|on_gpu| on_gpu.compile_seconds.is_some());
    needed.map(|on_gpu| on_gpu.ptx_bytes).max().unwrap_or(0)
}

/// Adds the compilation that the trace has not seen. Each new cache entry marks the end of one.
/// Without an entry, one is taken to last while a core is busy and the GPU is not.
pub(crate) fn estimate_jit(log: &mut Log, unseen: Unseen) {
    let Some(loaded) = compiler_loaded(log) else { return };
    let Unseen { mut entries, binaries, slices, activity, was_interrupted } = unseen;
    let mut since = log.jit.last_end.max(loaded - FINE_SECONDS);
    let add = |log: &mut Log, span: Span, ptx_bytes: Option<u64>| {
        log.timeline.hold(Host::Jit, span.clone(), 1.0);
        let total = log.jit.add_module(ptx_bytes, length(&span));
        (total.misses, total.is_estimate) = (total.misses + 1, true);
        total.unsaved += u64::from(ptx_bytes.is_none() && !was_interrupted);
    };
    entries.retain(|(time, _)| *time > log.jit.last_end + FINE_SECONDS);
    entries.sort_by(|a, b| a.0.total_cmp(&b.0));
    for (time, entry) in entries {
        let Some(bytes) = caches::ptx_bytes(&entry) else { continue };
        let start = since.max(time - bytes as f64 * MAX_SECONDS_PER_PTX_BYTE).min(time);
        add(log, start..time, Some(bytes));
        since = since.max(time);
    }
    let done =
        log.jit.by_ptx_bytes.keys().flatten().fold(0, |sum: u64, bytes| sum.saturating_add(*bytes));
    let left = binaries.iter().map(jit_bytes).sum::<u64>().saturating_sub(done);
    let last = last_compiling(log, since, slices, activity);
    let end = last.map_or(since, |last| slices[last].end);
    let lasted_to_the_end = was_interrupted && last.is_some_and(|last| last + 5 >= slices.len());
    let end = end.min(since + left as f64 * MAX_SECONDS_PER_PTX_BYTE);
    if end - since > FINE_SECONDS
        && (lasted_to_the_end || done < TELLING_PTX_BYTES && log.jit.last_end == 0.0)
    {
        add(log, since..end, None);
    }
}

/// The end of the stretch in which a core is busy and the GPU is not. The job's own kernels end it at
/// once, but beside other processes NVML's samples may show theirs.
fn last_compiling(log: &Log, since: f64, slices: &[Span], activity: &[Activity]) -> Option<usize> {
    let is_shared = log.devices.held().any(|(_, _, device)| device.had_others());
    let (mut last, mut seen_until) = (None, since);
    for (index, slice) in slices.iter().enumerate().skip(log.timeline.index(since)) {
        let claimed = |track: usize| log.timeline.at((track, Gpu::Claimed), index);
        let busy = match is_shared && activity[index].is_estimate {
            true => log.devices.held().map(|(track, ..)| claimed(track)).sum(),
            false => activity[index].busy(),
        };
        let is_idle = busy < length(slice) / 50.0;
        let cpu = log.timeline.sum(Host::MainCpu, index.saturating_sub(1)..index + 2);
        if is_idle && cpu > length(slice) {
            (last, seen_until) = (Some(index), slice.end);
        } else if !is_idle && !is_shared || slice.end - seen_until > MAX_STALL_SECONDS {
            break;
        }
    }
    last
}

pub(crate) struct Unseen<'a> {
    /// The JIT cache's entries that were written during the job, and when.
    pub entries: Vec<(f64, PathBuf)>,
    pub binaries: &'a [Binary],
    pub slices: &'a [Span],
    pub activity: &'a [Activity],
    /// The job was killed, or still runs.
    pub was_interrupted: bool,
}

fn ptx_sizes(file: &Path) -> Option<Vec<u64>> {
    let file = File::open(file).ok()?;
    let length = file.metadata().ok()?.len();
    let listing =
        gpuwhy_fatbin::list(&mut Positioned::new(&file, 0..length), length, false).ok()?;
    let entries = listing.containers.into_iter().flat_map(|container| container.entries);
    Some(entries.filter(|entry| entry.kind == Kind::Ptx).map(|entry| entry.bytes).collect())
}

/// A module is from the library that has PTX of just its size. Those that left no cache entry are
/// shared among the libraries that need compiling. The times are scaled to fit `wall_seconds`, as
/// processes compile side by side.
pub(crate) fn by_library(
    modules: &BTreeMap<Option<u64>, Jit>,
    binaries: &[Binary],
    open: impl Fn(&str) -> PathBuf,
    wall_seconds: f64,
) -> Vec<Jit> {
    let needs_jit =
        |binary: &&Binary| binary.coverage.values().any(|on_gpu| on_gpu.jit_modules > 0);
    let sizes: Vec<(&Binary, Vec<u64>)> = (binaries.iter().filter(needs_jit))
        .map(|binary| (binary, ptx_sizes(&open(&binary.path)).unwrap_or_default()))
        .collect();
    let mut needy: Vec<&Binary> = binaries.iter().filter(|binary| jit_bytes(binary) > 0).collect();
    needy.sort_by_key(|binary| std::cmp::Reverse(jit_bytes(binary)));
    let all_bytes = needy.iter().map(|binary| jit_bytes(binary) as f64).sum::<f64>();
    let scale = wall_seconds / modules.values().map(|jit| jit.seconds).sum::<f64>().max(1e-9);

    let mut totals: BTreeMap<Option<String>, Jit> = BTreeMap::new();
    let mut add = |binary: Option<&Binary>, part: &Jit, share: f64, is_guess: bool| {
        let total = totals.entry(binary.map(|binary| binary.path.clone())).or_default();
        let of = |count: u64| (count as f64 * share).round() as u64;
        total.seconds += part.seconds * share * scale;
        total.hits += of(part.hits);
        total.misses += of(part.misses);
        total.unsaved += of(part.unsaved);
        total.is_estimate |= part.is_estimate || is_guess;
    };
    for (bytes, part) in modules {
        let size = bytes.unwrap_or(0);
        let distance = |(binary, sizes): &(&Binary, Vec<u64>)| {
            let distance = sizes.iter().map(|own| own.abs_diff(size)).min()?;
            // Among the thousands of modules of a library with machine code, some size is always near.
            let is_telling = jit_bytes(binary) > 0 || distance <= 8 && size > UNIQUE_PTX_BYTES;
            is_telling.then_some((distance, std::cmp::Reverse(jit_bytes(binary))))
        };
        if bytes.is_some() {
            let near = sizes.iter().filter_map(|library| Some((distance(library)?, library.0)));
            let nearest = near
                .filter(|((distance, _), _)| *distance <= KEY_SLACK_BYTES)
                .min_by_key(|(key, _)| *key);
            add(nearest.map(|(_, binary)| binary), part, 1.0, false);
        } else if all_bytes > 0.0
            && part.seconds * scale < 4.0 * all_bytes * MAX_SECONDS_PER_PTX_BYTE + 1.0
        {
            for binary in &needy {
                add(Some(binary), part, jit_bytes(binary) as f64 / all_bytes, needy.len() > 1);
            }
        } else {
            add(None, part, 1.0, false);
        }
    }
    let mut all: Vec<Jit> =
        totals.into_iter().map(|(library, total)| Jit { library, ..total }).collect();
    all.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    all
}
