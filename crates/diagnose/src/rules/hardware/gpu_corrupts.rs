use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::GpuCorrupts,
    title: "A GPU computes wrong results",
    detects: "A wrong result or a wrong copy in the tests that `probe` runs on one GPU, or a GPU that gpu-burn calls faulty.",
    matters: "Its results cannot be trusted, and nothing reports an error.",
    example: Pasted("Tested 2 GPUs:\n\tGPU 0: OK\n\tGPU 1: FAULTY"),
    fix: "Take the GPU out of service. Undo any overclocking, check its cooling and power, and if it still fails, have it replaced.",
    sources: &[sources::XID_CATALOGUE],
    check: Check::FirstOf(&[by_probe, by_burn_test]),
};

fn by_probe(evidence: &Evidence) -> Option<Draft> {
    let wrong = || {
        probe::gpus(evidence).flat_map(|gpu| gpu.tests.wrong.iter().map(|data| (gpu.label(), data)))
    };
    let gpus = words::distinct(wrong().map(|(label, _)| label));
    let (names, steps) = (words::list(&gpus), words::list(wrong().map(|(_, data)| &data.step)));
    let summary =
        format!("{names} gave wrong data in {steps}, so a job's results there cannot be trusted");
    let quotes = wrong().map(|(label, data)| {
        Quote::new(Probe::SOURCE, format!("{label}: {}", wording::wrong(data)))
    });
    let draft = Draft::new(Error, Certain, summary).quotes(quotes);
    // The steps that copy are named "uploads from ..." and "downloads to ...".
    let only_in_transit = wrong().all(|(_, data)| data.step.contains("loads "));
    let fix = "Only copies between the host and the GPU went wrong. Keep jobs off it, reseat the card and its riser, and test the host's memory.";
    (!gpus.is_empty()).then(|| draft.subjects(gpus).when(only_in_transit, |draft| draft.fix(fix)))
}

fn by_burn_test(evidence: &Evidence) -> Option<Draft> {
    let faulty = || evidence.messages_of(MessageKind::BurnTestFaulty);
    let indices = faulty().filter_map(|message| message.text("index"));
    let gpus = words::distinct(indices.map(|index| format!("GPU {index}")));
    let summary = format!(
        "{} gave wrong results in a stress test, so a job's results there cannot be trusted",
        words::list(&gpus)
    );
    let draft = Draft::new(Error, Likely, summary);
    (!gpus.is_empty()).then(|| draft.subjects(gpus).quotes(faulty()))
}
