//! `compare` on sides that did different amounts of work. Every number here is given, never timed.

use serde_json::json;

use crate::compare::{judged, saved_run};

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
