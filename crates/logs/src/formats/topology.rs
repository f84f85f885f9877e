//! `nvidia-smi topo -m`, `topo -p2p` and `nvlink -s`.

use gpuwhy_evidence::{Gpu, NvLinks, PeerAccess, PeerPath};

use super::leading_number;
use crate::sink::Sink;
use crate::span::Span;

pub(crate) const ALL_INACTIVE: &str = "all links are inActive";
const PATHS: [&str; 7] = ["X", "PIX", "PXB", "PHB", "NODE", "SYS", "SOC"];
/// The cells of `topo -p2p`. NS is "not supported": by the chipset (C), GPU (G) or topology (T).
const STATUSES: [&str; 5] = ["OK", "CNS", "GNS", "TNS", "NS"];

fn is_cell(word: &str) -> bool {
    let is_nvlink = word.strip_prefix("NV").is_some_and(|links| links.parse::<u8>().is_ok());
    is_nvlink || PATHS.contains(&word) || STATUSES.contains(&word) || word == "U"
}

pub(crate) fn matrix(_: &str, span: Span, sink: &mut Sink) -> Option<()> {
    // A row ends with affinities and the next may start with a prefix, but both are short.
    const MAX_WORDS_BETWEEN_ROWS: usize = 16;
    let mut words = span.text_and_after().split_ascii_whitespace().peekable();
    let mut rows: Vec<Vec<&str>> = Vec::new();
    loop {
        let label = format!("GPU{}", rows.len());
        if !words.by_ref().take(MAX_WORDS_BETWEEN_ROWS).any(|word| word == label) {
            break;
        }
        let cells: Vec<&str> = std::iter::from_fn(|| words.next_if(|word| is_cell(word))).collect();
        if cells.get(rows.len()) != Some(&"X") {
            break;
        }
        rows.push(cells);
    }
    for (from, cells) in (0..).zip(&rows) {
        let evidence = sink.evidence_from("nvidia-smi topo");
        evidence.add_gpu(Gpu { index: Some(from), quote: span.location(), ..Gpu::default() });
        for (to, cell) in (0..).zip(cells).take(rows.len()).filter(|(to, _)| *to != from) {
            if STATUSES.contains(cell) {
                let quote = span.quote_as(format!("peer status of GPU{from} and GPU{to}: {cell}"));
                evidence.add_access(PeerAccess { from, to, possible: *cell == "OK", quote });
            } else if from < to && *cell != "U" {
                evidence.add_path(PeerPath { from, to, path: (*cell).to_owned() });
            }
        }
    }
    Some(())
}

pub(crate) fn nvlinks(phrase: &str, span: Span, sink: &mut Sink) -> Option<()> {
    let (heading, _) = span.before().rsplit_once("(UUID:")?;
    // In `GPU 0: NAME (UUID:`, the name itself may end in "GPU".
    let index = leading_number(heading.rsplit_once("GPU ")?.1.trim_start())
        .or_else(|| heading.rsplit("GPU ").find_map(leading_number))?;
    let (mut active, mut inactive) = (0, 0);
    if phrase == ALL_INACTIVE {
        inactive = 1;
    } else {
        for line in span.text_and_after().lines().take_while(|line| line.contains("Link ")) {
            active += u32::from(line.ends_with("GB/s"));
            inactive += u32::from(line.contains("inactive") || line.ends_with(':'));
        }
    }
    if active + inactive == 0 {
        return None;
    }
    let quote = span.quote_as(format!("GPU {index}: {active} NVLinks active"));
    sink.add_format("nvidia-smi nvlink");
    let nvlinks = Some(NvLinks { active, inactive, quote: quote.clone() });
    sink.evidence.add_gpu(Gpu { index: Some(index), nvlinks, quote, ..Gpu::default() });
    Some(())
}
