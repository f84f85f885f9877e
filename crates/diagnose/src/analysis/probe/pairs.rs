//! Joins the pairs that a test faulted to what they have in common.

use gpuwhy_evidence::{
    Evidence, Grade, Metric, PathKind, PciDevice, Probe, ProbedGpu, ProbedPair, Quote, Risk, Trial,
};

use super::{routes, wording};
use crate::analysis::environment;
use crate::finding::{Confidence, Draft, Severity};
use crate::knowledge::sources;
use crate::words;

/// One direction of a pair, tested in one way.
#[derive(Clone, Copy)]
pub(crate) struct Tested<'a> {
    pub pair: &'a ProbedPair,
    pub ends: [&'a ProbedGpu; 2],
    pub trial: &'a Trial,
    pub is_direct: bool,
}

pub(crate) fn tested(evidence: &Evidence) -> impl Iterator<Item = Tested<'_>> {
    let both_ways = evidence.probe.iter().flat_map(|probe| {
        let pairs = probe.pairs.iter().filter_map(|pair| Some((pair, probe.ends(pair)?)));
        pairs.flat_map(|(pair, ends)| {
            [(&pair.direct, true), (&pair.staged, false)].map(|(trial, is_direct)| Tested {
                pair,
                ends,
                trial,
                is_direct,
            })
        })
    });
    both_ways.filter(|own| own.trial.verified_bytes > 0 || own.trial.failure.is_some())
}

impl Tested<'_> {
    /// The same for both directions.
    pub(crate) fn name(&self) -> String {
        let mut ends = self.ends;
        ends.sort_by_key(|gpu| (gpu.index, gpu.cuda_index));
        format!("{} and {}", ends[0].label(), ends[1].label())
    }

    pub(crate) fn direction(&self) -> String {
        format!("{} to {}", self.ends[0].label(), self.ends[1].label())
    }

    pub(crate) fn quote(&self, text: &str) -> Quote {
        Quote::new(Probe::SOURCE, format!("{}: {text}", self.direction()))
    }

    pub(crate) fn has(&self, grade: Grade) -> bool {
        self.trial.figures.values().any(|figure| figure.grade == Some(grade))
    }

    /// Its rate, as a share of the same pair's through the host.
    pub(crate) fn share_of_staged(&self) -> Option<f64> {
        let rate = |trial: &Trial| trial.value(Metric::PeerGbPerSecond);
        Some(rate(self.trial)? / rate(&self.pair.staged)?)
    }

    pub(crate) fn is_faulty(&self) -> bool {
        self.has(Grade::Slow) || !self.trial.is_sound()
    }

    fn is_direct_over_pcie(&self) -> bool {
        self.is_direct && self.pair.route.path != PathKind::Nvlink
    }

    /// Without a shared switch, the traffic would pass the CPU with ACS off too.
    pub(crate) fn redirecting<'a>(&self, evidence: &'a Evidence) -> Vec<&'a PciDevice> {
        let is_affected = self.is_direct && self.pair.route.path == PathKind::Switch;
        if is_affected {
            routes::redirecting(evidence, self.ends[0], self.ends[1])
        } else {
            Vec::new()
        }
    }

    pub(crate) fn is_translated(&self, evidence: &Evidence) -> bool {
        self.is_direct_over_pcie()
            && !evidence.in_virtual_machine()
            && self.ends.iter().any(|gpu| routes::is_translated(evidence, gpu))
    }
}

/// Whether direct traffic over PCIe was tried, and did well everywhere.
pub(crate) fn pcie_did_well(evidence: &Evidence) -> bool {
    let mut tried = tested(evidence).filter(Tested::is_direct_over_pcie).peekable();
    tried.peek().is_some() && tried.all(|own| !own.is_faulty())
}

/// The GPU that every faulty pair has, when it fails with several partners and they do not fail
/// with each other.
pub(crate) fn common_gpu<'a>(evidence: &Evidence, faulty: &[Tested<'a>]) -> Option<&'a ProbedGpu> {
    let first = faulty.first()?;
    let has =
        |own: &Tested, gpu: &ProbedGpu| own.ends.iter().any(|end| end.cuda_index == gpu.cuda_index);
    let gpu = first.ends.into_iter().find(|gpu| faulty.iter().all(|own| has(own, gpu)))?;
    let several = words::distinct(faulty.iter().map(Tested::name)).len() > 1;
    let does_well_without = |own: Tested| {
        let is_alike = |bad: &Tested| {
            (bad.is_direct, bad.pair.route.path) == (own.is_direct, own.pair.route.path)
        };
        !has(&own, gpu) && !own.is_faulty() && faulty.iter().any(is_alike)
    };
    (several && tested(evidence).any(does_well_without)).then_some(gpu)
}

