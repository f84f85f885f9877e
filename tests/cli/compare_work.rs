//! `compare` on sides that did different amounts of work. Every number here is given, never timed.

use serde_json::{Value, json};

use crate::compare::{compare, judged, saved_run};
use crate::support::{Run, gpuwhy, run};

#[test]
fn gpu_time_is_not_judged_on_sides_that_did_different_amounts_of_work() {
    let side = |wall: f64, gpu: f64, microseconds: f64| {
        let kernel = json!([{"name": "step", "seconds": gpu, "mean_microseconds": microseconds}]);
        saved_run(&[
            ("job/wall_seconds", json!(wall)),
            ("job/time/gpu_busy_seconds", json!(gpu)),
            ("job/kernels", kernel),
        ])
    };
    for (after, status, says_so) in [
        (side(12.0, 5.8, 50.0), 2, true),
        (side(12.0, 0.7, 50.0), 2, true),
        (side(12.0, 5.8, 145.0), 1, false),
        (side(20.0, 5.8, 50.0), 1, true),
        (side(8.0, 0.7, 50.0), 0, true),
        (side(12.0, 2.05, 50.0), 0, false),
    ] {
        let run = judged(&[side(12.0, 2.0, 50.0), after]);
        assert_eq!(
            (run.status, run.stdout.contains("different amounts of work")),
            (status, says_so)
        );
        assert_eq!(run.alarms() == ["slower"], status == 1);
    }
}

#[test]
fn gpu_time_that_grew_with_the_steps_is_not_slower() {
    let side = |name: &str, gpu: f64| {
        saved_run(&[
            ("job/steady/seconds", json!(5.0)),
            ("job/time/gpu_busy_seconds", json!(gpu)),
            (
                "job/kernels",
                json!([{"name": name, "seconds": gpu, "mean_microseconds": 100.0 * gpu}]),
            ),
            ("job/steps", json!({"per_second": 3.0 * gpu})),
        ])
    };
    for name in ["tuning", "gemm"] {
        let run = judged(&[side(name, 0.7), side("gemm", 4.9)]);
        assert_eq!(
            (run.changes("gpu_seconds"), run.alarms().len()),
            (json!([[null, "unclear"]]), 0)
        );
    }
}

#[test]
fn the_findings_of_recordings_are_compared_too() {
    let [before, after] = ["matrix-product", "jax-static-rate"]
        .map(|name| format!("tests/fixtures/recordings/{name}.jsonl.gz"));
    let compared = run(&mut gpuwhy(&["compare", &before, &after]), b"");
    assert!(compared.stdout.contains("recompiling in B"));
}

/// A job that repeats one step, whose kernel takes half of the time.
#[derive(Clone, Copy)]
struct Training {
    start_up: f64,
    steady: f64,
    exit: f64,
    steps_per_second: f64,
    is_estimate: bool,
    batch: u32,
    launches_per_step: f64,
    /// The main kernel's grid does not depend on the batch, and only a small one's does.
    is_persistent: bool,
    /// The share of its GPU time, at the start, in which kernels were seen.
    traced_share: f64,
    /// The unit, and how many of it a step has for each of `batch`.
    prints: Option<(&'static str, f64)>,
    /// The number, the code and the milliseconds a step.
    lines: &'static [(u32, &'static str, f64)],
}

const USUAL: Training = Training {
    start_up: 5.0,
    steady: 60.0,
    exit: 0.0,
    steps_per_second: 100.0,
    is_estimate: false,
    batch: 32,
    launches_per_step: 1.0,
    is_persistent: false,
    traced_share: 1.0,
    prints: None,
    lines: &[],
};
const PRINTING: Training = Training { prints: Some(("samples", 1.0)), ..USUAL };

