//! The rules of `compare`, on pastes and saved runs whose numbers are given and not measured.

use gpuwhy_evidence::{Evidence, Repeats};
use serde_json::{Value, json};

use super::evidence::put;
use super::{from_json, parse};
use crate::compare::{Comparison, Side, compare};
use crate::{Confidence, Diagnosis, Finding, Severity, diagnose};

pub(super) fn paste(driver: &str, toolkit: &str, mib: u32, more: &str) -> Evidence {
    parse(&super::evidence::paste(driver, toolkit, mib, more))
}

/// The evidence of a saved run, with values put in at paths such as `job/command/0`.
pub(super) fn saved_run(changes: &[(&str, Value)]) -> Evidence {
    let saved = include_str!("../../../../tests/fixtures/run-report-1.json");
    let mut evidence = serde_json::from_str::<Value>(saved).unwrap()["evidence"].take();
    changes.iter().for_each(|(path, value)| put(&mut evidence, path, value));
    from_json(evidence)
}

pub(super) fn taking(seconds: f64) -> Evidence {
    saved_run(&[("job/wall_seconds", json!(seconds))])
}

fn side(evidence: &Evidence) -> Side {
    let Diagnosis { findings, skipped } = diagnose(evidence);
    Side { name: "report".into(), node: None, evidence: evidence.clone(), findings, skipped }
}

pub(super) fn judge(sides: &[Evidence]) -> (Comparison, Diagnosis) {
    compare(&sides.iter().map(side).collect::<Vec<_>>(), None)
}

/// For each set of bad sides: what goes with the finding, and what is ruled out.
fn suspects(comparison: &Comparison, id: &str) -> Value {
    let all = comparison.suspects.iter().filter(|suspects| suspects.id == id);
    all.map(|suspects| json!([suspects.goes_with, suspects.cleared])).collect()
}

#[test]
fn more_sides_narrow_it_down_in_any_order() {
    let mut sides = [
        paste("450.80", "11.0.194", 2000, ""),
        paste("470.82", "11.2.67", 2030, ""),
        paste("535.154", "11.2.152", 2500, ""),
        paste("535.154", "12.2.140", 2540, ""),
    ];
    for _ in 0..2 {
        let words = [
            "goes with driver 535.154, but",
            "separate that from CUDA toolkit 11.2.152",
            "already there before CUDA toolkit 12.2.140",
        ];
        judge(&sides).1.assert_says("more-memory", "summary", &words);
        sides[1..].reverse();
    }
}

#[test]
fn each_pattern_of_a_two_by_two_has_its_verdict() {
    for (mibs, expected, words) in [
        ([2500, 2000, 2500], json!([[["driver"], ["CUDA toolkit"]]]), "Ruled out: CUDA toolkit"),
        ([2000, 2500, 2500], json!([[["CUDA toolkit"], ["driver"]]]), "Ruled out: driver"),
        ([2000, 2000, 2500], json!([[["driver", "CUDA toolkit"], []]]), "No change does it alone"),
        (
            [2500, 2500, 2500],
            json!([[["driver"], []], [["CUDA toolkit"], []]]),
            "C: It goes with CUDA",
        ),
    ] {
        let (comparison, found) = judge(&[
            paste("525.147", "11.8.89", 2000, ""),
            paste("535.154", "11.8.89", mibs[0], ""),
            paste("525.147", "12.0.140", mibs[1], ""),
            paste("535.154", "12.0.140", mibs[2], ""),
        ]);
        assert_eq!(suspects(&comparison, "more-memory"), expected);
        found.assert_says("more-memory", "summary", &[words]);
    }
}

#[test]
fn what_only_one_side_shows_is_no_suspect() {
    let variable = "export CUDA_MODULE_LOADING=LAZY";
    let (_, found) = judge(&[
        paste("535.154", "12.2.140", 2000, variable),
        paste("535.154", "12.2.140", 2500, ""),
    ]);
    found.assert_says("more-memory", "summary", &["Nothing that was seen differs"]);
    found.assert_says("more-memory", "fix", &["Only one of A and B shows CUDA_MODULE_LOADING"]);
}

#[test]
fn a_slowdown_cites_only_bugs_that_could_cause_one() {
    let with = |version: &str, seconds: f64| {
        saved_run(&[
            ("versions/cublas/value", json!(version)),
            ("job/wall_seconds", json!(seconds)),
        ])
    };
    let (_, found) = judge(&[with("12.5.3", 10.0), with("12.6.3", 20.0)]);
    found.assert_says("slower", "summary", &["goes with cublas 12.6.3", "FP64 GEMM is slow"]);
    assert!(
        !found.says("slower", "summary", "wrong") && found.notes().contains(&"library-known-bug")
    );
}

#[test]
fn a_path_that_changed_with_a_library_is_still_mentioned() {
    let after = |path: &'static str, value: Value| {
        saved_run(&[
            ("versions/cudnn/value", json!("9.20")),
            ("job/wall_seconds", json!(30.0)),
            (path, value),
        ])
    };
    let (_, found) = judge(&[
        taking(10.0),
        after("environment/LD_LIBRARY_PATH", json!({ "value": "/opt/a\n$ touch b" })),
    ]);
    found.assert_says(
        "slower",
        "summary",
        &["It goes with cudnn 9.20. The LD_LIBRARY_PATH changed too"],
    );
    let (comparison, other) =
        judge(&[taking(10.0), after("job/command/0", json!("./train\n$ touch b"))]);
    assert_eq!(suspects(&comparison, "slower"), json!([[["cudnn", "program"], []]]));
    assert!(!other.says("slower", "fix", "\n$ touch"));
}

#[test]
fn one_odd_run_does_not_hide_a_changed_output() {
    let runs = |hashes: &str| {
        let with_hash = |hash: char| {
            saved_run(&[(
                "job/outputs",
                json!([{ "path": "a", "bytes": 1, "sha256": hash.to_string() }]),
            )])
        };
        Repeats::default().with_runs(hashes.chars().map(with_hash).collect())
    };
    assert_eq!(judge(&[runs("aaaa"), runs("bbbc")]).1.alarms(), ["output-differs"]);
    assert_eq!(judge(&[runs("aaaa"), runs("aaac")]).1.notes(), ["output-differs"]);
}

#[test]
fn a_sides_findings_with_one_id_stay_apart() {
    let with = |summaries: &[&str]| {
        let finding = |summary: &&str| Finding {
            id: "gpu-shared".into(),
            severity: Severity::Warning,
            confidence: Confidence::Likely,
            summary: summary.to_string(),
            ..Finding::default()
        };
        Side { findings: summaries.iter().map(finding).collect(), ..side(&taking(10.0)) }
    };
    let (_, found) = compare(&[with(&[]), with(&["GPU 0", "GPU 1"]), with(&["GPU 2"])], None);
    let summaries: Vec<_> = found.findings.iter().map(|finding| &finding.summary).collect();
    assert_eq!(summaries, ["new in B and C: GPU 0", "new in B: GPU 1"]);
}
