//! Infers the JIT compilation that was not traced, and attributes all of it to the job's libraries.

use std::collections::BTreeMap;

use gpuwhy_evidence::{Binary, Jit};
use itertools::Itertools;

use super::Profile;
use super::activity::Activity;
use super::timeline::{FINE_SECONDS, Gpu, Host, Span, length};

/// An upper bound on the compiler's time: 1.5 times what slow modules take.
const MAX_SECONDS_PER_PTX_BYTE: f64 = 6e-6;
/// A pause that does not end a compilation, as on a crowded machine. Chosen, not measured.
const MAX_STALL_SECONDS: f64 = 1.5;
/// A cache entry's key has the target's name and the compiler's options beside the PTX.
const KEY_SLACK_BYTES: u64 = 96;
/// Less is a kernel that does nothing, of which many libraries have one.
const TRIVIAL_PTX_BYTES: u64 = 512;
/// Two modules this large hardly have the same size by chance.
const UNIQUE_PTX_BYTES: u64 = 64 << 10;

/// The size of a binary's PTX for the GPU, if the binary mostly lacks machine code for it.
fn jit_bytes(binary: &Binary) -> u64 {
    let needed = binary.coverage.values().filter(|on_gpu| on_gpu.compile_seconds.is_some());
    needed.map(|on_gpu| on_gpu.ptx_bytes).max().unwrap_or(0)
}

/// What untraced compilation is inferred from.
pub(super) struct Clues<'a> {
    pub binaries: &'a [Binary],
    pub bins: &'a [Span],
    pub activity: &'a [Activity],
    /// The job was killed, or still runs.
    pub was_interrupted: bool,
}

impl Profile {
    /// `entries` are new in the JIT cache: when each was written, which ends a compilation, and the
    /// size of its PTX. Without an entry, a compilation lasts while a core is busy and the GPU is not.
    pub(super) fn add_untraced_jit(&mut self, mut entries: Vec<(f64, u64)>, clues: Clues) {
        let Some(loaded) = self.host.jit_compiler_loaded else { return };
        let Clues { binaries, bins, was_interrupted, .. } = clues;
        let mut since = self.jit.last_end.max(loaded - FINE_SECONDS);
        let add = |profile: &mut Self, span: Span, ptx_bytes: Option<u64>| {
            profile.timeline.hold(Host::Jit, span.clone(), 1.0);
            let total = profile.jit.add_module(ptx_bytes, length(&span));
            (total.misses, total.is_estimate) = (total.misses + 1, true);
            total.unsaved += u64::from(ptx_bytes.is_none() && !was_interrupted);
        };
        entries.retain(|(time, _)| *time > self.jit.last_end + FINE_SECONDS);
        entries.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (time, bytes) in entries {
            let start = since.max(time - bytes as f64 * MAX_SECONDS_PER_PTX_BYTE).min(time);
            add(self, start..time, Some(bytes));
            since = since.max(time);
        }
        let done = self.jit.by_ptx_bytes.keys().flatten().copied().fold(0, u64::saturating_add);
        let left = binaries.iter().map(jit_bytes).fold(0, u64::saturating_add).saturating_sub(done);
        let last = self.last_compiling_bin(since, &clues);
        let end = last.map_or(since, |last| bins[last].end);
        let lasted_to_the_end = was_interrupted && last.is_some_and(|last| last + 5 >= bins.len());
        let is_uncached = done < TRIVIAL_PTX_BYTES && self.jit.last_end == 0.0;
        let end = end.min(since + left as f64 * MAX_SECONDS_PER_PTX_BYTE);
        if end - since > FINE_SECONDS && (lasted_to_the_end || is_uncached) {
            add(self, since..end, None);
        }
    }

    /// The end of the stretch in which a core is busy and the GPU is not. The job's own kernels end it
    /// at once, but on a shared GPU what NVML shows may be another job's.
    fn last_compiling_bin(
        &self,
        since: f64,
        Clues { bins, activity, .. }: &Clues,
    ) -> Option<usize> {
        let is_shared = self.devices.used().any(|(_, _, device)| device.was_shared());
        let (mut last, mut seen_until) = (None, since);
        for (index, bin) in bins.iter().enumerate().skip(self.timeline.index(since)) {
            let attributed = |track: usize| self.timeline.at((track, Gpu::Attributed), index);
            let busy = match is_shared && activity[index].is_estimate {
                true => self.devices.used().map(|(track, ..)| attributed(track)).sum(),
                false => activity[index].busy(),
            };
            let is_idle = busy < length(bin) / 50.0;
            let cpu = self.timeline.sum(Host::MainCpu, index.saturating_sub(1)..index + 2);
            if is_idle && cpu > length(bin) {
                (last, seen_until) = (Some(index), bin.end);
            } else if !is_idle && !is_shared || bin.end - seen_until > MAX_STALL_SECONDS {
                break;
            }
        }
        last
    }
}

/// A module is from the library that has PTX of just its size, by `ptx_sizes`. Modules that left no
/// cache entry are shared among the libraries that need compiling. The times are scaled to add up to
/// `wall_seconds`, since processes compile side by side.
pub(super) fn by_library(
    modules: &BTreeMap<Option<u64>, Jit>,
    binaries: &[Binary],
    ptx_sizes: &[Vec<u64>],
    wall_seconds: f64,
) -> Vec<Jit> {
    let uncompiled = binaries.iter().filter(|binary| jit_bytes(binary) > 0).collect_vec();
    let all_bytes = uncompiled.iter().map(|binary| jit_bytes(binary) as f64).sum::<f64>();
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
        if let Some(bytes) = *bytes {
            let candidates = binaries.iter().zip(ptx_sizes).filter_map(|(binary, sizes)| {
                let distance = sizes.iter().map(|size| size.abs_diff(bytes)).min()?;
                // A library with machine code may have thousands of modules, so some size is always near.
                let is_match = jit_bytes(binary) > 0 && distance <= KEY_SLACK_BYTES
                    || distance <= 8 && bytes > UNIQUE_PTX_BYTES;
                is_match.then_some(((distance, std::cmp::Reverse(jit_bytes(binary))), binary))
            });
            add(candidates.min_by_key(|(key, _)| *key).map(|(_, binary)| binary), part, 1.0, false);
        } else if all_bytes > 0.0
            && part.seconds * scale < 4.0 * all_bytes * MAX_SECONDS_PER_PTX_BYTE + 1.0
        {
            for binary in &uncompiled {
                add(Some(binary), part, jit_bytes(binary) as f64 / all_bytes, uncompiled.len() > 1);
            }
        } else {
            add(None, part, 1.0, false);
        }
    }
    let all = totals.into_iter().map(|(library, total)| Jit { library, ..total });
    all.sorted_by(|a, b| b.seconds.total_cmp(&a.seconds)).collect()
}
