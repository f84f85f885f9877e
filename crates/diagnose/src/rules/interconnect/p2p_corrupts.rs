use crate::analysis::probe::pairs::{self, Tested};
use crate::analysis::probe::wording;
use crate::rules::prelude::*;
use gpuwhy_evidence::Metric;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::P2pCorrupts,
    title: "Data copied between GPUs arrives wrong",
    detects: "A failed verification in `probe`, simpleP2P, nvbandwidth or nccl-tests.",
    matters: "Peer copies can finish at full speed without delivering the data. Training then diverges or hangs with no error.",
    example: Example::Pasted("Verification error @ element 0: val = nan, ref = 0.000000"),
    fix: "Until it is fixed, turn NCCL's direct copies off, which costs some speed:\n$ export NCCL_P2P_DISABLE=1\nThen look for the cause: the IOMMU, PCIe access control (ACS), or a driver that offers peer access on GeForce cards.\n$ sudo \"$(command -v gpuwhy)\" probe",
    sources: &[sources::MULTI_GPU, sources::CORRUPTION_CASE],
    causes: &[FindingId::P2pSlow],
    check,
};

fn check(evidence: &Evidence) -> Option<Draft> {
    by_probe(evidence).or_else(|| by_message(evidence))
}

fn by_probe(evidence: &Evidence) -> Option<Draft> {
    let faulty: Vec<Tested> =
        pairs::tested(evidence).filter(|own| !own.trial.wrong.is_empty()).collect();
    let first = faulty.first()?;
    let speed = first
        .trial
        .value(Metric::PeerGbPerSecond)
        .map(|rate| format!(", at {} GB/s", wording::number(rate)));
    let summary =
        format!("data arrived wrong from {}{}", first.direction(), speed.unwrap_or_default());
    let quotes = faulty
        .iter()
        .flat_map(|own| own.trial.wrong.iter().map(|data| own.quote(&wording::wrong(data))));
    Some(
        pairs::finding(evidence, &faulty, (Error, Certain), summary)
            .quotes(quotes)
            .cite(sources::CORRUPTION_CASE),
    )
}

fn by_message(evidence: &Evidence) -> Option<Draft> {
    let message = evidence
        .messages_of(MessageKind::PeerDataWrong)
        .find(|message| message.text("count") != Some("0"))?;
    let models = words::list(evidence.gpus.iter().filter_map(|gpu| gpu.name.as_ref()));
    let which = if models.is_empty() { String::new() } else { format!(" ({models})") };
    Some(
        Draft::new(Error, Certain, format!("a copy between GPUs{which} delivered wrong data, so the results of a job on several GPUs cannot be trusted"))
            .quote(&message.quote),
    )
}
