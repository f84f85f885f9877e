//! The tests of one GPU. Arithmetic comes first, since it wakes the clocks and the link.

use std::collections::VecDeque;
use std::time::Instant;

use gpuwhy_cuda::test_kernels::{FLOPS_PER_LOOP, MAX_LOOPS, count_wrong_sums, mend};
use gpuwhy_cuda::{Device, Precision, Result};
use gpuwhy_evidence::{Clocks, Gpu, Link, Metric};

use super::bench::{Bench, Pace};
use super::{measured, step, verified};
use crate::protocol::{Event, Sight};
use gpuwhy_host::driver_query;
use gpuwhy_sys::timing::median;

/// Short enough for a desktop to stay usable.
const KERNEL_SECONDS: f64 = 0.02;
/// The last few kernels of a load show the state that it has led to.
const KERNELS_KEPT: usize = 3;
const FP64_SECONDS: f64 = 0.05;
const LAUNCHES: usize = 201;
const TURNS: usize = 8;
/// Together they outgrow the cache of the CPU, which makes these copies. The median of an even
/// number would lean to the slow side.
const PAGEABLE_PIECES: usize = 9;
const MOST_PAGEABLE_WORDS: usize = 8 << 20;

pub(crate) fn test(bench: &mut Bench, load_seconds: f64) -> Result<()> {
    let mut readings = VecDeque::new();
    let read = || keep(&mut readings, bench.in_nvml.map(reading));
    step("the FP32 test");
    measured(Metric::Fp32Tflops, tflops(bench, Precision::Single, load_seconds, read)?);
    let (link, clocks) = lasting(readings.into_iter().flatten().collect());
    if clocks.is_some() {
        let gpu = Gpu { address: bench.address, link, clocks, ..Gpu::default() };
        Event::Saw(Sight::UnderLoad(Box::new(gpu))).send();
    }
    step("the FP64 test");
    measured(Metric::Fp64Tflops, tflops(bench, Precision::Double, FP64_SECONDS, || ())?);
    memory(bench)?;
    let host = std::mem::take(&mut bench.pinned);
    let words = pinned(bench, host)?;
    bench.pinned = host;
    pageable(bench, words.min(MOST_PAGEABLE_WORDS))?;
    launches(bench)
}

fn keep<T>(last_few: &mut VecDeque<T>, item: T) {
    last_few.push_front(item);
    last_few.truncate(KERNELS_KEPT);
}

fn reading(device: Device) -> (Option<Link>, Clocks) {
    let state = driver_query::performance_state(device);
    (driver_query::link(device, state, None), driver_query::clocks(device, state, None))
}

/// The best link, and only the reasons that every reading shows: others blip as clocks change.
fn lasting(readings: Vec<(Option<Link>, Clocks)>) -> (Option<Link>, Option<Clocks>) {
    let (links, clocks): (Vec<_>, Vec<_>) = readings.into_iter().unzip();
    let link = links.into_iter().flatten().max_by_key(|link| (link.lanes, link.generation));
    let clocks = clocks.into_iter().reduce(|kept, other| Clocks {
        reasons: kept.reasons.as_ref().zip(other.reasons.as_ref()).map(|(a, b)| a & b),
        sm_mhz: kept.sm_mhz.max(other.sm_mhz),
        ..kept
    });
    let under_test = Some(true);
    (link.map(|link| Link { under_test, ..link }), clocks.map(|own| Clocks { under_test, ..own }))
}

fn tflops(
    bench: &Bench,
    precision: Precision,
    seconds: f64,
    mut meanwhile: impl FnMut(),
) -> Result<f64> {
    let results = bench.target.first(bench.rig.threads());
    let mut sums = vec![0; results.words()];
    let (mut loops, mut spent, mut rates) = (4, 0.0, VecDeque::new());
    for turn in 0.. {
        if spent >= seconds && turn > KERNELS_KEPT {
            break;
        }
        bench.fill(results)?;
        let took = bench.rig.arithmetic(precision, loops, results, &mut meanwhile)?;
        bench.rig.download(results, &mut sums)?;
        verified(sums.len(), count_wrong_sums(&sums, loops));
        keep(&mut rates, (loops * FLOPS_PER_LOOP) as f64 * sums.len() as f64 / took / 1e12);
        spent += took;
        loops = ((loops as f64 * KERNEL_SECONDS / took) as u64).clamp(1, MAX_LOOPS);
    }
    Ok(rates.into_iter().fold(0.0, f64::max))
}

