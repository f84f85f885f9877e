//! Saved JSON reports as input to `explain`.

use serde_json::{Value, json};

use crate::support::*;

const CHECK_REPORT: &str = include_str!("../fixtures/check-report-1.json");
const RUN_REPORT: &str = include_str!("../fixtures/run-report-1.json");
const SCAN_REPORT: &str = include_str!("../fixtures/scan-report-1.json");

fn saved() -> Run {
    run(&mut gpuwhy(&["explain", "--json", EXAMPLE]), b"")
}

#[test]
fn a_saved_report_is_evidence_however_it_was_stored() {
    let saved = saved();
    let mut sorted = saved.json();
    sorted.sort_all_objects();
    let fenced = format!("Here it is:\n```json\n{}```\n", saved.stdout);
    let indented = format!("Here it is:\n\n    {}", saved.stdout.replace('\n', "\n    "));
    let after_json_log = format!("{{\"step\": 1}}\n{{'step': 2}}\n{}", saved.stdout);
    for stored in [
        saved.stdout.clone().into_bytes(),
        gzip(saved.stdout.as_bytes()),
        sorted.to_string().into(),
        fenced.into(),
        indented.into(),
        after_json_log.into(),
        format!("\u{feff}{}", saved.stdout).encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        let again = explain(stored, &["--json"]).json();
        assert_eq!(
            (&again["findings"], &again["evidence"]),
            (&saved.json()["findings"], &saved.json()["evidence"])
        );
    }
}

#[test]
fn a_report_saved_in_a_code_page_loses_only_its_accents() {
    let mut report = saved().json();
    report["node"] = json!("gpu-é");
    let latin: Vec<u8> = report.to_string().chars().map(|c| c.try_into().unwrap_or(b'?')).collect();
    let again = explain(latin, &["--json"]);
    assert_eq!(again.alarms(), saved().alarms());
    assert_eq!(again.json()["node"], "gpu-\u{fffd}");
}

#[test]
fn text_in_a_code_page_is_read_the_same_after_a_report() {
    let text = std::fs::read_to_string(EXAMPLE).unwrap().replace("  ", "\u{a0} ");
    let text: Vec<u8> = text.chars().map(|c| c.try_into().unwrap()).collect();
    let report = br#"{"schema": 1, "command": "scan", "findings": []}"#.as_slice();
    assert_eq!(explain([report, b"\n", &text].concat(), &["--json"]).alarms(), saved().alarms());
}

#[test]
fn a_saved_report_joins_other_text() {
    let run =
        explain(saved().stdout + "Cuda compilation tools, release 13.0, V13.0.88", &["--json"]);
    assert!(run.says("driver-too-old", "summary", "570.124.06"));
}

#[test]
fn unknown_keys_and_ids_are_tolerated_and_kept() {
    let report = json!({
        "schema": 1, "command": "run", "node": "gpu-7", "later": 1,
        "findings": [{"id": "from-the-future", "severity": "warning", "summary": "kept", "later": 1}],
        "evidence": {"gpus": [{"name": "NVIDIA L4", "later": 1}], "messages": [{"kind": "later"}], "later": []},
    });
    let once = explain(report.to_string(), &["--json"]);
    let twice = explain(&once.stdout, &["--json"]);
    assert_eq!(twice.alarms(), ["from-the-future"]);
    assert_eq!(
        (&twice.json()["node"], &twice.json()["evidence"]["gpus"][0]["name"]),
        (&json!("gpu-7"), &json!("NVIDIA L4"))
    );
}

#[test]
fn a_damaged_or_newer_report_is_refused() {
    let cut = explain(&saved().stdout[..2000], &[]);
    assert!(cut.status == 2 && cut.stderr.contains("damaged"), "{}", cut.stderr);
    let newer = explain(r#"{"schema": 2, "findings": []}"#, &[]);
    assert!(newer.status == 2 && newer.stderr.contains("upgrade"), "{}", newer.stderr);
}

#[test]
fn a_log_of_json_lines_is_text() {
    let log = r#"{"command": "train", "evidence": 1, "log": "CUDA error: out of memory\n"}"#;
    assert_eq!(explain(format!("{log}\n{log}\n"), &["--json"]).alarms(), ["out-of-memory"]);
}

#[test]
fn keys_may_come_in_any_order() {
    let report: Value = serde_json::from_str(CHECK_REPORT).unwrap();
    let mut members: Vec<String> = report
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| format!("{key:?}: {value:#}"))
        .collect();
    for _ in 0..2 {
        for _ in 0..members.len() {
            members.rotate_left(1);
            let stored = format!("{{{}}}", members.join(",\n"));
            assert_eq!(
                explain(&stored, &["--json"]).alarms(),
                ["acs-redirects-p2p"],
                "{}",
                members[0]
            );
            assert_eq!(explain(&stored[..stored.len() / 2], &[]).status, 2, "{}", members[0]);
        }
        members.reverse();
    }
}

#[test]
fn a_report_whose_format_is_not_an_integer_is_refused() {
    for schema in [json!("1"), json!(1.5), json!(null)] {
        let mut report = saved().json();
        report["schema"] = schema;
        let run = explain(report.to_string(), &[]);
        assert!(run.status == 2 && run.stderr.contains("damaged"), "{}", run.stderr);
    }
}

#[test]
fn the_long_json_of_another_tool_is_text() {
    let results = json!({"skipped": vec!["a test"; 2000], "log": "CUDA error: out of memory"});
    assert_eq!(explain(format!("{results:#}"), &["--json"]).alarms(), ["out-of-memory"]);
}

#[test]
fn reports_of_format_1_open_whole() {
    for (stored, alarm) in [(CHECK_REPORT, "acs-redirects-p2p"), (SCAN_REPORT, "no-kernel-image")] {
        let (original, again): (Value, _) =
            (serde_json::from_str(stored).unwrap(), explain(stored, &["--json"]));
        for (key, value) in original["evidence"].as_object().unwrap() {
            assert_eq!(&again.json()["evidence"][key], value, "{key}");
        }
        assert_eq!(again.alarms(), [alarm]);
    }
}

#[test]
fn the_exit_status_of_a_blas_job_or_a_failed_run_keeps_its_key() {
    let ended = json!({"ending": {"exit_status": 3}});
    let evidence = json!({"blas": {"job": ended}, "repeats": {"failure": ended}});
    let report = json!({"schema": 1, "command": "blas run", "findings": [], "evidence": evidence});
    assert!(holds(&explain(report.to_string(), &["--json"]).json()["evidence"], &evidence));
}

#[test]
fn a_run_report_of_format_1_opens_whole() {
    let saved: Value = serde_json::from_str(RUN_REPORT).unwrap();
    let run = explain(RUN_REPORT, &["--json"]);
    let (before, after) = (&saved["evidence"]["job"], &run.json()["evidence"]["job"]);
    assert!(holds(after, before));
    assert_eq!(run.alarms(), ["cpu-bound"]);
}

#[test]
fn a_report_that_is_damaged_from_its_first_lines_is_not_read_as_a_log() {
    for damaged in [RUN_REPORT.replace("  ", "\u{a0} "), RUN_REPORT.replacen('\n', "\n// x\n", 1)] {
        let run = explain(damaged, &[]);
        assert!(run.status == 2 && run.stderr.contains("damaged"), "{}", run.stderr);
    }
}
