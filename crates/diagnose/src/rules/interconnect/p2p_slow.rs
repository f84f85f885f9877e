use crate::analysis::topology::{FLOOR_GB_PER_SECOND, SLOW_MICROSECONDS, SLOW_SHARE_OF_STAGED};
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::P2pSlow,
    title: "Direct copies between GPUs are slow",
    detects: "A pair whose direct bandwidth is under half of what it gets through the host, or under 1 GB/s; a direct latency above 100 microseconds; or a GPU with fewer active NVLinks than the others on its board. `probe` also compares a pair with what its link allows, and with pairs of the same kind; if the path passes the CPU, a bandwidth between a fifth and a half of that through the host is only a note.",
    matters: "NCCL prefers the direct path, so a job on several GPUs can be slower than on one.",
    example: Pasted("cudaMemcpyPeer / cudaMemcpy between GPU0 and GPU1: 0.21GB/s"),
    fix: "Look for the usual causes, PCIe access control (ACS) and the IOMMU:\n$ sudo \"$(command -v gpuwhy)\" probe\nUntil it is fixed, have NCCL copy through the host's memory instead:\n$ export NCCL_P2P_DISABLE=1",
    sources: &[sources::NCCL_TROUBLESHOOTING],
    check: Check::FirstOf(&[by_probe, by_bandwidth, by_latency, by_nvlinks, by_staging]),
};

fn by_probe(evidence: &Evidence) -> Option<Draft> {
    let rate = |test: &PairTest| test.results.value(Metric::PeerGbPerSecond).unwrap_or_default();
    let slow = pairs::tested(evidence).filter(|test| test.has(Grade::Slow));
    let slow = slow.sorted_by(|a, b| rate(a).total_cmp(&rate(b))).collect_vec();
    let describe = |test: &PairTest| {
        let readings = test.results.readings.iter();
        let slow = readings.filter(|(_, result)| result.grade == Some(Grade::Slow));
        let slow = slow.map(|(metric, result)| wording::named(*metric, result));
        let staged = test.pair.staged.value(Metric::PeerGbPerSecond);
        let staged = staged.filter(|staged| *staged > rate(test)).map(wording::number);
        words::join(slow.chain(staged.map(|rate| format!("{rate} GB/s through the host"))), "; ")
    };
    let worst = slow.first()?;
    let is_severe = slow.iter().any(|test| {
        loses_to_staging(test)
            || test.results.value(Metric::PeerMicroseconds) > Some(SLOW_MICROSECONDS)
    });
    let summary =
        format!("direct copies from {} are slow ({})", worst.direction(), describe(worst));
    let (severity, confidence) = if is_severe { (Error, Certain) } else { (Warning, Likely) };
    let quotes = slow.iter().skip(1).take(2).map(|test| test.quote(&describe(test)));
    let draft = Draft::new(severity, confidence, summary).quotes(quotes);
    Some(pairs::with_cause(draft, evidence, &slow))
}

fn loses_to_staging(test: &PairTest) -> bool {
    test.share_of_staged().is_some_and(|share| share < SLOW_SHARE_OF_STAGED)
}

/// Some CPUs are poor at passing peer traffic on, and nothing is broken.
fn by_staging(evidence: &Evidence) -> Option<Draft> {
    let is_weak = |test: &PairTest| test.has(Grade::Weak) && loses_to_staging(test);
    let weak: Vec<PairTest> = pairs::tested(evidence).filter(is_weak).collect();
    let first = weak.first()?;
    let summary = format!(
        "direct copies from {}, {}, reach {:.0}% of the rate through the host's memory, as on some healthy machines",
        first.direction(),
        wording::path(first.pair.route.path),
        100.0 * first.share_of_staged()?
    );
    let fix = "See whether your job is faster when NCCL keeps direct traffic off the CPU.\n$ export NCCL_P2P_LEVEL=PXB";
    Some(Draft::new(Note, Possible, summary).subjects(weak.iter().map(PairTest::name)).fix(fix))
}

