//! `compare` on sides that did different amounts of work.

use serde_json::json;

use super::compare::{judge, saved_run};
use Outcome::{Passes, Slower, Unclear};

#[derive(Debug, PartialEq)]
enum Outcome {
    Passes,
    Slower,
    Unclear,
}

#[test]
fn other_work_is_told_from_a_regression_whatever_the_kernels() {
    // A kernel is its name, launches and microseconds.
    let side = |wall: f64, kernels: &[(&str, f64, f64)]| {
        let seconds = |(_, launches, mean): &(&str, f64, f64)| launches * mean / 1e6;
        let named = kernels.iter().filter(|kernel| !kernel.0.is_empty());
        let listed = named
            .map(|kernel| json!({"name": kernel.0, "seconds": seconds(kernel), "mean_microseconds": kernel.2}));
        saved_run(&[
            ("job/wall_seconds", json!(wall)),
            ("job/time/gpu_busy_seconds", json!(kernels.iter().map(seconds).sum::<f64>())),
            ("job/kernels", listed.collect()),
        ])
    };
    for (wall, kernels, expected) in [
        (15.0, &[("gemm", 12.3e3, 150.0), ("add", 24.6e3, 25.0)][..], Unclear),
        (15.0, &[("gemm", 10e3, 150.0), ("add", 120e3, 25.0)], Slower),
        (15.0, &[("half gemm", 58e3, 60.0), ("half add", 116e3, 20.0)], Unclear),
        (15.0, &[("half gemm", 5e3, 100.0), ("half add", 10e3, 20.0)], Unclear),
        (15.0, &[("other gemm", 10e3, 450.0), ("add", 20e3, 25.0)], Slower),
        (15.0, &[("other gemm", 10e3, 50.0), ("add", 20e3, 25.0)], Passes),
        (15.0, &[("other gemm", 2e3, 900.0), ("other add", 4e3, 50.0)], Unclear),
        (15.0, &[("", 29e3, 200.0)], Unclear),
        (15.0, &[("", 3e3, 200.0)], Unclear),
        (17.5, &[("", 25e3, 200.0)], Slower),
    ] {
        let (comparison, found) = judge(&[
            side(15.0, &[("gemm", 10e3, 150.0), ("add", 20e3, 25.0)]),
            side(wall, kernels),
        ]);
        let outcome = match (found.alarms().is_empty(), comparison.why_incomplete()) {
            (false, _) => Slower,
            (true, Some(_)) => Unclear,
            (true, None) => Passes,
        };
        assert_eq!(found.mentions("\"slower\""), expected == Slower, "{kernels:?}");
        assert_eq!(outcome, expected, "{kernels:?}");
    }
}
