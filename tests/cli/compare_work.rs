//! `compare` on sides that did different amounts of work. Every figure here is given.

use serde_json::json;

use crate::compare::{judged, saved_run};

#[test]
fn gpu_time_is_no_verdict_on_sides_that_did_different_amounts_of_work() {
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
fn other_work_is_told_from_a_regression_whatever_the_kernels() {
    // A kernel is its name, launches and microseconds.
    let side = |wall: f64, kernels: &[(&str, f64, f64)]| {
        let seconds = |(_, launches, mean): &(&str, f64, f64)| launches * mean / 1e6;
        let named = kernels.iter().filter(|own| !own.0.is_empty());
        let listed = named
            .map(|own| json!({"name": own.0, "seconds": seconds(own), "mean_microseconds": own.2}));
        saved_run(&[
            ("job/wall_seconds", json!(wall)),
            ("job/time/gpu_busy_seconds", json!(kernels.iter().map(seconds).sum::<f64>())),
            ("job/kernels", listed.collect()),
        ])
    };
    for (wall, kernels, status) in [
        (15.0, &[("gemm", 12.3e3, 150.0), ("add", 24.6e3, 25.0)][..], 2),
        (15.0, &[("gemm", 10e3, 150.0), ("add", 120e3, 25.0)], 1),
        (15.0, &[("half gemm", 58e3, 60.0), ("half add", 116e3, 20.0)], 2),
        (15.0, &[("half gemm", 5e3, 100.0), ("half add", 10e3, 20.0)], 2),
        (15.0, &[("other gemm", 10e3, 450.0), ("add", 20e3, 25.0)], 1),
        (15.0, &[("other gemm", 10e3, 50.0), ("add", 20e3, 25.0)], 0),
        (15.0, &[("other gemm", 2e3, 900.0), ("other add", 4e3, 50.0)], 2),
        (15.0, &[("", 29e3, 200.0)], 2),
        (15.0, &[("", 3e3, 200.0)], 2),
        (17.5, &[("", 25e3, 200.0)], 1),
    ] {
        let run = judged(&[
            side(15.0, &[("gemm", 10e3, 150.0), ("add", 20e3, 25.0)]),
            side(wall, kernels),
        ]);
        let is_slower = run.json()["findings"].to_string().contains("\"slower\"");
        assert_eq!((run.status, is_slower), (status, status == 1), "{kernels:?}");
    }
}
