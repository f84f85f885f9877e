//! `compare` on pastes and saved reports. Every number here is given, never timed.

use serde_json::{Value, json};

use crate::evidence::paste;
use crate::fake_machine::FakeMachine;
use crate::fake_server::server;
use crate::support::*;

/// A saved run, with values put in below `evidence`.
pub fn saved_run(changes: &[(&str, Value)]) -> String {
    let mut report: Value =
        serde_json::from_str(include_str!("../fixtures/run-report-1.json")).unwrap();
    report["findings"] = json!([]);
    changes.iter().for_each(|(path, value)| put(&mut report["evidence"], path, value));
    format!("{report:#}")
}

pub fn taking(seconds: f64) -> String {
    saved_run(&[("job/wall_seconds", json!(seconds))])
}

pub fn compare(sides: &[String], flags: &[&str]) -> Run {
    let folder = FakeMachine::empty();
    let names: Vec<String> = (0..sides.len()).map(|at| format!("side-{at}")).collect();
    names.iter().zip(sides).for_each(|(name, text)| folder.write(name, text));
    run(gpuwhy(&["compare"]).args(&names).args(flags).current_dir(folder.path("")), b"")
}

pub fn judged(sides: &[String]) -> Run {
    compare(sides, &["--json", "--fail-on", "warning"])
}

/// A side of several runs, whose times are these shares of `seconds`.
pub fn repeated(seconds: f64, shares: [f64; 6]) -> String {
    shares.map(|share| taking(seconds * share)).join("\n")
}

pub const STEADY: [f64; 6] = [1.0, 1.01, 0.99, 1.005, 0.995, 1.002];

impl Run {
    /// What goes with the finding, and what is ruled out.
    pub fn suspects(&self, id: &str) -> Value {
        let all = self.json()["comparison"]["suspects"].take();
        let matching = all.as_array().unwrap().iter().filter(|suspects| suspects["id"] == id);
        matching.map(|suspects| json!([suspects["goes_with"], suspects["cleared"]])).collect()
    }

    #[track_caller]
    pub fn assert_says(&self, id: &str, key: &str, words: &[&str]) {
        assert!(words.iter().all(|phrase| self.says(id, key, phrase)), "{:#}", self.finding(id));
    }
}

#[test]
fn changes_that_came_together_are_not_told_apart() {
    let run =
        judged(&[paste("470.82", "11.2.152", 2000, ""), paste("535.154", "12.2.140", 2500, "")]);
    assert_eq!((run.status, run.alarms()), (1, vec!["more-memory".to_owned()]));
    run.assert_says("more-memory", "summary", &["2000 to 2500 MiB (+25%)", "both changed"]);
    run.assert_says("more-memory", "fix", &["with driver 535.154 and CUDA toolkit 11.2.152"]);
    assert_eq!(run.suspects("more-memory"), json!([[["driver", "CUDA toolkit"], []]]));

    // The older driver could not run the newer toolkit.
    let back =
        judged(&[paste("535.154", "12.2.140", 2000, ""), paste("470.82", "11.2.152", 2500, "")]);
    back.assert_says("more-memory", "fix", &["with CUDA toolkit 11.2.152 and driver 535.154"]);
}

#[test]
fn other_programs_and_small_steps_are_no_regression() {
    let before = paste("535.154", "12.2.140", 2000, "");
    let other = paste("535.154.05", "12.2.140", 9000, "").replace("train", "serve");
    assert_eq!(judged(&[before.clone(), other]).json()["findings"], json!([]));
    for after in [paste("535.154.05", "12.2.140", 2090, ""), paste("535.154", "12.2.140", 900, "")]
    {
        let run = judged(&[before.clone(), after]);
        assert_eq!((run.status, run.json()["comparison"]["differences"].take()), (0, json!([])));
    }
    let strict = compare(
        &[before, paste("535.154", "12.2.140", 2090, "")],
        &["--json", "--threshold", "2%"],
    );
    assert_eq!((strict.status, strict.alarms()), (0, vec!["more-memory".to_owned()]));
}

