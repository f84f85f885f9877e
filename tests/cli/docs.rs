//! What is generated from the code must not be stale. `scripts/generate` rewrites it.

use gpuwhy_report::{Format, Report};

use crate::support::*;

fn printed(arguments: &[&str]) -> String {
    run(&mut gpuwhy(arguments), b"").stdout
}

#[test]
fn the_findings_page_is_current() {
    assert!(
        printed(&["rules", "--format", "markdown"]) == include_str!("../../docs/findings.md"),
        "run scripts/generate"
    );
}

#[test]
fn the_schema_is_current() {
    assert!(
        printed(&["schema"]) == include_str!("../../docs/report.schema.json"),
        "run scripts/generate"
    );
}

#[test]
fn the_readme_shows_real_output() {
    let shown = include_str!("../../README.md")
        .split("```text\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    assert_eq!(printed(&["explain", EXAMPLE]), shown);
}

#[test]
fn the_page_on_run_shows_real_output() {
    let saved = serde_json::from_str::<Report>(include_str!("../fixtures/run-report-1.json"));
    let report =
        Report::new("run", vec![saved.unwrap().evidence]).render(Format::Text, false).unwrap();
    let text = anstream::adapter::strip_str(&report).to_string();
    assert!(
        include_str!("../../docs/run.md").contains(&text[text.find("Time  ").unwrap()..]),
        "{text}"
    );
}
