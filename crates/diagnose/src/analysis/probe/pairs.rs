//! Finds what the GPU pairs that failed a test of `probe` have in common, and words the finding.

use gpuwhy_evidence::{
    Evidence, Grade, Metric, PathKind, PciDevice, Probe, ProbedGpu, ProbedPair, Quote, Risk,
    TestResults,
};
use itertools::Itertools;

use super::{routes, wording};
use crate::analysis::environment;
use crate::finding::Draft;
use crate::knowledge::sources;
use crate::words;

/// One direction between two GPUs, copied either directly or staged through host memory.
#[derive(Clone, Copy)]
pub(crate) struct PairTest<'a> {
    pub pair: &'a ProbedPair,
    pub ends: [&'a ProbedGpu; 2],
    pub results: &'a TestResults,
    pub is_direct: bool,
}

pub(crate) fn tested(evidence: &Evidence) -> impl Iterator<Item = PairTest<'_>> {
    let mut tests = Vec::new();
    let Some(probe) = &evidence.probe else { return tests.into_iter() };
    for pair in &probe.pairs {
        let Some(ends) = probe.gpus_of(pair) else { continue };
        for (results, is_direct) in [(&pair.direct, true), (&pair.staged, false)] {
            if results.verified_bytes > 0 || results.failure.is_some() {
                tests.push(PairTest { pair, ends, results, is_direct });
            }
        }
    }
    tests.into_iter()
}

impl PairTest<'_> {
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
        self.results.readings.values().any(|result| result.grade == Some(grade))
    }

    /// Its rate, as a share of the same pair's through the host.
    pub(crate) fn share_of_staged(&self) -> Option<f64> {
        let rate = |results: &TestResults| results.value(Metric::PeerGbPerSecond);
        Some(rate(self.results)? / rate(&self.pair.staged)?)
    }

    pub(crate) fn is_faulty(&self) -> bool {
        self.has(Grade::Slow) || !self.results.passed()
    }

    fn is_direct_over_pcie(&self) -> bool {
        self.is_direct && self.pair.route.path != PathKind::Nvlink
    }

    /// The bridges whose ACS sends this traffic through the CPU. Without a shared switch there are
    /// none, since it would pass the CPU anyway.
    pub(crate) fn redirecting<'a>(&self, evidence: &'a Evidence) -> Vec<&'a PciDevice> {
        let [from, to] = self.ends;
        let is_affected = self.is_direct && self.pair.route.path == PathKind::Switch;
        if is_affected { routes::redirecting(evidence, from, to) } else { Vec::new() }
    }

    pub(crate) fn is_iommu_translated(&self, evidence: &Evidence) -> bool {
        self.is_direct_over_pcie()
            && !evidence.in_virtual_machine()
            && self.ends.iter().any(|gpu| routes::is_iommu_translated(evidence, gpu))
    }
}

/// Whether direct traffic over PCIe was tried, and did well everywhere.
pub(crate) fn pcie_did_well(evidence: &Evidence) -> bool {
    let mut tried = tested(evidence).filter(PairTest::is_direct_over_pcie).peekable();
    tried.peek().is_some() && tried.all(|test| !test.is_faulty())
}

/// The GPU in every faulty pair, if it fails with several partners that work with each other.
pub(crate) fn common_gpu<'a>(
    evidence: &Evidence,
    faulty: &[PairTest<'a>],
) -> Option<&'a ProbedGpu> {
    let first = faulty.first()?;
    let has = |test: &PairTest, gpu: &ProbedGpu| {
        test.ends.iter().any(|end| end.cuda_index == gpu.cuda_index)
    };
    let gpu = first.ends.into_iter().find(|gpu| faulty.iter().all(|test| has(test, gpu)))?;
    let several = words::distinct(faulty.iter().map(PairTest::name)).len() > 1;
    let does_well_without = |test: PairTest| {
        let is_alike = |bad: &PairTest| {
            (bad.is_direct, bad.pair.route.path) == (test.is_direct, test.pair.route.path)
        };
        !has(&test, gpu) && !test.is_faulty() && faulty.iter().any(is_alike)
    };
    (several && tested(evidence).any(does_well_without)).then_some(gpu)
}