impl Training {
    fn saved(&self) -> String {
        let (steps, gpu) = (self.steps_per_second * self.steady, self.steady / 2.0);
        let kernel = |(name, share, grid): (&str, f64, u32)| {
            json!({
                "name": name, "seconds": gpu * share * self.traced_share,
                "mean_microseconds": 1e6 * gpu * share / steps / self.launches_per_step,
                "longest_launch": {"grid": [grid, 1, 1], "block": [128, 1, 1]},
            })
        };
        let kernels = match self.is_persistent {
            true => {
                vec![("nn", 0.3, 132), ("nt", 0.3, 132), ("tn", 0.3, 132), ("add", 0.1, self.batch)]
            }
            false => vec![("gemm", 1.0, self.batch)],
        };
        let rate = self.prints.map(|(unit, each)| {
            json!({"unit": unit, "per_second": self.steps_per_second * f64::from(self.batch) * each})
        });
        let lines = self.lines.iter().map(|(line, code, milliseconds)| {
            json!({
                "file": format!("/{}/train.py", self.lines.len()), "line": line, "function": "main",
                "code": code, "idle_seconds": steps * milliseconds / 1e3,
            })
        });
        saved_run(&[
            ("job/wall_seconds", json!(self.start_up + self.steady + self.exit)),
            ("job/start_up/seconds", json!(self.start_up)),
            ("job/steady/seconds", json!(self.steady)),
            ("job/time/gpu_busy_seconds", json!(gpu)),
            ("job/kernels", kernels.into_iter().map(kernel).collect()),
            (
                "job/kernels_until_seconds",
                json!((self.traced_share < 1.0).then_some(self.start_up)),
            ),
            (
                "job/steps",
                json!({"per_second": self.steps_per_second, "is_estimate": self.is_estimate}),
            ),
            ("job/printed_rates", rate.into_iter().collect()),
            ("job/lines", lines.collect()),
        ])
    }

    fn against(&self, baseline: &Self) -> Run {
        judged(&[baseline.saved(), self.saved()])
    }
}

impl Run {
    /// The subject and B's verdict of each metric of this name.
    fn changes(&self, name: &str) -> Value {
        let all = self.json()["comparison"]["figures"].take();
        let named = all.as_array().unwrap().iter().filter(|metric| metric["name"] == name);
        named.map(|metric| json!([metric["subject"], metric["sides"][1]["verdict"]])).collect()
    }

    #[track_caller]
    fn assert_not_slower(&self, status: i32) {
        let found = [self.alarms(), self.notes()].concat();
        assert!(!found.contains(&"slower".to_owned()), "{:#}", self.finding("slower"));
        assert_eq!(self.status, status, "{:#}", self.json()["skipped"]);
    }
}

#[test]
fn a_job_that_runs_for_a_fixed_time_is_judged_by_its_throughput() {
    for (usual, words) in [
        (USUAL, "throughput in steps fell from 100 to 50.0/s (-50%)"),
        (PRINTING, "throughput in samples fell from 3200 to 1600/s (-50%)"),
    ] {
        let run = Training { steps_per_second: 50.0, ..usual }.against(&usual);
        run.assert_says("slower", "summary", &[words, "kernel gemm rose"]);
        assert_eq!((run.status, &run.finding("slower")["cost_seconds"]), (1, &json!(30.0)));
        Training { steps_per_second: 200.0, ..usual }.against(&usual).assert_not_slower(0);
    }
}

#[test]
fn a_job_that_was_traced_only_at_its_start_is_judged_too() {
    let run = Training { steps_per_second: 50.0, traced_share: 0.05, ..USUAL }.against(&USUAL);
    assert_eq!(run.changes("steps_per_second"), json!([[null, "worse"]]));
}

#[test]
fn more_work_at_the_same_rate_is_not_slower_but_other_time_is() {
    for usual in [USUAL, PRINTING] {
        let longer = Training { steady: 120.0, ..usual };
        let run = longer.against(&usual);
        run.assert_not_slower(0);
        assert!(run.stdout.contains("2.00 times the work"));
        let late = Training { start_up: 20.0, ..longer }.against(&usual);
        late.assert_says("slower", "summary", &["start-up rose from 5.00 to 20.0 s"]);
        let lingering = Training { exit: 30.0, ..usual }.against(&usual);
        lingering.assert_says("slower", "summary", &["wall time rose"]);
        assert_eq!((late.status, lingering.status), (1, 1));
    }
}

