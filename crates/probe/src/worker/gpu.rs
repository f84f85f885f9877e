//! The tests of one GPU. Arithmetic comes first, since it brings the clocks and link up to speed.

use std::collections::VecDeque;
use std::time::Instant;

use gpuwhy_cuda::test_kernels::{FLOPS_PER_LOOP, MAX_LOOPS, count_wrong_sums, repair_pattern};
use gpuwhy_cuda::{Create, Device, MathLibrary, Precision, Result};
use gpuwhy_evidence::{Api, Clocks, Gpu, LibraryFile, Link, Metric, upper_median};
use gpuwhy_host::driver_query;

use super::report::{measured, observed, start, step, verified};
use super::resources::{Bandwidth, GpuResources};
use crate::protocol::Observation;

/// Short enough for a desktop to stay usable.
const KERNEL_SECONDS: f64 = 0.02;
/// Only the last few kernels count, since they show the GPU in its steady state.
const KERNELS_KEPT: usize = 3;
const FP64_SECONDS: f64 = 0.05;
const LAUNCHES: usize = 201;
const ROUNDS: usize = 8;
/// Together they exceed the cache of the CPU, which makes these copies. Odd, for a true median.
const PAGEABLE_PIECES: usize = 9;
const MAX_PAGEABLE_WORDS: usize = 8 << 20;

pub(super) fn start_library(gpu: &GpuResources, library: &LibraryFile) -> Result<()> {
    // Only the change matters, so the negated free memory serves as the used memory.
    let used_bytes = || gpu.context.free_bytes().ok().map(|free| -(free as i64));
    start(&library.api.to_string(), used_bytes, || {
        gpu.context.enter()?;
        let loaded = MathLibrary::load(library.path.as_ref())?;
        match library.api {
            Api::Cublas => loaded.create(Create::Cublas).map(drop),
            Api::Cudnn => loaded.create(Create::Cudnn).map(drop),
            _ => loaded.seed_generator(),
        }
    })
}

pub(super) fn test(gpu: &GpuResources, load_seconds: f64) -> Result<()> {
    let mut readings = VecDeque::new();
    let read = || keep_recent(&mut readings, gpu.nvml.map(reading));
    step("the FP32 test");
    measured(Metric::Fp32Tflops, tflops(gpu, Precision::Single, load_seconds, read)?);
    let (link, clocks) = sustained(readings.into_iter().flatten().collect());
    if clocks.is_some() {
        let state = Gpu { address: gpu.address, link, clocks, ..Gpu::default() };
        observed(Observation::UnderLoad(Box::new(state)));
    }
    step("the FP64 test");
    measured(Metric::Fp64Tflops, tflops(gpu, Precision::Double, FP64_SECONDS, || ())?);
    memory(gpu)?;
    let words = pinned(gpu, &mut gpu.pinned.borrow_mut())?;
    pageable(gpu, words.min(MAX_PAGEABLE_WORDS))?;
    launches(gpu)
}

fn keep_recent<T>(last_few: &mut VecDeque<T>, item: T) {
    last_few.push_front(item);
    last_few.truncate(KERNELS_KEPT);
}

fn reading(device: Device) -> (Option<Link>, Clocks) {
    let state = driver_query::performance_state(device);
    (driver_query::link(device, state, None), driver_query::clocks(device, state, None))
}

/// Keeps the best link, and only the throttle reasons in every reading. Others are transient.
fn sustained(readings: Vec<(Option<Link>, Clocks)>) -> (Option<Link>, Option<Clocks>) {
    let (links, clocks): (Vec<_>, Vec<_>) = readings.into_iter().unzip();
    let link = links.into_iter().flatten().max_by_key(|link| (link.lanes, link.generation));
    let clocks = clocks.into_iter().reduce(|kept, other| Clocks {
        reasons: kept.reasons.as_ref().zip(other.reasons.as_ref()).map(|(a, b)| a & b),
        sm_mhz: kept.sm_mhz.max(other.sm_mhz),
        ..kept
    });
    let link = link.map(|link| Link { under_test: Some(true), ..link });
    (link, clocks.map(|clocks| Clocks { under_test: Some(true), ..clocks }))
}

