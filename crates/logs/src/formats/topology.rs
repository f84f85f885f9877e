//! `nvidia-smi topo -m`, `topo -p2p` and `nvlink -s`.

use gpuwhy_evidence::{Gpu, NvLinks, PeerAccess, PeerPath};

use super::leading_number;
use crate::sink::Sink;
use crate::spot::Spot;

pub(crate) const NVLINK_ANCHORS: [&str; 2] = ["Link 0:", "all links are inActive"];
const PATHS: [&str; 7] = ["X", "PIX", "PXB", "PHB", "NODE", "SYS", "SOC"];
/// Of `topo -p2p`: fine, then not supported by the chipset, the GPU, the topology, or at all.
const STATUSES: [&str; 5] = ["OK", "CNS", "GNS", "TNS", "NS"];

fn is_cell(word: &str) -> bool {
    let is_nvlink = word.strip_prefix("NV").is_some_and(|links| links.parse::<u8>().is_ok());
    is_nvlink || PATHS.contains(&word) || STATUSES.contains(&word) || word == "U"
}

pub(crate) fn matrix(_: &str, spot: Spot, sink: &mut Sink) -> Option<()> {
    // A row ends with affinities and the next may start with a margin, but both are short.
    const MAX_WORDS_BETWEEN_ROWS: usize = 16;
    let mut words = spot.onward().split_ascii_whitespace().peekable();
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
        sink.recognised("nvidia-smi topo");
        sink.evidence.add_gpu(Gpu {
            index: Some(from),
            quote: spot.saying(String::new()),
            ..Gpu::default()
        });
        for (to, cell) in (0..).zip(cells).take(rows.len()).filter(|(to, _)| *to != from) {
            if STATUSES.contains(cell) {
                let quote = spot.saying(format!("peer status of GPU{from} and GPU{to}: {cell}"));
                sink.evidence.add_access(PeerAccess { from, to, possible: *cell == "OK", quote });
            } else if from < to && *cell != "U" {
                sink.evidence.add_path(PeerPath { from, to, path: (*cell).to_owned() });
            }
        }
    }
    Some(())
}

pub(crate) fn nvlinks(phrase: &str, spot: Spot, sink: &mut Sink) -> Option<()> {
    let (heading, _) = spot.before().rsplit_once("(UUID:")?;
    let index = leading_number(heading.rsplit_once("GPU ")?.1.trim_start()).or_else(|| {
        // The name itself may end in "GPU".
        heading.rsplit("GPU ").find_map(leading_number)
    })?;
    let (mut active, mut inactive) = (0, 0);
    if phrase == NVLINK_ANCHORS[1] {
        inactive = 1;
    } else {
        for line in spot.onward().lines().take_while(|line| line.contains("Link ")) {
            active += u32::from(line.ends_with("GB/s"));
            inactive += u32::from(line.contains("inactive") || line.ends_with(':'));
        }
    }
    (active + inactive > 0).then_some(())?;
    let quote = spot.saying(format!("GPU {index}: {active} NVLinks active"));
    sink.recognised("nvidia-smi nvlink");
    let nvlinks = Some(NvLinks { active, inactive, quote: quote.clone() });
    sink.evidence.add_gpu(Gpu { index: Some(index), nvlinks, quote, ..Gpu::default() });
    Some(())
}
