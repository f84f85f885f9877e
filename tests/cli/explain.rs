//! `gpuwhy explain` as a command. Which findings a text gives is tested in crates/logs.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn an_error_without_a_cause_is_decoded_and_not_called_fine() {
    let text = explain("CUDA error: an illegal memory access was encountered", &[]).stdout;
    assert!(text.contains("CUDA error 700") && text.contains("No cause was found"), "{text}");
}

#[test]
fn two_machines_are_never_joined() {
    let old = "Driver Version: 384.90\nCuda compilation tools, release 9.0, V9.0.176\n";
    let new = "Driver Version: 550.90.07\nCuda compilation tools, release 12.4, V12.4.131\n";
    let run = explain([old, new, old].concat(), &["--json"]);
    assert!(run.alarms().is_empty() && run.skips("compare"));
    assert_eq!(run.json()["evidence"]["driver"]["version"]["value"], "384.90");
    assert_eq!(run.json()["other_snapshots"].as_array().unwrap().len(), 1);
}

#[test]
fn files_about_one_machine_are_joined_unless_there_are_two_drivers() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let explain_folder = || run(gpuwhy(&["explain", "--json"]).arg(folder.path()), b"");
    write("smi.txt", "Driver Version: 384.90");
    write("nvcc.txt", "Cuda compilation tools, release 12.4, V12.4.131");
    assert_eq!(explain_folder().alarms(), ["driver-too-old"]);
    write("other.txt", "Driver Version: 550.90.07");
    assert!(explain_folder().alarms().is_empty());
}

#[test]
fn a_cache_at_its_largest_is_not_told_to_grow() {
    let advice = |limit: &str| {
        let mut report: Value =
            serde_json::from_str(include_str!("../fixtures/scan-report-1.json")).unwrap();
        let ptx = json!([{"arch": "sm_80", "version": "8.0", "bytes": 3u64 << 30}]);
        put(&mut report, "evidence/binaries/1/modules/0/ptx", &ptx);
        put(&mut report, "evidence/environment/CUDA_CACHE_MAXSIZE/value", &json!(limit));
        explain(report.to_string(), &["--json"]).says("jit-cache-too-small", "fix", "$ export")
    };
    assert_eq!(["1073741824", "4294967296"].map(advice), [true, false]);
}