fn pair(cell: &Measurement) -> String {
    words::pair(cell.from, cell.to)
}

fn by_bandwidth(evidence: &Evidence) -> Option<Draft> {
    let kinds = [
        (Measure::DirectGbPerSecond, Measure::StagedGbPerSecond),
        (Measure::DirectBothWaysGbPerSecond, Measure::StagedBothWaysGbPerSecond),
    ];
    let mut slow: Vec<(&Measurement, Option<&Measurement>)> = Vec::new();
    for (direct, staged) in kinds {
        for cell in topology::measured(evidence, direct).filter(|cell| cell.value > 0.0) {
            let staged = topology::measured(evidence, staged)
                .find(|other| (other.from, other.to) == (cell.from, cell.to));
            let limit = staged.map_or(0.0, |staged| staged.value * SLOW_SHARE_OF_STAGED);
            if cell.value < limit.max(FLOOR_GB_PER_SECOND) {
                slow.push((cell, staged));
            }
        }
    }
    slow.sort_by(|(a, _), (b, _)| a.value.total_cmp(&b.value));
    let &(worst, staged) = slow.first()?;
    let pairs = words::distinct(slow.iter().map(|(cell, _)| pair(cell)));
    let against = staged
        .map(|staged| format!(", against {} GB/s through the host", staged.value))
        .unwrap_or_else(|| ", far below any healthy link".to_owned());
    let others =
        if pairs.len() > 1 { format!("; {} pairs are slow", pairs.len()) } else { String::new() };
    let (between, rate) = (pair(worst), worst.value);
    let summary = format!("direct copies between {between} run at {rate} GB/s{against}{others}");
    let draft = Draft::new(Error, if staged.is_some() { Certain } else { Likely }, summary);
    Some(draft.subjects(pairs).quote(worst).quotes(staged))
}

fn by_latency(evidence: &Evidence) -> Option<Draft> {
    let slow = topology::measured(evidence, Measure::DirectLatencyMicroseconds)
        .filter(|cell| cell.value > SLOW_MICROSECONDS);
    let worst = slow.max_by(|a, b| a.value.total_cmp(&b.value))?;
    let (between, time) = (pair(worst), worst.value);
    let summary = format!(
        "a direct write between {between} takes {time} microseconds, where a few are normal"
    );
    Some(Draft::new(Error, Likely, summary).subjects([between]).quote(worst))
}

/// From Ampere on, every GPU of a board has the same links. Volta's meshes leave some unused.
fn by_nvlinks(evidence: &Evidence) -> Option<Draft> {
    let linked = || {
        let whole = environment::archs(evidence).filter(|(gpu, _)| gpu.mig != Some(true));
        let on_board =
            whole.filter(|(gpu, arch)| arch.major() >= 8 && topology::is_sxm(evidence, gpu));
        on_board.filter_map(|(gpu, _)| Some((gpu, gpu.nvlinks.as_ref()?)))
    };
    let most = linked().map(|(_, links)| links.active).max()?;
    let short: Vec<_> =
        linked().filter(|(_, links)| links.active < most && links.inactive > 0).collect();
    let fewest = short.iter().map(|(_, links)| links.active).min()?;
    let summary = format!(
        "NVLinks are down on {}: {fewest} active, where the others have {most}, which slows every exchange between the GPUs",
        words::gpus(short.iter().map(|(gpu, _)| *gpu))
    );
    let fix = "Look for Xid 74 in the kernel log, and reboot. If the links stay down, tell the machine's vendor.";
    let draft = Draft::new(Warning, Likely, summary).fix(fix).cite(sources::NVIDIA_SMI);
    let quotes = short.iter().map(|(_, links)| &links.quote);
    Some(draft.subjects(short.iter().map(|(gpu, _)| gpu.label())).quotes(quotes))
}