#[test]
fn a_known_bug_of_a_changed_version_is_cited_whichever_side_has_it() {
    let machine = |driver| {
        format!(
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}\nGPU 0: Tesla K40c (UUID: GPU-0)\n"
        )
    };
    let (good, bad) = (machine("346.46"), machine("331.67"));
    let (worse, better) =
        (judged(&[good.clone(), bad.clone()]), judged(&[bad.clone(), good.clone()]));
    assert_eq!([worse.status, better.status], [1, 0]);
    // One paste can hold both.
    for run in [worse, better, judged(&[good + &bad])] {
        run.assert_says("driver-known-bug", "summary", &["driver 331.67"]);
        assert!(
            run.finding("driver-known-bug")["references"][0]["url"]
                .as_str()
                .unwrap()
                .ends_with("/687")
        );
    }
    assert_eq!(judged(&[bad.clone(), bad]).json()["findings"], json!([]));
}

#[test]
fn single_runs_must_differ_by_more_than_their_noise() {
    for (seconds, flags, alarms, notes) in [
        (10.4, &[][..], 0, 0),
        (11.2, &[], 0, 1),
        (11.2, &["--threshold", "10"], 1, 0),
        (13.0, &[], 1, 0),
        (13.0, &["--threshold", "50"], 0, 0),
        (5.0, &[], 0, 0),
    ] {
        let run = compare(&[taking(10.0), taking(seconds)], &[&["--json"], flags].concat());
        assert_eq!((run.alarms().len(), run.notes().len()), (alarms, notes), "{seconds} {flags:?}");
    }
}

#[test]
fn repeats_must_differ_significantly_and_by_the_threshold() {
    let wild = [0.7, 1.5, 0.8, 1.3, 0.95, 1.05];
    let mut with_outlier = STEADY;
    with_outlier[2] = 3.0;
    for (after, verdict) in [
        (repeated(10.8, STEADY), "worse"),
        (repeated(10.3, STEADY), "same"),
        (repeated(11.0, wild), "unclear"),
        (repeated(9.0, STEADY), "better"),
        (repeated(10.0, with_outlier), "unclear"),
    ] {
        let run = judged(&[repeated(10.0, STEADY), after]);
        let wall = run.json()["comparison"]["figures"][0]["sides"][1].take();
        assert_eq!((&wall["verdict"], &wall["runs"]), (&json!(verdict), &json!(6)), "{wall}");
        assert_eq!(run.json()["findings"].to_string().contains("\"slower\""), verdict == "worse");
        assert_eq!(run.skips("slower"), verdict == "unclear");
    }
}

#[test]
fn the_parts_of_a_job_are_named_and_start_up_must_show_in_the_whole() {
    let kernel = |name: &str, each: f64| json!([{ "name": name, "seconds": each / 10.0, "mean_microseconds": each }]);
    let base = [("job/time/gpu_busy_seconds", json!(3.0)), ("job/kernels", kernel("gemm", 30.0))];
    let with = |changes: &[(&str, Value)]| {
        judged(&[saved_run(&base), saved_run(&[&base[..], changes].concat())])
    };
    let gpu =
        with(&[("job/time/gpu_busy_seconds", json!(4.5)), ("job/kernels", kernel("gemm", 45.0))]);
    gpu.assert_says(
        "slower",
        "summary",
        &["GPU time rose from 3.00 to 4.50 s", "kernel gemm rose from 30.0 to 45.0 µs"],
    );
    let replaced = with(&[("job/kernels", kernel("naive", 30.0))]);
    assert!(replaced.status == 0 && replaced.says("slower", "summary", "new kernel naive"));
    let jit = with(&[("job/time/jit_seconds", json!(20.0)), ("job/wall_seconds", json!(31.4))]);
    jit.assert_says("slower", "summary", &["wall time", "JIT compilation rose from 0 to 20.0 s"]);
    assert_eq!(with(&[("job/start_up/seconds", json!(10.0))]).json()["findings"], json!([]));
}

