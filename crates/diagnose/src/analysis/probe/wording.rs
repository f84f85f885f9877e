//! Figures in words.

use gpuwhy_evidence::{Figure, Grade, Metric, PathKind, WrongData};

use crate::words;

pub fn name(metric: Metric) -> &'static str {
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
        Metric::Unknown => "a figure",
    }
}

fn unit(metric: Metric) -> &'static str {
    match metric {
        Metric::LaunchMicroseconds | Metric::PeerMicroseconds => " µs",
        Metric::Fp32Tflops | Metric::Fp64Tflops => " TFLOPS",
        Metric::Unknown => "",
        _ => " GB/s",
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
        values.into_iter().fold((f64::MAX, f64::MIN), |(a, b), own| (a.min(own), b.max(own)));
    words::distinct([show(least), show(most)]).join(" to ")
}

/// `41.0 GB/s, 65% of PCIe 5 x16`, for figures with the same yardstick.
pub fn figures(metric: Metric, figures: &[&Figure]) -> String {
    let mut text = range(figures.iter().map(|own| own.value), number) + unit(metric);
    if let Some(reference) = figures.first().and_then(|own| own.reference.as_ref()) {
        let shares = figures
            .iter()
            .filter_map(|own| Some(100.0 * own.value / own.reference.as_ref()?.value));
        text +=
            &format!(", {}% of {}", range(shares, |share| format!("{share:.0}")), reference.name);
    }
    let outrun =
        |own: &&&Figure| own.grade == Some(Grade::Slow) && own.siblings > Some(1.25 * own.value);
    if let Some(usual) = figures.iter().find(outrun).and_then(|own| own.siblings) {
        text += &format!(", where others of its kind reach {}{}", number(usual), unit(metric));
    }
    text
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