/// A slow path that still beats the host's is better than none.
fn workaround(faulty: &[Tested]) -> &'static str {
    let is_worse = |own: &Tested| {
        !own.trial.is_sound()
            || own.share_of_staged().is_none_or(|share| share < 1.0)
            || own.trial.value(Metric::PeerMicroseconds)
                > own.pair.staged.value(Metric::PeerMicroseconds)
    };
    match faulty.iter().any(is_worse) {
        true => {
            "Until it is fixed, have NCCL copy through the host's memory instead:\n$ export NCCL_P2P_DISABLE=1"
        }
        false => "",
    }
}

/// A clause for the summary, and the remedy.
fn cause(evidence: &Evidence, faulty: &[Tested]) -> (String, String) {
    let mut bridges: Vec<_> = faulty
        .iter()
        .flat_map(|own| own.redirecting(evidence))
        .filter_map(|bridge| bridge.address)
        .collect();
    bridges.sort();
    let avoid = workaround(faulty);
    let over_pcie = faulty.iter().all(Tested::is_direct_over_pcie);
    let paths = words::list(faulty.iter().map(|own| wording::path(own.pair.route.path)));
    if !bridges.is_empty() {
        let is_all = faulty.iter().all(|own| !own.redirecting(evidence).is_empty());
        let whose = if is_all { "that traffic" } else { "the traffic within a switch" };
        let clause = format!("ACS redirects {whose} at {}", words::list(bridges));
        (
            clause,
            format!("Turn the redirection off, as the finding acs-redirects-p2p says. {avoid}"),
        )
    } else if let Some(gpu) = common_gpu(evidence, faulty) {
        let clause = format!(
            "every such pair has {}, and others on the same kind of path do well, so suspect that GPU or its slot",
            gpu.label()
        );
        (
            clause,
            format!(
                "Keep jobs off {}. Reseat it, or swap it with another GPU: a fault that moves with it is the card's, and one that stays is the slot's.",
                gpu.label()
            ),
        )
    } else if faulty.iter().any(|own| own.is_translated(evidence)) {
        let clause = "the IOMMU translates that traffic".to_owned();
        (clause, format!("Stop the translation, as the finding iommu-translates-p2p says. {avoid}"))
    } else if evidence.in_virtual_machine() && over_pcie {
        let clause = "this is a virtual machine, whose host routes that traffic".to_owned();
        (
            clause,
            format!(
                "Leave ACS and the IOMMU alone: the host needs both to pass GPUs through. Send this report to the provider, or choose a machine with NVLink. {avoid}"
            ),
        )
    } else {
        let unread = faulty
            .iter()
            .any(|own| own.is_direct && own.pair.route.risk == Some(Risk::AcsUnreadable));
        let advice = if !faulty.iter().any(|own| own.is_direct) {
            return ("that traffic passes only the host's memory".to_owned(), "Test the host's memory, and look for PCIe errors in the kernel log.\n$ sudo dmesg | gpuwhy explain -".to_owned());
        } else if unread {
            "PCIe access control (ACS) is the usual cause, and only root can see it.\n$ sudo \"$(command -v gpuwhy)\" probe\n"
        } else if !over_pcie {
            "Look for Xid 74 and SXids in the kernel log, and reboot. If it stays, tell the machine's vendor. "
        } else if evidence.gpus.iter().any(|gpu| environment::is_geforce(evidence, gpu)) {
            "Some drivers offer peer access on GeForce cards where it does not work; try the newest. "
        } else {
            "Give a job GPUs whose pairs did well, and ask the machine's vendor for newer firmware. "
        };
        (
            format!("each GPU passes its own tests, so suspect the path {paths}"),
            format!("{advice}{avoid}"),
        )
    }
}

/// `summary` describes the worst of the pairs.
pub(crate) fn finding(
    evidence: &Evidence,
    faulty: &[Tested],
    (severity, confidence): (Severity, Confidence),
    summary: String,
) -> Draft {
    let names = words::distinct(faulty.iter().map(Tested::name));
    let others = match names.len() {
        ..=1 => String::new(),
        all => format!(". In all, {all} pairs are affected"),
    };
    let (clause, fix) = cause(evidence, faulty);
    Draft::new(severity, confidence, format!("{summary}{others}: {clause}"))
        .subjects(names)
        .fix(fix.trim_end())
        .cite(sources::NCCL_TROUBLESHOOTING)
        .cite(sources::MULTI_GPU)
}