/// Suggests turning direct copies off, unless they still beat copies through the host.
fn workaround(faulty: &[PairTest]) -> &'static str {
    let is_worse = |test: &PairTest| {
        let latency = |results: &TestResults| results.value(Metric::PeerMicroseconds);
        let is_slower = test.share_of_staged().is_none_or(|share| share < 1.0);
        !test.results.passed() || is_slower || latency(test.results) > latency(&test.pair.staged)
    };
    let fix = "Until it is fixed, have NCCL copy through the host's memory instead:\n$ export NCCL_P2P_DISABLE=1";
    if faulty.iter().any(is_worse) { fix } else { "" }
}

/// The likely cause as a clause for the summary, and the fix.
fn cause(evidence: &Evidence, faulty: &[PairTest]) -> (String, String) {
    let redirecting = faulty.iter().flat_map(|test| test.redirecting(evidence));
    let bridges = redirecting.filter_map(|bridge| bridge.address).sorted().collect_vec();
    let avoid = workaround(faulty);
    if !bridges.is_empty() {
        let is_all = faulty.iter().all(|test| !test.redirecting(evidence).is_empty());
        let traffic = if is_all { "that traffic" } else { "the traffic within a switch" };
        let fix =
            format!("Turn the redirection off, as the finding acs-redirects-p2p says. {avoid}");
        return (format!("ACS redirects {traffic} at {}", words::list(bridges)), fix);
    }
    if let Some(gpu) = common_gpu(evidence, faulty).map(ProbedGpu::label) {
        let clause = format!(
            "every such pair has {gpu}, and others on the same kind of path do well, so suspect that GPU or its slot"
        );
        let fix = format!(
            "Keep jobs off {gpu}. Reseat it, or swap it with another GPU: a fault that moves with it is the card's, and one that stays is the slot's."
        );
        return (clause, fix);
    }
    if faulty.iter().any(|test| test.is_iommu_translated(evidence)) {
        let fix =
            format!("Stop the translation, as the finding iommu-translates-p2p says. {avoid}");
        return ("the IOMMU translates that traffic".to_owned(), fix);
    }
    let over_pcie = faulty.iter().all(PairTest::is_direct_over_pcie);
    if evidence.in_virtual_machine() && over_pcie {
        let clause = "this is a virtual machine, whose host routes that traffic";
        let fix = "Leave ACS and the IOMMU alone: the host needs both to pass GPUs through. Send this report to the provider, or choose a machine with NVLink.";
        return (clause.to_owned(), format!("{fix} {avoid}"));
    }
    let direct = || faulty.iter().filter(|test| test.is_direct);
    let advice = if direct().next().is_none() {
        let fix = "Test the host's memory, and look for PCIe errors in the kernel log.\n$ sudo dmesg | gpuwhy explain -";
        return ("that traffic passes only the host's memory".to_owned(), fix.to_owned());
    } else if direct().any(|test| test.pair.route.risk == Some(Risk::AcsUnreadable)) {
        "PCIe access control (ACS) is the usual cause, and only root can see it.\n$ sudo \"$(command -v gpuwhy)\" probe\n"
    } else if !over_pcie {
        "Look for Xid 74 and SXids in the kernel log, and reboot. If it stays, tell the machine's vendor. "
    } else if environment::has_geforce(evidence) {
        "Some drivers offer peer access on GeForce cards where it does not work; try the newest. "
    } else {
        "Give a job GPUs whose pairs did well, and ask the machine's vendor for newer firmware. "
    };
    let paths = words::list(faulty.iter().map(|test| wording::path(test.pair.route.path)));
    let clause = format!("each GPU passes its own tests, so suspect the path {paths}");
    (clause, format!("{advice}{avoid}"))
}

/// Completes a draft about the worst of the faulty pairs with their number, the cause and the fix.
pub(crate) fn with_cause(mut draft: Draft, evidence: &Evidence, faulty: &[PairTest]) -> Draft {
    let names = words::distinct(faulty.iter().map(PairTest::name));
    if names.len() > 1 {
        draft.finding.summary += &format!(". In all, {} pairs are affected", names.len());
    }
    let (clause, fix) = cause(evidence, faulty);
    draft.finding.summary += &format!(": {clause}");
    let draft = draft.subjects(names).fix(fix.trim_end());
    draft.cite(sources::NCCL_TROUBLESHOOTING).cite(sources::MULTI_GPU)
}
