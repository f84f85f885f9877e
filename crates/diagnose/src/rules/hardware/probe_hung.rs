use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::ProbeHung,
    title: "A call into the driver did not return",
    detects: "A call to libcuda or NVML that gave no answer within 8 seconds, or a process from an earlier run of gpuwhy that is still stuck in one. Also a test of `probe` that hung, crashed or failed, or during which the machine went down.",
    matters: "Every CUDA program will hang in the same place. A large machine without persistence mode can also take that long to start its driver.",
    example: Live("nvidia-smi hangs, and cannot be killed."),
    fix: "Look for a driver error (Xid) in the kernel log. If nvidia-smi hangs too, reboot. If it only starts slowly, turn persistence mode on with `sudo nvidia-smi -pm 1`; `gpuwhy rules persistence-off` says how to keep it.\n$ sudo dmesg | gpuwhy explain -",
    sources: &[sources::NVML_HANG_CASE],
    check: Check::Single(check),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let drafts =
        [by_query, by_lockup, by_gpu, by_pair].into_iter().filter_map(|check| check(evidence));
    drafts.reduce(|first, other| {
        let quote = Quote::new(Probe::SOURCE, &other.finding.summary);
        first.quote(&quote).subjects(other.finding.subjects)
    })
}

/// A test that an earlier `probe` recorded as begun but never as ended.
fn by_lockup(evidence: &Evidence) -> Option<Draft> {
    let tests = &evidence.probe.as_ref()?.unfinished;
    let summary = tests.first()?.describe();
    let sudo = if tests.iter().any(|test| test.needs_root) { "sudo " } else { "" };
    let files = words::join(tests.iter().map(|test| words::path_argument(&test.journal)), " ");
    let fix = format!(
        "Read the last boot's kernel log, and look for ACS.\n$ sudo journalctl -k -b -1 | gpuwhy explain -\n$ sudo \"$(command -v gpuwhy)\" check\ngpuwhy skips that test while its record exists. Once the cause is fixed, or if it was a power cut, delete the record:\n$ {sudo}rm {files}"
    );
    let quotes = tests.iter().map(|test| {
        let text =
            format!("begun and never ended: {}, at {}", test.test, words::list(&test.addresses));
        Quote::new(&test.journal, text)
    });
    let draft = Draft::new(Error, Likely, summary).subjects(tests.iter().map(|test| &test.test));
    Some(draft.quotes(quotes).fix(fix).cite(sources::ACS_CASE))
}

fn by_gpu(evidence: &Evidence) -> Option<Draft> {
    let driver = evidence.probe.iter().map(|probe| ("the driver".to_owned(), &probe.driver));
    let all_results = driver.chain(probe::gpus(evidence).map(|gpu| (gpu.label(), &gpu.tests)));
    let mut failed: Vec<_> = all_results
        .filter_map(|(label, results)| Some((label, results.failure.as_ref()?)))
        .collect();
    // A start that fails or crashes is library-init-failed.
    failed.retain(|(_, failure)| !failure.at_start || failure.kind == FailureKind::Hang);
    let (label, failure) = failed.first()?;
    let fix = "Look for a driver error (Xid) in the kernel log, and keep jobs off that GPU. If it does the same after a reboot, tell its vendor.\n$ sudo dmesg | gpuwhy explain -";
    let quotes = failed.iter().skip(1).map(|(label, failure)| failure.quote(label));
    let draft = Draft::new(Error, Certain, format!("{label} {}", failure.describe()));
    let draft = draft.subjects(failed.iter().map(|(label, _)| label));
    Some(draft.quotes(quotes).fix(fix).cite(sources::XID_CATALOGUE))
}

fn by_pair(evidence: &Evidence) -> Option<Draft> {
    let failed: Vec<PairTest> =
        pairs::tested(evidence).filter(|test| test.results.failure.is_some()).collect();
    let mut quotes = failed
        .iter()
        .filter_map(|test| Some(test.results.failure.as_ref()?.quote(&test.direction())));
    let draft = Draft::new(Error, Certain, quotes.next()?.text).quotes(quotes);
    Some(pairs::with_cause(draft, evidence, &failed))
}

fn by_query(evidence: &Evidence) -> Option<Draft> {
    let call = evidence.host.as_ref()?.hung_call.as_ref()?;
    let starts_cold = evidence.gpus.iter().any(|gpu| gpu.persistence == Some(false));
    let (severity, confidence) = if starts_cold { (Warning, Possible) } else { (Error, Likely) };
    let summary = format!(
        "the driver is not answering: {call} did not return in time, and CUDA programs can hang in the same place"
    );
    Some(Draft::new(severity, confidence, summary).subjects([call]))
}