#[test]
fn a_job_that_failed_is_never_timed_and_no_gate_passes_on_it() {
    for ending in [json!({ "exit_status": 1 }), json!({ "signal": 9 }), Value::Null] {
        let sides =
            [taking(10.0), saved_run(&[("job/ending", ending), ("job/wall_seconds", json!(0.1))])];
        let run = judged(&sides);
        assert_eq!((run.status, run.json()["comparison"]["figures"].take()), (2, json!([])));
        assert!(run.skips_because("B is not measured") && compare(&sides, &[]).status == 0);
    }
}

#[test]
fn a_paste_is_compared_with_a_run_by_its_program() {
    let job = saved_run(&[("job/command", json!(["./train"]))]);
    judged(&[job, paste("535.154", "12.2.140", 2000, "")]).assert_says(
        "more-memory",
        "summary",
        &["train rose from 870 to 2000"],
    );
}

#[test]
fn probes_are_compared_by_their_worst_part() {
    let [healthy, slow] = ["", "slow-gpu 1"].map(|faults| server(2, faults).probe(&[]).stdout);
    let run = judged(&[healthy.clone(), slow]);
    assert_eq!(run.alarms(), ["gpu-underperforms", "slower"]);
    assert!(run.finding("slower")["evidence"].to_string().contains("on GPU 1"));
    assert_eq!(judged(&[healthy.clone(), healthy]).status, 0);
}

#[test]
fn saved_hashes_are_compared_even_under_other_names() {
    let wrote = |path: &str, hash: &str| {
        saved_run(&[("job/outputs", json!([{ "path": path, "bytes": 1, "sha256": hash }]))])
    };
    assert_eq!(judged(&[wrote("a.png", "11"), wrote("b.png", "11")]).status, 0);
    let run = judged(&[wrote("a.png", "11"), wrote("b.png", "22")]);
    assert!(run.status == 1 && run.finding("output-differs")["confidence"] == "possible");
}

