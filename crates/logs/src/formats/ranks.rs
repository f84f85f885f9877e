//! The list of ranks that nccl-tests prints:
//! `Rank 0 Group 0 Pid 4242 on node1 device 0 [0x1a] NAME`.

use std::sync::LazyLock;

use gpuwhy_evidence::Rank;
use regex::Regex;

use super::{BlockParser, regex};
use crate::sink::Sink;
use crate::span::{Span, head, tail};

/// All but the first mark the start or the end of a run.
pub(crate) const ANCHORS: &[&str] = &["Pid", "Avg bus bandwidth", "Test NCCL failure", "mpirun"];

static RANK: LazyLock<Regex> = LazyLock::new(|| regex(r"Rank\s(\d+)\s(?:Group\s\d+\s)?$"));
static DEVICE: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^\s(\d+)\son\s([^ \n]+)\sdevice\s(\d+)\s\[([0-9a-fx:]+)\]"));

#[derive(Default)]
pub(crate) struct Ranks {
    run: u32,
}

impl Ranks {
    fn rank(&self, span: Span) -> Option<Rank> {
        let device = DEVICE.captures(head(span.after(), 160))?;
        Some(Rank {
            rank: RANK.captures(tail(span.before(), 40))?[1].parse().ok()?,
            pid: device[1].parse().ok()?,
            host: device[2].to_owned(),
            ordinal: device[3].parse().ok()?,
            device: device[4].to_owned(),
            run: self.run,
            quote: span.quote(),
        })
    }
}

impl BlockParser for Ranks {
    fn on_anchor(&mut self, phrase: &'static str, span: Span, sink: &mut Sink) -> bool {
        if phrase != "Pid" {
            self.run = self.run.wrapping_add(1);
        } else if span.text() == "Pid"
            && let Some(rank) = self.rank(span)
        {
            sink.evidence_from("nccl-tests").add_rank(rank);
        }
        false
    }
}
