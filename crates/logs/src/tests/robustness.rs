//! Property tests: the sample texts, which reach every parser, with random edits.

use gpuwhy_report::{Format, saved};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;

const INSERTIONS: [&str; 16] = [
    "\n",
    "|",
    " ",
    ":",
    "é",
    "\u{202e}",
    "\x1b",
    "\0",
    "99999999999999999999",
    "4294967295",
    "-1",
    "0",
    "[",
    "`",
    "NaN",
    "...",
];

fn mangle(text: &str, edits: &[(Index, usize, &str)]) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    for (place, removed, inserted) in edits {
        let start = place.index(bytes.len() + 1);
        bytes.splice(start..(start + removed).min(bytes.len()), inserted.bytes());
    }
    bytes
}

/// The report prints safely, and gives the same findings after it is saved and read back.
fn assert_valid(report: &Report) {
    let text =
        anstream::adapter::strip_str(&report.render(Format::Text, false).unwrap()).to_string();
    assert!(
        !text.contains(|c| c != '\n' && gpuwhy_evidence::redact::is_unprintable(c)),
        "{text:?}"
    );
    let saved = report.render(Format::Json, false).unwrap();
    let (reread, _) = saved::parse(&saved).unwrap();
    let again = Report::new("explain", reread[0].snapshots().cloned().collect());
    let ids = |report: &Report| {
        report.findings.iter().map(|finding| finding.id.clone()).collect::<Vec<_>>()
    };
    assert_eq!(ids(&again), ids(report));
}

fn edits() -> impl Strategy<Value = Vec<(Index, usize, &'static str)>> {
    proptest::collection::vec((any::<Index>(), 0..6usize, select(&INSERTIONS[..])), 1..8)
}

fn check_mangled_text(cases: u32) {
    let texts = || select(sample_texts());
    proptest!(ProptestConfig::with_cases(cases), |(first in texts(), second in texts(), edits in edits())| {
        // No edit makes the text binary, so `explain` must accept every one.
        assert_valid(&explain(mangle(&format!("{first}\n{second}"), &edits)));
    });
}

#[test]
fn mangled_text_gives_a_valid_report() {
    check_mangled_text(400);
}

#[test]
#[ignore = "slow"]
fn much_more_mangled_text_gives_a_valid_report() {
    check_mangled_text(4000);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(400))]

    #[test]
    fn random_bytes_raise_nothing(bytes in proptest::collection::vec(any::<u8>(), 0..600)) {
        // `decode` refuses most of these, so they are also given to the parsers directly, as a
        // job's standard error is.
        prop_assert!(try_explain(&bytes).ok().is_none_or(|report| report.findings.is_empty()));
        let mut snapshots = Snapshots::default();
        crate::read("noise", bytes.as_slice(), &mut snapshots).unwrap();
        prop_assert!(Report::new("explain", snapshots.finish()).findings.is_empty());
    }

    #[test]
    fn a_mangled_saved_report_opens_unless_it_is_invalid(text in select(sample_texts()), edits in edits()) {
        let saved = explain(text).render(Format::Json, false).unwrap();
        let mangled = mangle(&saved, &edits[..1]);
        let mangled = saved::as_text(&mangled);
        let expected = serde_json::from_str::<Report>(&mangled).ok();
        let reports = saved::parse(&mangled).map(|(reports, _)| reports).unwrap_or_default();
        if let Some(expected) = expected.filter(|report| report.schema == 1) {
            prop_assert_eq!(&reports, &[expected]);
        }
        for report in reports {
            let again = Report::new("explain", report.snapshots().cloned().collect());
            prop_assert!(again.render(Format::Markdown, false).is_ok());
        }
    }
}
