//! The results of `probe` in words.

use gpuwhy_evidence::{Grade, Metric, PathKind, Reading, WrongData};

use crate::analysis::Unit;
use crate::words;

pub const fn name(metric: Metric) -> &'static str {
    match metric {
        Metric::LaunchMicroseconds => "launch latency",
        Metric::PinnedUploadGbPerSecond => "pinned upload",
        Metric::PinnedDownloadGbPerSecond => "pinned download",
        Metric::PageableUploadGbPerSecond => "pageable upload",
        Metric::PageableDownloadGbPerSecond => "pageable download",
        Metric::MemoryGbPerSecond => "memory bandwidth",
        Metric::Fp32Tflops => "FP32",
        Metric::Fp64Tflops => "FP64",
        Metric::PeerGbPerSecond => "bandwidth",
        Metric::PeerMicroseconds => "latency",
        Metric::Unknown => "a metric",
    }
}

pub(crate) const fn unit(metric: Metric) -> Unit {
    match metric {
        Metric::LaunchMicroseconds | Metric::PeerMicroseconds => Unit::Microseconds,
        Metric::Fp32Tflops | Metric::Fp64Tflops => Unit::Tflops,
        Metric::Unknown => Unit::Unknown,
        _ => Unit::GbPerSecond,
    }
}

pub fn number(value: f64) -> String {
    match value {
        ..0.095 => format!("{value:.3}"),
        ..0.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}

/// `3`, or `3 to 5`.
pub fn range(values: impl IntoIterator<Item = f64>, show: impl Fn(f64) -> String) -> String {
    let (least, most) =
        values.into_iter().fold((f64::MAX, f64::MIN), |(a, b), value| (a.min(value), b.max(value)));
    words::distinct([show(least), show(most)]).join(" to ")
}

/// `41.0 GB/s, 65% of PCIe 5 x16`, for results with the same expected value.
pub fn readings(metric: Metric, readings: &[&Reading]) -> String {
    let unit = words::optional(" ", Some(unit(metric).symbol()), "");
    let mut text = range(readings.iter().map(|result| result.value), number) + &unit;
    if let Some(reference) = readings.first().and_then(|result| result.reference.as_ref()) {
        let share =
            |result: &&Reading| Some(100.0 * result.value / result.reference.as_ref()?.value);
        let shares = range(readings.iter().filter_map(share), |share| format!("{share:.0}"));
        text += &format!(", {shares}% of {}", reference.name);
    }
    let trails_siblings = |result: &&&Reading| {
        result.grade == Some(Grade::Slow) && result.siblings > Some(1.25 * result.value)
    };
    if let Some(usual) = readings.iter().find(trails_siblings).and_then(|result| result.siblings) {
        text += &format!(", where others of its kind reach {}{unit}", number(usual));
    }
    text
}

/// `pinned upload 41.0 GB/s, 65% of PCIe 5 x16`.
pub(crate) fn named(metric: Metric, result: &Reading) -> String {
    format!("{} {}", name(metric), readings(metric, &[result]))
}

pub fn grade(grade: Option<Grade>) -> &'static str {
    match grade {
        Some(Grade::Normal) => "normal",
        Some(Grade::Weak) => "weak",
        Some(Grade::Slow) => "slow",
        Some(Grade::Unknown) | None => "not judged",
    }
}

pub fn wrong(data: &WrongData) -> String {
    format!("{} of {} wrong in {}", data.wrong_words, words::count(data.words, "value"), data.step)
}

pub fn path(path: PathKind) -> &'static str {
    match path {
        PathKind::Nvlink => "over NVLink",
        PathKind::Switch => "through a PCIe switch",
        PathKind::HostBridge => "through the host bridge",
        PathKind::AcrossSockets => "across sockets",
        PathKind::Unknown => "on an unknown path",
    }
}
