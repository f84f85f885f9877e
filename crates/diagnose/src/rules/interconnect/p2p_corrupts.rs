use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::P2pCorrupts,
    title: "Data copied between GPUs arrives wrong",
    detects: "A failed verification in `probe`, simpleP2P, nvbandwidth or nccl-tests.",
    matters: "Peer copies can finish at full speed without delivering the data. Training then diverges or hangs with no error.",
    example: Pasted("Verification error @ element 0: val = nan, ref = 0.000000"),
    fix: "Until it is fixed, turn NCCL's direct copies off, which costs some speed:\n$ export NCCL_P2P_DISABLE=1\nThen look for the cause: the IOMMU, PCIe access control (ACS), or a driver that offers peer access on GeForce cards.\n$ sudo \"$(command -v gpuwhy)\" probe",
    sources: &[sources::MULTI_GPU, sources::CORRUPTION_CASE],
    check: Check::FirstOf(&[by_probe, by_message]),
};

fn by_probe(evidence: &Evidence) -> Option<Draft> {
    let faulty: Vec<PairTest> =
        pairs::tested(evidence).filter(|test| !test.results.wrong.is_empty()).collect();
    let first = faulty.first()?;
    let rate = first.results.value(Metric::PeerGbPerSecond).map(wording::number);
    let speed = words::optional(", at ", rate, " GB/s");
    let summary = format!("data arrived wrong from {}{speed}", first.direction());
    let quotes = faulty
        .iter()
        .flat_map(|test| test.results.wrong.iter().map(|data| test.quote(&wording::wrong(data))));
    let draft = Draft::new(Error, Certain, summary).quotes(quotes);
    Some(pairs::with_cause(draft, evidence, &faulty).cite(sources::CORRUPTION_CASE))
}

fn by_message(evidence: &Evidence) -> Option<Draft> {
    let mut messages = evidence.messages_of(MessageKind::PeerDataWrong);
    let message = messages.find(|message| message.text("count") != Some("0"))?;
    let models = words::list(evidence.gpus.iter().filter_map(|gpu| gpu.name.as_ref()));
    let which = words::optional(" (", Some(models), ")");
    let summary = format!(
        "a copy between GPUs{which} delivered wrong data, so the results of a job on several GPUs cannot be trusted"
    );
    Some(Draft::new(Error, Certain, summary).quote(message))
}
