use proptest::prelude::*;
use regex::Regex;

use super::*;
use crate::analyze::tests::simulated_job::SimulatedJob;

fn job() -> SimulatedJob {
    let mut job = SimulatedJob::started();
    job.allocate(100).copies(true, 0.1).kernels(20_000, 5000, 0.5).window(false).compute(0.2);
    job.end.node = Some("gpu-7".to_owned());
    job
}

/// The evidence of the live analysis, and the recording's text.
fn record(mut job: SimulatedJob, limit: u64) -> (Evidence, String) {
    let (evidence, mut writer) = (job.finish(), Writer::with_limit(limit));
    job.events.iter().for_each(|event| writer.add(event));
    let (bytes, is_cut) = writer.finish(job.end, Some(&Ok)).unwrap();
    assert!(is_recording_file(&bytes[..]) && is_cut == (limit < MAX_EVENT_BYTES));
    (evidence, io::read_to_string(GzDecoder::new(&bytes[..])).unwrap())
}

#[test]
fn a_replay_gives_the_same_evidence() {
    let (evidence, text) = record(job(), MAX_EVENT_BYTES);
    assert_eq!(replay(text.as_bytes()).unwrap(), (evidence, Some("gpu-7".to_owned())));
}

#[test]
fn a_recording_that_reached_its_limit_says_so() {
    let (_, text) = record(job(), 3000);
    let (evidence, _) = replay(text.as_bytes()).unwrap();
    assert!(text.rfind(r#"{"end":"#).unwrap() <= 3000 && evidence.job.unwrap().still_running);
    assert!(evidence.skipped[0].reason.contains("size limit"));
}

#[test]
fn a_bad_recording_is_refused_with_the_cause() {
    let (_, text) = record(job(), MAX_EVENT_BYTES);
    for (bad, cause) in [
        (text[..text.len() / 2].to_owned(), "cut short"),
        (text[..text.rfind(r#"{"end":"#).unwrap()].to_owned(), "cut short"),
        (text.replacen("started", "startled", 1), "line 4 of the recording is damaged"),
        (text.replacen(":1,", ":2,", 1), "in format 2"),
        (text.repeat(2), "its own file"),
        (text.replacen('{', "{\n  ", 1), "line 1 of the recording is damaged"),
        (
            text.replacen(
                r#""processes":[{"#,
                &format!(r#""processes":[{}{{"#, "{},".repeat(4096)),
                1,
            ),
            "4096 processes",
        ),
    ] {
        assert!(is_recording(bad.as_bytes()));
        let error = replay(bad.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]
    #[test]
    fn no_number_makes_the_analysis_panic(
        changes in prop::collection::vec(
            (any::<prop::sample::Index>(), prop::sample::select(vec![0, 1, 255, u32::MAX.into(), 1 << 50, u64::MAX])),
            1..6,
        )
    ) {
        static NUMBER: std::sync::LazyLock<Regex> = std::sync::LazyLock::new(|| Regex::new("[0-9]+").unwrap());
        let (_, mut text) = record(job(), MAX_EVENT_BYTES);
        for (position, number) in changes {
            let found: Vec<_> = NUMBER.find_iter(&text).map(|found| found.range()).collect();
            text.replace_range(position.get(&found).clone(), &number.to_string());
        }
        match replay(text.as_bytes()) {
            Ok((evidence, _)) => prop_assert!(evidence.job.unwrap().time.gpu_busy_seconds.is_finite()),
            Err(error) => prop_assert!(matches!(error, ReplayError::Damaged(..) | ReplayError::Newer(_))),
        }
    }
}
