//! Grades each result of `probe` as normal, weak or slow, against the value expected of the
//! hardware and against its siblings: the machine's other GPUs or pairs of the same kind. A staged
//! copy goes from one GPU to another through host memory; a direct one does not.

use gpuwhy_evidence::Metric::{self, *};
use gpuwhy_evidence::{
    Evidence, ExpectedValue, Grade, PathKind, Probe, ProbedGpu, ProbedPair, Reading, TestResults,
    upper_median,
};

use super::nvml_gpu;
use crate::analysis::topology::{
    self, FLOOR_GB_PER_SECOND, SLOW_MICROSECONDS, SLOW_SHARE_OF_STAGED,
};
use crate::knowledge::rates;
use crate::words;

/// Shares of the expected value. Between `slow` and `normal` it is weak, as on some healthy but
/// modest machines. A limit of 0 never applies.
#[derive(Clone, Copy)]
struct Limits {
    normal: f64,
    slow: f64,
    /// Below this share of its siblings' median it is slow, whatever the expected value.
    of_siblings: f64,
}

/// Half the lanes, or one generation less, gives half of the siblings' rate.
const LINK: Limits = Limits { normal: 0.5, slow: 0.3, of_siblings: 0.6 };
/// A guest cannot see a narrow link above its GPU's switch, which some clouds have by design.
const GUEST_LINK: Limits = Limits { slow: 0.1, ..LINK };
/// ECC takes a fifth of GDDR's bandwidth.
const MEMORY: Limits = Limits { normal: 0.6, slow: 0.45, of_siblings: 0.75 };
/// The peak is at the boost clock, which a card within its power limit need not reach.
const FP32: Limits = Limits { normal: 0.55, slow: 0.35, of_siblings: 0.75 };
/// Only siblings can show it to be slow: the driver's FP64 ratio is unverified for some models.
const FP64: Limits = Limits { slow: 0.0, ..FP32 };
/// The CPU's memcpy limits pageable copies to a few GB/s on any link.
const PAGEABLE: Limits = Limits { normal: 0.03, slow: 0.0, of_siblings: 0.0 };
const PEER: Limits = Limits { of_siblings: 0.5, ..LINK };
/// Through the CPU, healthy machines range from the link's full rate to a tenth of it.
const PEER_THROUGH_CPU: Limits = Limits { normal: 0.25, slow: 0.0, ..PEER };
/// A staged copy is as fast as its two links, which are judged themselves.
const STAGED: Limits = Limits { normal: 0.4, slow: 0.0, of_siblings: 0.0 };
/// Through the CPU, staging may well be faster, but not this much.
const SLOW_SHARE_THROUGH_CPU: f64 = 0.2;
const NORMAL_MICROSECONDS: f64 = 30.0;
/// A GPU that copies faster than this share of its PCIe link has another link, as with Grace.
const MOST_OF_LINK: f64 = 1.1;

/// Fills in the grade and the expected value of every result.
pub fn fill_grades(evidence: &mut Evidence) {
    let Some(mut probe) = evidence.probe.take() else { return };
    let measured = probe.clone();
    let ungraded = |old: &Reading| Reading { value: old.value, ..Reading::default() };
    for (gpu, original) in probe.gpus.iter_mut().zip(&measured.gpus) {
        for (metric, result) in &mut gpu.tests.readings {
            *result = of_gpu(evidence, &measured, original, *metric).unwrap_or(ungraded(result));
        }
    }
    let graded = Probe { gpus: probe.gpus.clone(), ..measured };
    for (pair, original) in probe.pairs.iter_mut().zip(&graded.pairs) {
        for (results, direct) in [(&mut pair.direct, true), (&mut pair.staged, false)] {
            for (metric, result) in &mut results.readings {
                let new = of_pair(evidence, &graded, original, direct, *metric);
                *result = new.unwrap_or(ungraded(result));
            }
        }
    }
    evidence.probe = Some(probe);
}

fn expected(name: impl Into<String>, value: f64) -> Option<ExpectedValue> {
    (value > 0.0 && value.is_finite())
        .then(|| ExpectedValue { name: name.into(), value: (value * 1e3).round() / 1e3 })
}

