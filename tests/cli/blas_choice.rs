//! Calibrations, and where they send a call. The times that decide are written in by the tests.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::fake_gpu::*;
use crate::toolkit::Folder;

const CALIBRATE: &str = "--json blas calibrate --library one.so";

/// A job that makes six dgemm calls of those sizes.
fn products(sizes: &str) -> String {
    format!("env COMPARE_EVERY=3 python3 compare.py ./one.so {{}}_ {sizes} dgemm")
}

impl Folder {
    fn calibration_files(&self) -> Vec<PathBuf> {
        let files = std::fs::read_dir(self.0.path("home/.cache/gpuwhy/blas")).unwrap();
        files.map(|file| file.unwrap().path()).collect()
    }

    fn change_calibration(&self, change: impl FnOnce(&mut Value)) {
        let file = &self.calibration_files()[0];
        let mut stored = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        change(&mut stored);
        std::fs::write(file, stored.to_string()).unwrap();
    }
}

/// The GPU loses at 128 and saves 10 ms at 256.
fn calibrated(start_seconds: f64) -> Folder {
    let folder = with_gpu();
    // A slow CPU ends the curves early.
    let done = crate::support::run(folder.command(CALIBRATE).env("FAKE_CALL_MS", "70"), b"");
    assert_eq!(done.status, 0, "{}{}", done.stdout, done.stderr);
    folder.change_calibration(|stored| {
        assert_eq!(stored["routines"]["dgemm"][0]["dimensions"], json!([128, 128, 128]));
        stored["start_seconds"] = start_seconds.into();
        stored["routines"]["dgemm"] = json!([
            { "dimensions": [128, 128, 128], "cpu_seconds": 0.001, "gpu_seconds": 0.002 },
            { "dimensions": [256, 256, 256], "cpu_seconds": 0.013, "gpu_seconds": 0.003 },
        ]);
    });
    folder
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn the_calibration_decides_by_size_and_shape() {
    let folder = calibrated(0.0);
    let job = folder.blas_run(&products("256,256,256"));
    job.assert_calls("dgemm 6", "");
    assert_eq!(job.blas()["libraries"][0]["calibrated"], true);
    assert!(job.report.alarms().is_empty() && job.report.notes().is_empty());
    for sizes in ["130,130,130", "2,3,4", "2048,2048,4"] {
        folder.blas_run(&products(sizes)).assert_calls("", "too-small 6");
    }
    let never = format!("--offload never {}", products("256,256,256"));
    folder.blas_run(&never).assert_calls("", "disabled 6");
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn calls_run_on_the_cpu_while_cuda_starts_and_never_wait_for_it() {
    let folder = calibrated(1.0).and("FAKE_CALL_MS", "60").and("FAKE_FAULT", "slow-start");
    folder.blas_run(&products("256,256,256")).assert_calls("", "start-up 6");
    let job = folder.blas_run("python3 scenarios.py outlasts_the_start");
    let on_gpu = job.routines()[0]["gpu_calls"].as_u64().unwrap();
    assert!(on_gpu > 0 && job.on_cpu().starts_with("start-up"), "{}", job.report.stderr);
}

#[test]
#[ignore = "needs R and OpenBLAS"]
fn under_blas_run_a_large_matrix_in_r_starts_cuda_before_any_call() {
    let folder = with_gpu();
    folder.blas_run("Rscript -e x=numeric(1e6);Sys.sleep(0.3)");
    assert_eq!(folder.gpu_log(), "");
    folder.0.write(
        "work/large.R",
        "x <- numeric(5e6); while (!file.exists('../gpu.log')) Sys.sleep(0.05)",
    );
    folder.blas_run("timeout 60 Rscript large.R");
    assert_eq!(folder.gpu_log(), "start");

    let later = "x <- matrix(1, 3000, 2000); Sys.setenv(GPUWHY_BLAS_DEVICES = 1, GPUWHY_BLAS_OFFLOAD = 'always'); y <- diag(9) %*% diag(9)";
    folder.0.write("work/later.R", later);
    assert_eq!(folder.blas_run("Rscript later.R").blas()["gpu"]["device"], 1);
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn without_a_calibration_a_slow_cpu_is_noticed_and_its_calls_move_to_the_gpu() {
    let job =
        with_gpu().and("FAKE_CALL_MS", "300").blas_run("python3 scenarios.py outlasts_the_start");
    assert_ne!(job.routines()[0]["gpu_calls"], 0, "{}", job.report.stderr);
    assert_eq!(job.blas()["libraries"][0]["calibrated"], false);
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn a_short_job_never_starts_cuda_unless_it_is_to_be_reproducible() {
    let folder = calibrated(1e6);
    let job = folder.blas_run(&products("256,256,256"));
    job.assert_calls("", "start-up 6");
    assert!(job.blas()["gpu"].is_null());
    assert!(job.report.says("blas-calls-too-small", "summary", "too little to wait for CUDA"));
    folder
        .blas_run(&format!("--reproducible {}", products("256,256,256")))
        .assert_calls("dgemm 6", "");
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn without_a_calibration_the_defaults_are_cautious_and_the_report_says_so() {
    let job = with_gpu().blas_run(&format!("--reproducible {}", products("256,256,256")));
    job.assert_calls("", "too-small 6");
    assert!(job.report.stderr.contains("cautious"), "{}", job.report.stderr);
    assert!(job.report.stderr.contains("gpuwhy blas calibrate --library /"));
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn a_calibration_is_kept_until_the_library_or_the_hardware_changes() {
    let folder = calibrated(0.0).and("FAKE_CALL_MS", "70");
    let was_current = |folder: &Folder, flags: &str| {
        let report = folder.run(&format!("{CALIBRATE}{flags}")).json();
        report["evidence"]["blas"]["calibrations"][0]["was_current"].as_bool().unwrap()
    };
    assert!(was_current(&folder, "") && !was_current(&folder, " --force"));
    folder.blas_run("true");
    assert_eq!(folder.calibration_files().len(), 1);

    folder.shell("echo >> one.so");
    let job = folder.blas_run(&format!("--no-calibrate {}", products("130,130,130")));
    assert_eq!(job.blas()["libraries"][0]["calibrated"], false);
    let job = folder.blas_run(&products("130,130,130"));
    assert_eq!(job.blas()["libraries"][0]["calibrated"], true);
    assert_eq!(folder.calibration_files().len(), 2);

    assert!(!was_current(&folder.and("FAKE_GPU_NAME", "NVIDIA T4"), ""));
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn another_gpus_or_processors_calibration_sends_nothing_to_this_one() {
    let job = format!("--no-calibrate --reproducible {}", products("256,256,256"));
    calibrated(0.0)
        .and("FAKE_GPU_NAME", "NVIDIA T4")
        .blas_run(&job)
        .assert_calls("", "too-small 6");
    let folder = calibrated(0.0);
    folder.change_calibration(|stored| stored["processor"]["model"] = "another".into());
    folder.blas_run(&job).assert_calls("", "too-small 6");
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn a_damaged_or_newer_calibration_is_named_and_not_used() {
    let folder = calibrated(0.0);
    folder.change_calibration(|stored| stored["format"] = 2.into());
    let job = folder.blas_run(&format!("--reproducible {}", products("256,256,256")));
    assert!(job.on_gpu().is_empty() && job.had_problem("it has format 2"));
    std::fs::write(&folder.calibration_files()[0], "{\"format\": 1, \"rout").unwrap();
    assert!(folder.blas_run(&products("256,256,256")).had_problem("it is damaged"));
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn a_stored_calibration_of_format_1_still_decides() {
    let folder = calibrated(0.0);
    folder.change_calibration(|stored| {
        let old = include_str!("../fixtures/blas-calibration-1.json");
        let mut old: Value = serde_json::from_str(old).unwrap();
        for key in ["processor", "gpu", "library"] {
            old[key] = stored[key].take();
        }
        *stored = old;
    });
    let job = |sizes| folder.blas_run(&format!("--reproducible {}", products(sizes)));
    job("128,128,128").assert_calls("", "too-small 6");
    let large = job("900,900,900");
    large.assert_calls("dgemm 6", "");
    assert_eq!(large.blas()["libraries"][0]["calibrated"], true);
}

#[test]
#[ignore = "needs OpenBLAS"]
fn a_gpu_that_is_absent_or_computes_wrongly_leaves_no_calibration() {
    for (folder, reason) in [
        (without_gpu(), "there is no NVIDIA driver"),
        (with_gpu().and("FAKE_FAULT", "wrong"), "the GPU's dgemm differs from the CPU's"),
        (with_gpu().and("FAKE_FAULT", "crash 3"), "ended unexpectedly"),
    ] {
        let done = folder.run(CALIBRATE);
        assert!(done.status == 2 && done.stdout.contains(reason), "{}", done.stdout);
        assert_eq!(folder.calibration_files(), [] as [PathBuf; 0]);
    }
}

#[test]
#[ignore = "needs OpenBLAS"]
fn bench_times_both_sides_and_says_where_each_size_ran() {
    let folder = calibrated(0.0).and("FAKE_CALL_MS", "70");
    let done = folder.run("--json blas bench --library one.so --sizes 256,64");
    let points = done.json()["evidence"]["blas"]["curves"][0]["points"].take();
    assert_eq!([&points[0]["on_gpu"], &points[1]["on_gpu"]], [false, true]);
    assert!(points[0]["forced_seconds"].is_f64() && points[1]["gpuwhy_seconds"].is_f64());
    assert!(points[1]["cpu_seconds"].as_f64().unwrap() >= 0.07);
    assert!(done.skips("NVBLAS"));

    // Any library with that name and a dgemm can stand in for NVBLAS.
    folder.shell("cp one.so ../driver/libnvblas.so.13");
    let text = folder.run("blas bench --library one.so --sizes 256").stdout;
    assert!(text.contains("Its best") && text.contains("as fast as NVBLAS"), "{text}");
}

#[test]
fn wrong_requests_are_refused_with_their_cause() {
    let folder = with_gpu();
    for (arguments, cause) in [
        ("bench --routine daxpy", "choose from sgemm"),
        ("bench --routine dpotrf --shape flat", "dpotrf has only square"),
        ("bench --sizes 0", "not in 1..=100000"),
        ("bench --library one.so --routine dsyrk", "it has no dsyrk"),
        ("calibrate --library missing.so", "cannot read missing.so"),
        ("calibrate --library compare.py", "invalid ELF header"),
        ("calibrate --library ../driver/libnvidia-ml.so.1", "no level-3 BLAS"),
    ] {
        let done = folder.run(&format!("blas {arguments}"));
        let text = (done.stdout + &done.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(done.status == 2 && text.contains(cause), "{arguments}: {text}");
    }
}
