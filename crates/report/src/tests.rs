//! Text fits 80 columns. Only a command to paste or a URL may be longer.

use serde_json::{Value, json};

use crate::{Format, Report, manual};

const STORED: [&str; 6] = [
    include_str!("../../../tests/fixtures/check-report-1.json"),
    include_str!("../../../tests/fixtures/compare-report-1.json"),
    include_str!("../../../tests/fixtures/fleet-report-1.json"),
    PROBE,
    include_str!("../../../tests/fixtures/run-report-1.json"),
    SCAN,
];
const PROBE: &str = include_str!("../../../tests/fixtures/probe-report-1.json");
const SCAN: &str = include_str!("../../../tests/fixtures/scan-report-1.json");

fn assert_fits(text: &str, fixes: &[&str]) -> String {
    let text = anstream::adapter::strip_str(text).to_string();
    for line in text.lines().filter(|line| line.chars().count() > 80) {
        let content = line.trim_start_matches([' ', '|']);
        let is_command = fixes.iter().any(|fix| fix.contains(&format!("$ {content}")));
        let is_url = content.starts_with("https://") && !content.contains(' ');
        assert!(is_command || is_url, "{line}\n\n{text}");
    }
    text
}

fn shown(report: &Report) -> String {
    let fixes: Vec<&str> = report.findings.iter().map(|finding| finding.fix.as_str()).collect();
    assert_fits(&report.render(Format::Text, false).unwrap(), &fixes)
}

fn shown_json(report: Value) -> String {
    shown(&serde_json::from_value(report).unwrap())
}

fn parsed(report: &str) -> Value {
    serde_json::from_str(report).unwrap()
}

fn lengthen(value: &mut Value, key: &str) {
    const NAMES: [&str; 8] =
        ["name", "path", "node", "nodes", "model", "source", "subject", "summary"];
    match value {
        // The `path` between two GPUs is an enum, which reads this as `Unknown`.
        Value::String(text) if NAMES.contains(&key) => {
            *text = format!("{}{text}{}", "folder/".repeat(15), "x".repeat(90));
        }
        Value::Array(all) => all.iter_mut().for_each(|inner| lengthen(inner, key)),
        Value::Object(all) => all.iter_mut().for_each(|(key, inner)| lengthen(inner, key)),
        _ => {}
    }
}

#[test]
fn every_manual_page_fits() {
    for rule in gpuwhy_diagnose::RULES {
        assert_fits(&manual::render(Some(rule), Format::Text), &[rule.fix]);
    }
    assert_fits(&manual::render(None, Format::Text), &[]);
}

#[test]
fn every_stored_report_fits_also_with_long_names() {
    for mut report in STORED.map(parsed) {
        shown_json(report.clone());
        lengthen(&mut report, "");
        report["findings"][0]["saved_in"] = json!("folder/".repeat(20));
        shown_json(report);
    }
}

#[test]
fn the_columns_of_many_gpus_continue_below() {
    let mut report = parsed(PROBE);
    let gpu = |index| json!({"index": index, "cuda_index": index});
    let pair = |at: usize| json!({"from_cuda_index": at / 16, "to_cuda_index": at % 16, "route": {"path": "across-sockets"}});
    report["evidence"]["probe"]["gpus"] = (0..16).map(gpu).collect();
    report["evidence"]["probe"]["pairs"] = (0..256).map(pair).collect();
    assert_eq!(shown_json(report).matches("  sockets").count(), 256);

    let mut report = parsed(SCAN);
    let verdicts = (100..116).map(|number| (format!("sm_{number}"), "jit")).collect();
    report["evidence"]["binaries"][0]["verdicts"] = verdicts;
    assert_eq!(shown_json(report).matches(" jit").count(), 16);
}