impl Limits {
    fn grade(self, value: f64, reference: Option<ExpectedValue>, siblings: Option<f64>) -> Reading {
        let by_hardware = reference.as_ref().map(|reference| match value / reference.value {
            share if share < self.slow => Grade::Slow,
            share if share < self.normal => Grade::Weak,
            _ => Grade::Normal,
        });
        let siblings = siblings.filter(|_| self.of_siblings > 0.0);
        let by_siblings = siblings.map(|usual| {
            if value < usual * self.of_siblings { Grade::Slow } else { Grade::Normal }
        });
        Reading { value, reference, siblings, grade: by_hardware.max(by_siblings) }
    }
}

fn latency(value: f64, slow_from: f64) -> Reading {
    let grade = match value {
        _ if value > slow_from => Grade::Slow,
        ..=NORMAL_MICROSECONDS => Grade::Normal,
        _ => Grade::Weak,
    };
    Reading { value, grade: Some(grade), ..Reading::default() }
}

/// The GPU's PCIe link as it ran under load. `pcie-link-degraded` reports a degraded one.
fn link(evidence: &Evidence, gpu: &ProbedGpu) -> Option<ExpectedValue> {
    let link =
        nvml_gpu(evidence, gpu)?.link.as_ref().filter(|link| link.under_test == Some(true))?;
    pcie(gpu, link.generation?, link.lanes?, "")
}

/// `None` also when this GPU's uploads outran such a link.
fn pcie(gpu: &ProbedGpu, generation: u32, lanes: u32, place: &str) -> Option<ExpectedValue> {
    let upload = gpu.tests.value(PinnedUploadGbPerSecond).unwrap_or_default();
    let name = format!("PCIe {generation} x{lanes}{place}");
    expected(name, rates::pcie_gb_per_second(generation, lanes)?)
        .filter(|link| upload < link.value * MOST_OF_LINK)
}

/// The slowest link up to the host. Bridges count at their maximum, so that a degraded one shows.
fn path_to_host(evidence: &Evidence, gpu: &ProbedGpu) -> Option<ExpectedValue> {
    let bridges = topology::bridges_above(evidence, gpu.address).into_iter().skip(1);
    let hops = bridges.filter(|_| !evidence.in_virtual_machine()).filter_map(|bridge| {
        let link = bridge.link.as_ref()?;
        pcie(gpu, link.max_generation?, link.max_lanes?, " above its switch")
    });
    Some(hops.fold(link(evidence, gpu)?, slower))
}

fn slower(a: ExpectedValue, b: ExpectedValue) -> ExpectedValue {
    if b.value < a.value { b } else { a }
}

fn memory_peak(gpu: &ProbedGpu) -> Option<ExpectedValue> {
    let (mhz, bits) = gpu.hardware.memory_clock_mhz.zip(gpu.hardware.memory_bus_bits)?;
    expected(format!("{bits} bits at {mhz} MHz"), 2.0 * f64::from(mhz) * f64::from(bits) / 8e3)
}

fn arithmetic_peak(gpu: &ProbedGpu, slower_by: Option<u32>) -> Option<ExpectedValue> {
    let hardware = &gpu.hardware;
    let (count, mhz) = hardware.multiprocessors.zip(hardware.clock_mhz)?;
    let lanes = rates::fp32_lanes(hardware.compute_capability?)? / f64::from(slower_by?);
    let tflops = 2.0 * lanes * f64::from(count) * f64::from(mhz) / 1e6;
    expected(format!("{count} SMs at {mhz} MHz"), tflops)
}

/// A GPU that is shared, partitioned or integrated has no speed that it must reach.
fn is_judged(gpu: &ProbedGpu) -> bool {
    gpu.busy.is_none() && !gpu.partial && !gpu.hardware.integrated && gpu.index.is_some()
}

fn of_gpu(evidence: &Evidence, probe: &Probe, gpu: &ProbedGpu, metric: Metric) -> Option<Reading> {
    let value = gpu.tests.value(metric).filter(|_| is_judged(gpu))?;
    let link_limits = if evidence.in_virtual_machine() { GUEST_LINK } else { LINK };
    let pinned = |metric| expected("pinned", gpu.tests.value(metric)?);
    let (reference, limits) = match metric {
        LaunchMicroseconds => return Some(latency(value, f64::MAX)),
        PinnedUploadGbPerSecond | PinnedDownloadGbPerSecond => {
            (path_to_host(evidence, gpu), link_limits)
        }
        PageableUploadGbPerSecond => (pinned(PinnedUploadGbPerSecond), PAGEABLE),
        PageableDownloadGbPerSecond => (pinned(PinnedDownloadGbPerSecond), PAGEABLE),
        MemoryGbPerSecond => (memory_peak(gpu), MEMORY),
        Fp32Tflops => (arithmetic_peak(gpu, Some(1)), FP32),
        Fp64Tflops => (arithmetic_peak(gpu, gpu.hardware.fp64_ratio), FP64),
        _ => return None,
    };
    // One name can stand for cards with different memory.
    let is_sibling = |other: &&ProbedGpu| {
        other.cuda_index != gpu.cuda_index
            && is_judged(other)
            && (&other.name, other.hardware.memory_bus_bits)
                == (&gpu.name, gpu.hardware.memory_bus_bits)
    };
    let siblings =
        probe.gpus.iter().filter(is_sibling).filter_map(|other| other.tests.value(metric));
    Some(limits.grade(value, reference, upper_median(siblings)))
}