#[test]
fn only_a_printed_rate_can_judge_another_batch_size() {
    let larger = Training { batch: 128, steps_per_second: 40.0, ..PRINTING };
    larger.against(&PRINTING).assert_not_slower(0);
    Training { steady: 150.0, ..larger }.against(&PRINTING).assert_not_slower(0);
    let smaller = Training { batch: 8, steps_per_second: 200.0, ..PRINTING }.against(&PRINTING);
    assert_eq!(smaller.alarms(), ["slower"]);

    let accumulating = Training { launches_per_step: 4.0, steps_per_second: 25.0, ..USUAL };
    let iterations = |job: &Training| Training {
        prints: Some(("iterations", 1.0 / f64::from(job.batch))),
        ..*job
    };
    let persistent = |job: &Training| Training { is_persistent: true, ..*job };
    for (run, metric) in [
        (persistent(&larger).against(&persistent(&USUAL)), "steps_per_second"),
        (larger.against(&USUAL), "steps_per_second"),
        (accumulating.against(&USUAL), "steps_per_second"),
        (iterations(&larger).against(&iterations(&USUAL)), "iterations_per_second"),
    ] {
        assert_eq!(run.changes(metric), json!([[null, "unclear"]]));
        run.assert_not_slower(2);
        assert!(run.stdout.contains("print a rate"));
    }
}

#[test]
fn estimated_steps_get_a_wider_allowance() {
    let statuses =
        [(false, 75.0), (true, 75.0), (true, 60.0)].map(|(is_estimate, steps_per_second)| {
            Training { is_estimate, steps_per_second, ..USUAL }.against(&USUAL).status
        });
    assert_eq!(statuses, [1, 0, 1]);
}

#[test]
fn a_report_without_steps_is_compared_by_its_times() {
    let old = USUAL.saved().replace("\"steps\"", "\"ignored\"");
    for sides in [[old.clone(), PRINTING.saved()], [PRINTING.saved(), old]] {
        let run = judged(&sides);
        run.assert_not_slower(0);
        assert_eq!(run.changes("steps_per_second"), json!([]));
    }
}

#[test]
fn the_lines_that_got_slower_are_named_wherever_they_moved() {
    let lines = &[(10, "y = model(x)", 5.0), (11, "x = load()", 2.0), (12, "opt.step()", 3.0)];
    let before = Training { lines, ..USUAL };
    let lines = &[
        (10, "out = model(x)", 5.0),
        (11, "log(y.item())", 7.0),
        (12, "x = load()", 5.0),
        (13, "opt.step()", 3.0),
    ];
    let after = Training { steps_per_second: 50.0, lines, ..USUAL };
    let run = after.against(&before);
    run.assert_says("slower", "summary", &["it got slower at train.py:11 and train.py:12"]);
    let expected = json!([["train.py:11", "worse"], ["train.py:12", "worse"]]);
    assert_eq!(run.changes("line_microseconds"), expected);
    let repeated = [&before, &after].map(|job| vec![job.saved(); 6].join("\n"));
    assert_eq!(judged(&repeated).changes("line_microseconds"), expected);
    let text = compare(&[before.saved(), after.saved()], &[]).stdout;
    assert!(text.contains("Time per step at train.py:12"), "{text}");

    // A baseline without lines does not make every line new, and a job that is no slower has none.
    assert_eq!(after.against(&USUAL).changes("line_microseconds"), json!([]));
    let moved = Training { lines: &[(20, "y = fused(x)", 10.0)], ..USUAL };
    moved.against(&before).assert_not_slower(0);
}