/// Computes for at least `seconds`, and returns the best rate. `meanwhile` runs during each kernel.
fn tflops(
    gpu: &GpuResources,
    precision: Precision,
    seconds: f64,
    mut meanwhile: impl FnMut(),
) -> Result<f64> {
    let results = gpu.target.first(gpu.context.threads());
    let mut sums = vec![0; results.words()];
    let (mut loops, mut spent, mut rates) = (4, 0.0, VecDeque::new());
    let mut kernels = 0;
    while spent < seconds || kernels <= KERNELS_KEPT {
        gpu.fill(results)?;
        let took = gpu.context.arithmetic(precision, loops, results, &mut meanwhile)?;
        gpu.context.download(results, &mut sums)?;
        verified(sums.len(), count_wrong_sums(&sums, loops));
        keep_recent(&mut rates, (loops * FLOPS_PER_LOOP) as f64 * sums.len() as f64 / took / 1e12);
        (spent, kernels) = (spent + took, kernels + 1);
        loops = ((loops as f64 * KERNEL_SECONDS / took) as u64).clamp(1, MAX_LOOPS);
    }
    Ok(rates.into_iter().fold(0.0, f64::max))
}

fn memory(gpu: &GpuResources) -> Result<()> {
    step("copies within its memory");
    let mut bandwidth = Bandwidth::up_to(gpu.source.words());
    for _ in 0..ROUNDS {
        let [from, to] =
            [gpu.source, gpu.target].map(|buffer| buffer.first(bandwidth.next_words()));
        let seed = gpu.fill(from)?;
        bandwidth.record(to.words(), gpu.context.copy(from, to)?);
        gpu.verify(to, seed)?;
    }
    measured(Metric::MemoryGbPerSecond, 2.0 * bandwidth.gb_per_second());

    // The tests of pairs rely on this GPU to see wrong data, so check that it can.
    step("the counting of words that were made wrong");
    let all = gpu.target;
    let counted = gpu.context.count_wrong(all, !gpu.fill(all)?)? as usize;
    verified(all.words(), counted.abs_diff(all.words()));
    Ok(())
}

/// Downloads a new pattern, and returns its seed and the seconds.
fn download(gpu: &GpuResources, host: &mut [u32], kind: &str) -> Result<(u32, f64)> {
    step(&format!("downloads to {kind} memory"));
    let from = gpu.source.first(host.len());
    let seed = gpu.fill(from)?;
    gpu.context.synchronize()?;
    let seconds = gpu.context.download(from, host)?;
    // Repair any wrong words, or the upload that follows would be blamed for them.
    verified(host.len(), repair_pattern(host, seed));
    Ok((seed, seconds))
}

fn upload(gpu: &GpuResources, host: &[u32], kind: &str, seed: u32) -> Result<f64> {
    step(&format!("uploads from {kind} memory"));
    let to = gpu.target.first(host.len());
    let seconds = gpu.context.upload(host, to)?;
    gpu.verify(to, seed).map(|()| seconds)
}

/// Returns a copy size that suits the speed of the link.
fn pinned(gpu: &GpuResources, host: &mut [u32]) -> Result<usize> {
    let (mut up, mut down) = (Bandwidth::up_to(host.len()), Bandwidth::up_to(host.len()));
    for _ in 0..ROUNDS {
        let words = up.next_words().min(down.next_words());
        let (seed, seconds) = download(gpu, &mut host[..words], "pinned")?;
        down.record(words, seconds);
        up.record(words, upload(gpu, &host[..words], "pinned", seed)?);
    }
    measured(Metric::PinnedUploadGbPerSecond, up.gb_per_second());
    measured(Metric::PinnedDownloadGbPerSecond, down.gb_per_second());
    Ok(up.next_words().min(down.next_words()))
}

/// Reports the median, since the best would be a piece that happened to be cached.
fn pageable(gpu: &GpuResources, words: usize) -> Result<()> {
    let mut host = vec![1; PAGEABLE_PIECES * words];
    let downloads = host.chunks_mut(words).map(|piece| download(gpu, piece, "pageable"));
    let (seeds, down): (Vec<u32>, Vec<f64>) = downloads.collect::<Result<_>>()?;
    let uploads =
        host.chunks(words).zip(seeds).map(|(piece, seed)| upload(gpu, piece, "pageable", seed));
    let rate = |all| upper_median(all).map_or(0.0, |seconds| 4.0 * words as f64 / seconds / 1e9);
    measured(Metric::PageableUploadGbPerSecond, rate(uploads.collect::<Result<_>>()?));
    measured(Metric::PageableDownloadGbPerSecond, rate(down));
    Ok(())
}

fn launches(gpu: &GpuResources) -> Result<()> {
    /// On a GPU that others use, each launch waits for its turn.
    const MAX_SECONDS: f64 = 0.1;
    step("launches of an empty kernel");
    let (began, mut times) = (Instant::now(), Vec::new());
    while times.len() < 5 || times.len() < LAUNCHES && began.elapsed().as_secs_f64() < MAX_SECONDS {
        let launched = Instant::now();
        gpu.context.run_empty_kernel()?;
        times.push(launched.elapsed().as_secs_f64());
    }
    measured(Metric::LaunchMicroseconds, 1e6 * upper_median(times).unwrap_or_default());
    Ok(())
}