fn has_slow_link(gpu: &ProbedGpu) -> bool {
    let metrics = [PinnedUploadGbPerSecond, PinnedDownloadGbPerSecond];
    let mut results = metrics.iter().filter_map(|metric| gpu.tests.readings.get(metric));
    results.any(|result| result.grade == Some(Grade::Slow))
}

fn of_pair(
    evidence: &Evidence,
    probe: &Probe,
    pair: &ProbedPair,
    direct: bool,
    metric: Metric,
) -> Option<Reading> {
    let value = if direct { &pair.direct } else { &pair.staged }.value(metric)?;
    let [from, to] = probe.gpus_of(pair).filter(|ends| ends.iter().all(|gpu| is_judged(gpu)))?;
    if metric == PeerMicroseconds {
        // A staged copy is two copies and a wait between them.
        let staged = Reading { value, ..latency(value / 3.0, f64::MAX) };
        return Some(if direct { latency(value, SLOW_MICROSECONDS) } else { staged });
    }
    if metric != PeerGbPerSecond {
        return None;
    }
    let down = from.tests.value(PinnedDownloadGbPerSecond)?;
    let up = to.tests.value(PinnedUploadGbPerSecond)?;
    let to_host = expected("the slower link to the host", down.min(up));
    if !direct {
        return Some(STAGED.grade(value, to_host, None));
    }
    let is_sibling = |other: &&ProbedPair| {
        let names =
            |pair| probe.gpus_of(pair).map(|ends| ends.map(|gpu| (&gpu.name, is_judged(gpu))));
        !std::ptr::eq(*other, pair)
            && (other.route.path, other.route.nvlinks, names(other))
                == (pair.route.path, pair.route.nvlinks, names(pair))
    };
    let rate = |results: &TestResults| results.value(PeerGbPerSecond);
    let siblings =
        upper_median(probe.pairs.iter().filter(is_sibling).filter_map(|other| rate(&other.direct)));
    let slower_of = |way: fn(&Evidence, &ProbedGpu) -> Option<ExpectedValue>| {
        Some(slower(way(evidence, from)?, way(evidence, to)?))
    };
    let are_links_fine = !has_slow_link(from) && !has_slow_link(to);
    let mut result = match (pair.route.path, pair.route.nvlinks) {
        (PathKind::Nvlink, Some(count)) => {
            let each = from.hardware.compute_capability.and_then(rates::nvlink_gb_per_second);
            let links = each
                .and_then(|each| expected(words::count(count, "NVLink"), each * f64::from(count)));
            PEER.grade(value, links, siblings)
        }
        (PathKind::Switch, _) if are_links_fine => PEER.grade(value, slower_of(link), siblings),
        (PathKind::HostBridge | PathKind::AcrossSockets, _) if are_links_fine => {
            PEER_THROUGH_CPU.grade(value, slower_of(path_to_host), siblings)
        }
        // One GPU's slow link explains a slow pair, and pairs on unknown paths need not be alike.
        // So these are held only to the slower link's rate.
        _ => PEER_THROUGH_CPU.grade(value, to_host.clone(), None),
    };
    let floor =
        FLOOR_GB_PER_SECOND.min(to_host.map_or(0.0, |link| link.value * SLOW_SHARE_OF_STAGED));
    let share = rate(&pair.staged).map_or(1.0, |staged| value / staged);
    let passes_cpu = !matches!(pair.route.path, PathKind::Nvlink | PathKind::Switch);
    let slow_share = if passes_cpu { SLOW_SHARE_THROUGH_CPU } else { SLOW_SHARE_OF_STAGED };
    if value < floor || share < slow_share {
        result.grade = Some(Grade::Slow);
    } else if share < SLOW_SHARE_OF_STAGED {
        result.grade = result.grade.max(Some(Grade::Weak));
    }
    Some(result)
}