#[test]
fn an_unusable_side_is_explained() {
    let good = paste("535.154", "12.2.140", 2000, "");
    for (other, status, words) in [
        ("Dear all, it is slow.", 0, "nothing was recognised in B"),
        ("NCCL version 2.25.1+cuda12.8\n", 0, "nothing in common"),
        ("", 2, "side-1: it is empty"),
        (
            r#"{"schema": 7, "tool_version": "3.1.0", "findings": []}"#,
            2,
            "format 7, and this release reads format 1: it needs gpuwhy 3.1.0",
        ),
        (&taking(1.0)[..5000], 2, "damaged"),
    ] {
        let sides = [good.clone(), other.to_owned()];
        let run = compare(&sides, &[]);
        let said = (run.stdout + &run.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(run.status == status && said.contains(words), "{said}");
        assert_eq!(judged(&sides).status, 2);
    }
    assert!(compare(&[good], &[]).stderr.contains("only one side"));
}

#[test]
fn a_saved_comparison_opens_again() {
    let saved = include_str!("../fixtures/compare-report-1.json");
    let stored: Value = serde_json::from_str(saved).unwrap();
    assert!(holds(&explain(saved, &["--json"]).json(), &stored));
    let again = judged(&[saved.to_owned()]);
    assert_eq!(again.json()["comparison"]["sides"], stored["comparison"]["sides"]);
    again.assert_says(
        "more-memory",
        "summary",
        &["is a fixed cost", "CUDA_MODULE_LOADING=EAGER, the only change"],
    );
}

#[test]
fn shared_formats_name_no_sides_host() {
    let on = |node: &str, seconds| taking(seconds).replace("gpu-7", node);
    let sides = [on("curie.example.org", 10.0), on("noether", 20.0)];
    for format in ["markdown", "html"] {
        let page = compare(&sides, &["--format", format]).stdout;
        assert!(page.contains("slower") && !page.contains("curie") && !page.contains("noether"));
        assert!(compare(&sides, &["--format", format, "--identify"]).stdout.contains("noether"));
    }
}

#[test]
fn a_job_that_no_longer_uses_the_gpu_is_said_to_and_passes_no_gate() {
    let on_cpu = |seconds: f64| {
        saved_run(&[
            ("job/gpus", json!([])),
            ("job/memory", json!({})),
            ("versions", json!({})),
            ("job/wall_seconds", json!(seconds)),
        ])
    };
    judged(&[taking(10.0), on_cpu(200.0)]).assert_says(
        "slower",
        "summary",
        &["B did not use a GPU at all"],
    );
    let mut edited: Value = serde_json::from_str(&on_cpu(200.0)).unwrap();
    edited["evidence"]["job"]["command"].as_array_mut().unwrap().push(json!("--cpu"));
    assert!(!judged(&[taking(10.0), edited.to_string()]).stdout.contains("Ruled out"));
    let as_fast = judged(&[taking(10.0), on_cpu(10.0)]);
    assert!(
        as_fast.status == 2 && as_fast.skips_because("B does not show GPU time and GPU memory")
    );
}

#[test]
fn no_gate_passes_when_the_baselines_metrics_or_outputs_are_not_matched() {
    let hashed = saved_run(&[("job/outputs", json!([{ "path": "a", "bytes": 1, "sha256": "1" }]))]);
    let probed = include_str!("../fixtures/probe-report-1.json").to_owned();
    for sides in [[taking(10.0), probed], [taking(10.0), taking(0.0)], [hashed, taking(11.4)]] {
        assert_eq!(judged(&sides).status, 2);
    }
}

#[test]
fn what_pastes_do_not_show_is_said_and_a_new_fault_comes_first() {
    let matrix = |rate: &str| {
        let rows = |cell: &str| {
            format!("   D\\D     0      1\n     0 700.00 {cell}\n     1 {cell} 700.00\n")
        };
        format!(
            "Unidirectional P2P=Disabled Bandwidth Matrix (GB/s)\n{}Unidirectional P2P=Enabled Bandwidth (P2P Writes) Matrix (GB/s)\n{}",
            rows("17.00"),
            rows(rate)
        )
    };
    let run = judged(&[matrix("24.00"), matrix("0.60")]);
    run.assert_says("slower", "summary", &["driver and GPU may differ too", "B also has p2p-slow"]);
    run.assert_says("slower", "fix", &["Deal with p2p-slow first"]);

    let elsewhere = paste("535.154", "12.2.140", 9000, "").replace("Tesla T4", "Tesla P4");
    assert_eq!(
        judged(&[paste("535.154", "12.2.140", 2000, ""), elsewhere]).notes(),
        ["more-memory"]
    );
    // Nothing else is shared, but the error is still shown.
    let failed =
        judged(&[paste("535.154", "12.2.140", 2000, ""), "CUDA error: out of memory".to_owned()]);
    assert_eq!((failed.status, failed.alarms()), (1, vec!["out-of-memory".to_owned()]));
}

#[test]
fn runs_in_different_environments_are_never_repeats() {
    let upgraded =
        saved_run(&[("versions/cudnn/value", json!("9.20")), ("job/wall_seconds", json!(20.0))]);
    let run = judged(&[[taking(10.0), upgraded.clone(), taking(10.1), upgraded].concat()]);
    assert_eq!(run.suspects("slower"), json!([[["cudnn"], []]]));
    assert_eq!(run.json()["comparison"]["figures"][0]["sides"][1]["runs"], 2);
}

#[test]
fn masked_identifiers_stay_apart_and_whole() {
    let uuid = |digit: &str| {
        format!("GPU-{}", [8, 4, 4, 4, 12].map(|length| digit.repeat(length)).join("-"))
    };
    let on = |seconds: f64, digits: [&str; 2]| {
        let value = json!({ "value": digits.map(uuid).join(",") });
        saved_run(&[
            ("environment/CUDA_VISIBLE_DEVICES", value),
            ("job/wall_seconds", json!(seconds)),
        ])
    };
    let page = compare(&[on(10.0, ["a", "b"]), on(20.0, ["c", "d"])], &["--format", "html"]).stdout;
    assert!(page.contains("[uuid 1]") && page.contains("[uuid 3]"));
    assert!(["aaaa", "bbbb", "cccc", "dddd"].iter().all(|digits| !page.contains(digits)), "{page}");
}
