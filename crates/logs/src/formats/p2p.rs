//! The results of the peer-to-peer benchmarks p2pBandwidthLatencyTest, simpleP2P and nvbandwidth.

use std::sync::LazyLock;

use gpuwhy_evidence::{Gpu, Measure, Measurement, PeerAccess};
use regex::Regex;

use super::regex;
use crate::prefix::LinePrefix;
use crate::sink::Sink;
use crate::span::{Span, head, tail};

const SAMPLE: &str = "p2pBandwidthLatencyTest";
/// Each matrix's title, and what its cells measure. The first has 1 where peer access works.
pub(crate) const TITLES: [(&str, Option<Measure>); 10] = [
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

/// The cells as (row, column, value). They are read as a stream of words, so rows may be wrapped.
fn cells(span: Span) -> Vec<(u32, u32, f64)> {
    let is_cell = |word: &&str| *word == "N/A" || word.parse::<f64>().is_ok_and(f64::is_finite);
    let prefix = LinePrefix::new(span.before_in_line());
    let lines = span.following_lines().map(|line| prefix.strip(line));
    let mut words = lines.flat_map(str::split_ascii_whitespace).peekable();
    // Skip the corner's label and the end of a wrapped title, up to the heading of column 0.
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
        let cell = |(column, value): (u32, &str)| Some((row, column, value.parse().ok()?));
        cells.extend((0..).zip(values).filter_map(cell));
    }
    cells
}

pub(crate) fn matrix(phrase: &str, span: Span, sink: &mut Sink) -> Option<()> {
    let (title, measure) = *TITLES.iter().find(|(title, _)| *title == phrase)?;
    let format = if title.starts_with("memcpy") { "nvbandwidth" } else { SAMPLE };
    // The first matrix of a kind is kept; nvbandwidth reuses titles for tests under contention.
    if !sink.is_new(title) {
        return None;
    }
    for (from, to, value) in cells(span) {
        let evidence = sink.evidence_from(format);
        // In the matrix of uploads, a row is a CPU node.
        if measure != Some(Measure::UploadGbPerSecond) {
            evidence.add_gpu(Gpu { index: Some(from), quote: span.location(), ..Gpu::default() });
            if from == to {
                continue;
            }
        }
        let quote = span.quote_as(format!("{title}, row {from}, column {to}: {value}"));
        if let Some(measure) = measure {
            evidence.add_measurement(Measurement { measure, from, to, value, quote });
        } else {
            evidence.add_access(PeerAccess { from, to, possible: value != 0.0, quote });
        }
    }
    Some(())
}

/// `Device=0 CAN Access Peer Device=1`.
pub(crate) fn access(_: &str, span: Span, sink: &mut Sink) -> Option<()> {
    static DEVICE: LazyLock<Regex> = LazyLock::new(|| regex(r"Device=(\d+) (CAN|CANNOT)\s$"));
    let found = DEVICE.captures(tail(span.before(), 40))?;
    let (from, to) = (found[1].parse().ok()?, super::leading_number(span.after())?);
    let access = PeerAccess { from, to, possible: &found[2] == "CAN", quote: span.quote() };
    sink.evidence_from(SAMPLE).add_access(access);
    Some(())
}

/// `Peer access from Tesla T4 (GPU0) -> Tesla T4 (GPU1) : Yes`.
pub(crate) fn simple_p2p_access(_: &str, span: Span, sink: &mut Sink) -> Option<()> {
    static PAIR: LazyLock<Regex> =
        LazyLock::new(|| regex(r"^\s([^>]+?)\s\(GPU(\d+)\)\s->\s[^>]+?\(GPU(\d+)\)\s:\s(Yes|No)"));
    let found = PAIR.captures(head(span.after(), 200))?;
    let (from, to) = (found[2].parse().ok()?, found[3].parse().ok()?);
    let (name, evidence) = (Some(found[1].replace('\n', " ")), sink.evidence_from("simpleP2P"));
    evidence.add_gpu(Gpu { name, index: Some(from), quote: span.quote(), ..Gpu::default() });
    evidence.add_gpu(Gpu { index: Some(to), quote: span.quote(), ..Gpu::default() });
    evidence.add_access(PeerAccess { from, to, possible: &found[4] == "Yes", quote: span.quote() });
    Some(())
}

/// simpleP2P's bandwidth: `... between GPU0 and GPU1: 24.21GB/s`.
pub(crate) fn simple_p2p_copy(_: &str, span: Span, sink: &mut Sink) -> Option<()> {
    static COPY: LazyLock<Regex> =
        LazyLock::new(|| regex(r"^(\d+)\sand\sGPU(\d+):\s(\d+\.\d+)\s?GB/s"));
    let found = COPY.captures(head(span.after(), 60))?;
    sink.evidence_from("simpleP2P").add_measurement(Measurement {
        measure: Measure::DirectGbPerSecond,
        from: found[1].parse().ok()?,
        to: found[2].parse().ok()?,
        value: found[3].parse().ok()?,
        quote: span.quote(),
    });
    Some(())
}
