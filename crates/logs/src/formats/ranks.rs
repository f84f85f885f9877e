//! The list with which nccl-tests opens: `Rank 0 Group 0 Pid 4242 on node1 device 0 [0x1a] NAME`.

use std::sync::LazyLock;

use gpuwhy_evidence::Rank;
use regex::Regex;

use super::{Parser, regex};
use crate::sink::Sink;
use crate::spot::{Spot, head, tail};

static RANK: LazyLock<Regex> = LazyLock::new(|| regex(r"Rank\s(\d+)\s(?:Group\s\d+\s)?$"));
static PLACE: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^\s(\d+)\son\s([^ \n]+)\sdevice\s(\d+)\s\[([0-9a-fx:]+)\]"));

#[derive(Default)]
pub(crate) struct Ranks {
    run: u32,
}

impl Ranks {
    fn rank(&self, spot: Spot) -> Option<Rank> {
        (spot.text() == "Pid").then_some(())?;
        let place = PLACE.captures(head(spot.after(), 160))?;
        Some(Rank {
            rank: RANK.captures(tail(spot.before(), 40))?[1].parse().ok()?,
            pid: place[1].parse().ok()?,
            host: place[2].to_owned(),
            ordinal: place[3].parse().ok()?,
            device: place[4].to_owned(),
            run: self.run,
            quote: spot.quote(),
        })
    }
}

impl Parser for Ranks {
    fn anchors(&self) -> Vec<&'static str> {
        vec!["Pid", "Avg bus bandwidth", "Test NCCL failure", "mpirun"]
    }

    fn anchor(&mut self, phrase: &'static str, spot: Spot, sink: &mut Sink) -> bool {
        if phrase != "Pid" {
            self.run = self.run.wrapping_add(1);
        } else if let Some(rank) = self.rank(spot) {
            sink.recognised("nccl-tests");
            sink.evidence.add_rank(rank);
        }
        false
    }
}