fn memory(bench: &Bench) -> Result<()> {
    step("copies within its memory");
    let mut pace = Pace::up_to(bench.source.words());
    for _ in 0..TURNS {
        let [from, to] = [bench.source, bench.target].map(|buffer| buffer.first(pace.words()));
        let seed = bench.fill(from)?;
        pace.note(to.words(), bench.rig.copy(from, to)?);
        bench.verify(to, seed)?;
    }
    measured(Metric::MemoryGbPerSecond, 2.0 * pace.gb_per_second());

    // The tests of pairs rely on this GPU to see wrong data, so it is shown some.
    step("the counting of words that were made wrong");
    let all = bench.target;
    let counted = bench.rig.count_wrong(all, !bench.fill(all)?)? as usize;
    verified(all.words(), counted.abs_diff(all.words()));
    Ok(())
}

/// Returns the seed of what it has downloaded, and the seconds.
fn download(bench: &Bench, host: &mut [u32], kind: &str) -> Result<(u32, f64)> {
    step(&format!("downloads to {kind} memory"));
    let from = bench.source.first(host.len());
    let seed = bench.fill(from)?;
    bench.rig.finish()?;
    let seconds = bench.rig.download(from, host)?;
    // The upload is not to be blamed for wrong words.
    verified(host.len(), mend(host, seed));
    Ok((seed, seconds))
}

fn upload(bench: &Bench, host: &[u32], kind: &str, seed: u32) -> Result<f64> {
    step(&format!("uploads from {kind} memory"));
    let to = bench.target.first(host.len());
    let seconds = bench.rig.upload(host, to)?;
    bench.verify(to, seed).map(|()| seconds)
}

/// Returns the size that the link can bear.
fn pinned(bench: &Bench, host: &mut [u32]) -> Result<usize> {
    let (mut up, mut down) = (Pace::up_to(host.len()), Pace::up_to(host.len()));
    for _ in 0..TURNS {
        let words = up.words().min(down.words());
        let (seed, seconds) = download(bench, &mut host[..words], "pinned")?;
        down.note(words, seconds);
        up.note(words, upload(bench, &host[..words], "pinned", seed)?);
    }
    measured(Metric::PinnedUploadGbPerSecond, up.gb_per_second());
    measured(Metric::PinnedDownloadGbPerSecond, down.gb_per_second());
    Ok(up.words().min(down.words()))
}

/// The median, since the best would be a piece that happened to be cached.
fn pageable(bench: &Bench, words: usize) -> Result<()> {
    let mut host = vec![1; PAGEABLE_PIECES * words];
    let downloads = host.chunks_mut(words).map(|piece| download(bench, piece, "pageable"));
    let (seeds, down): (Vec<u32>, Vec<f64>) = downloads.collect::<Result<_>>()?;
    let uploads =
        host.chunks(words).zip(seeds).map(|(piece, seed)| upload(bench, piece, "pageable", seed));
    let rate = |all| median(all).map_or(0.0, |seconds| 4.0 * words as f64 / seconds / 1e9);
    measured(Metric::PageableUploadGbPerSecond, rate(uploads.collect::<Result<_>>()?));
    measured(Metric::PageableDownloadGbPerSecond, rate(down));
    Ok(())
}

fn launches(bench: &Bench) -> Result<()> {
    /// On a GPU that others use, each launch waits for its turn.
    const MOST_SECONDS: f64 = 0.1;
    step("launches of an empty kernel");
    let (began, mut times) = (Instant::now(), Vec::new());
    while times.len() < 5 || times.len() < LAUNCHES && began.elapsed().as_secs_f64() < MOST_SECONDS
    {
        let launched = Instant::now();
        bench.rig.run_empty_kernel()?;
        times.push(launched.elapsed().as_secs_f64());
    }
    measured(Metric::LaunchMicroseconds, 1e6 * median(times).unwrap_or_default());
    Ok(())
}
