//! The results of p2pBandwidthLatencyTest, simpleP2P and nvbandwidth.

use std::sync::LazyLock;

use gpuwhy_evidence::{Gpu, Measure, Measurement, PeerAccess};
use regex::Regex;

use super::regex;
use crate::prefix::Margin;
use crate::sink::Sink;
use crate::spot::{Spot, head, tail};

const SAMPLE: &str = "p2pBandwidthLatencyTest";
/// Each matrix's title, and what its cells measure. Those of the first are 1 where access works.
const TITLES: [(&str, Option<Measure>); 10] = [
    ("P2P Connectivity Matrix", None),
    ("Unidirectional P2P=Disabled Bandwidth", Some(Measure::StagedGbPerSecond)),
    ("Unidirectional P2P=Enabled Bandwidth", Some(Measure::DirectGbPerSecond)),
    ("Bidirectional P2P=Disabled Bandwidth", Some(Measure::StagedBothWaysGbPerSecond)),
    ("Bidirectional P2P=Enabled Bandwidth", Some(Measure::DirectBothWaysGbPerSecond)),
    ("P2P=Enabled Latency", Some(Measure::DirectLatencyMicroseconds)),
    ("memcpy CE GPU(row) -> GPU(column) bandwidth", Some(Measure::DirectGbPerSecond)),
    ("memcpy CE GPU(row) <- GPU(column) bandwidth", Some(Measure::DirectGbPerSecond)),
    ("memcpy CE GPU(row) <-> GPU(column)", Some(Measure::DirectBothWaysGbPerSecond)),
    ("memcpy CE CPU(row) -> GPU(column) bandwidth", Some(Measure::UploadGbPerSecond)),
];
pub(crate) const ACCESS_ANCHORS: [&str; 2] = ["Access Peer Device=", "Peer access from"];

pub(crate) fn anchors() -> Vec<&'static str> {
    TITLES.iter().map(|(title, _)| *title).collect()
}

/// The cells as (row, column, value). They are read as a stream of words, so rows may be wrapped.
fn cells(spot: Spot) -> Vec<(u32, u32, f64)> {
    let is_cell = |word: &&str| *word == "N/A" || word.parse::<f64>().is_ok_and(f64::is_finite);
    let lines = spot.block_lines(Margin::new(spot.before_in_line()));
    let mut words = lines.flat_map(str::split_ascii_whitespace).peekable();
    // The corner's label, and the end of a wrapped title.
    for _ in 0..5 {
        words.next_if(|word| *word != "0");
    }
    let columns = (0..)
        .take_while(|column| words.next_if(|word| word.parse() == Ok(*column)).is_some())
        .count();
    let mut cells = Vec::new();
    for row in 0..columns as u32 + 8 {
        if words.next().and_then(|label| label.parse().ok()) != Some(row) {
            break;
        }
        let values = std::iter::from_fn(|| words.next_if(is_cell)).take(columns);
        cells.extend(
            (0..)
                .zip(values)
                .filter_map(|(column, value)| Some((row, column, value.parse().ok()?))),
        );
    }
    cells
}

pub(crate) fn matrix(phrase: &str, spot: Spot, sink: &mut Sink) -> Option<()> {
    let (title, measure) = *TITLES.iter().find(|(title, _)| *title == phrase)?;
    let format = if title.starts_with("memcpy") { "nvbandwidth" } else { SAMPLE };
    // The first matrix of a kind is kept; nvbandwidth reuses titles for tests under contention.
    sink.is_new(title).then_some(())?;
    for (from, to, value) in cells(spot) {
        sink.recognised(format);
        if measure != Some(Measure::UploadGbPerSecond) {
            sink.evidence.add_gpu(Gpu {
                index: Some(from),
                quote: spot.saying(String::new()),
                ..Gpu::default()
            });
            if from == to {
                continue;
            }
        }
        let quote = spot.saying(format!("{title}, row {from}, column {to}: {value}"));
        match measure {
            Some(measure) => {
                sink.evidence.add_measurement(Measurement { measure, from, to, value, quote })
            }
            None => {
                sink.evidence.add_access(PeerAccess { from, to, possible: value != 0.0, quote })
            }
        }
    }
    Some(())
}

pub(crate) fn access(phrase: &str, spot: Spot, sink: &mut Sink) -> Option<()> {
    static DEVICES: LazyLock<Regex> = LazyLock::new(|| regex(r"Device=(\d+) (CAN|CANNOT)\s$"));
    static NAMED: LazyLock<Regex> =
        LazyLock::new(|| regex(r"^\s([^>]+?)\s\(GPU(\d+)\)\s->\s[^>]+?\(GPU(\d+)\)\s:\s(Yes|No)"));
    let (from, to, possible);
    if phrase == ACCESS_ANCHORS[0] {
        let found = DEVICES.captures(tail(spot.before(), 40))?;
        (from, to, possible) =
            (found[1].parse().ok()?, super::leading_number(spot.after())?, &found[2] == "CAN");
        sink.recognised(SAMPLE);
    } else {
        let found = NAMED.captures(head(spot.after(), 200))?;
        (from, to, possible) = (found[2].parse().ok()?, found[3].parse().ok()?, &found[4] == "Yes");
        let name = Some(found[1].replace('\n', " "));
        sink.recognised("simpleP2P");
        sink.evidence.add_gpu(Gpu {
            name,
            index: Some(from),
            quote: spot.quote(),
            ..Gpu::default()
        });
        sink.evidence.add_gpu(Gpu { index: Some(to), quote: spot.quote(), ..Gpu::default() });
    }
    sink.evidence.add_access(PeerAccess { from, to, possible, quote: spot.quote() });
    Some(())
}

/// simpleP2P's one figure: `... between GPU0 and GPU1: 24.21GB/s`.
pub(crate) fn simple_copy(_: &str, spot: Spot, sink: &mut Sink) -> Option<()> {
    static COPY: LazyLock<Regex> =
        LazyLock::new(|| regex(r"^(\d+)\sand\sGPU(\d+):\s(\d+\.\d+)\s?GB/s"));
    let found = COPY.captures(head(spot.after(), 60))?;
    sink.recognised("simpleP2P");
    sink.evidence.add_measurement(Measurement {
        measure: Measure::DirectGbPerSecond,
        from: found[1].parse().ok()?,
        to: found[2].parse().ok()?,
        value: found[3].parse().ok()?,
        quote: spot.quote(),
    });
    Some(())
}
