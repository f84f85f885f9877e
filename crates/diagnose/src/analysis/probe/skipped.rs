//! What `probe` left untested.

use gpuwhy_evidence::{FindingId, Probe, ProbedPair, Skipped, TestResults};

use crate::words;

pub(crate) fn skipped(probe: &Probe) -> Vec<Skipped> {
    const SPEED: FindingId = FindingId::GpuUnderperforms;
    const GPU: &[FindingId] = &[SPEED, FindingId::GpuCorrupts];
    const PAIR: &[FindingId] = &[FindingId::P2pSlow, FindingId::P2pCorrupts];
    let mut all = Vec::new();
    let mut skip = |checks: &[FindingId], reason: String| {
        all.extend(checks.iter().map(|check| Skipped::new(*check, &reason)));
    };
    if probe.gpus.is_empty() {
        let reason = probe.driver.skipped.as_deref().unwrap_or("CUDA offers no GPU to test");
        skip(&[GPU, PAIR].concat(), reason.to_owned());
    }
    for reason in words::distinct(probe.gpus.iter().filter_map(|gpu| gpu.tests.skipped.as_ref())) {
        let gpus = probe.gpus.iter().filter(|gpu| gpu.tests.skipped.as_ref() == Some(&reason));
        skip(GPU, format!("{} went untested: {reason}", words::list(gpus.map(|gpu| gpu.label()))));
    }
    for gpu in probe.gpus.iter().filter(|gpu| !gpu.tests.readings.is_empty()) {
        let part = gpu.partial.then_some("it is only a part of a GPU");
        if let Some(why) = gpu.busy.as_deref().or(part) {
            skip(&[SPEED], format!("the speed of {} is not judged: {why}", gpu.label()));
        }
    }
    for results in probe.gpus.iter().flat_map(|gpu| &gpu.libraries) {
        if let Some((library, reason)) = results.library.as_ref().zip(results.skipped.as_ref()) {
            let reason = format!("{} was not started on every GPU: {reason}", library.api);
            skip(&[FindingId::LibraryInitFailed], reason);
        }
    }
    // A pair whose copy through the host was skipped is not listed again for its direct copy.
    let untested = |pair: &ProbedPair| {
        let of = |results: &TestResults, how: &str| {
            Some(format!("untested{how}: {}", results.skipped.as_ref()?))
        };
        of(&pair.staged, "").or_else(|| of(&pair.direct, " directly"))
    };
    for reason in words::distinct(probe.pairs.iter().filter_map(untested)) {
        let pairs = probe.pairs.iter().filter(|pair| untested(pair).as_ref() == Some(&reason));
        let ends = pairs.map(|pair| (pair.from_cuda_index, pair.to_cuda_index));
        let count = words::distinct(ends.map(|(a, b)| format!("{} {}", a.min(b), a.max(b)))).len();
        skip(PAIR, format!("{} went {reason}", words::count(count, "pair")));
    }
    all
}
