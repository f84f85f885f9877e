//! Results stay right whatever happens to the GPU or in the program. Each job checks its results.

use crate::fake_gpu::*;
use crate::support::{eventually, run};

const ONCE: &str = "python3 scenarios.py once";

/// The whole path, from a C program to the GPU and back, with nothing installed but a compiler.
#[test]
fn a_c_program_gets_its_product_from_the_cpu_the_gpu_or_the_fallback() {
    let folder = with_gpu().and("FAKE_LAPACK", "./libproduct.so");
    let source = format!("{PROJECT}/tests/mocks/product.c");
    folder.shell(&format!(
        "cc -shared -fPIC -DLIBRARY '{source}' -o libproduct.so; cc '{source}' ./libproduct.so -o product"
    ));
    for (offload, fault, on_gpu, on_cpu) in [
        ("auto", "", "", "too-small 1"),
        ("always", "", "dgemm 1", ""),
        ("always", "no-device", "", "no-gpu 1"),
        ("always", "fail 1", "", "failed 1"),
        ("always", "crash 1", "", "failed 1"),
    ] {
        let mut command = folder.blas_command(&format!("--offload {offload} ./product"));
        let job = folder.profile(command.env("FAKE_FAULT", fault), b"");
        job.assert_calls(on_gpu, on_cpu);
        assert_eq!(job.output, "42\n");
    }
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn without_a_usable_gpu_the_cpu_computes_and_the_reason_is_given() {
    let without_cublas = with_gpu().and("GPUWHY_BLAS_CUDA", "/nonexistent");
    for (folder, reason) in [
        (without_gpu(), "there is no NVIDIA driver"),
        (without_cublas, "cuBLAS was not found"),
        (with_gpu().and("FAKE_FAULT", "no-device"), "CUDA_ERROR_NO_DEVICE"),
        (with_gpu().and("FAKE_FAULT", "exclusive"), "admits only one process"),
        (with_gpu().and("GPUWHY_BLAS_DEVICES", "5"), "GPU 5 was asked for"),
    ] {
        let job = folder.run_forced(ONCE);
        job.assert_calls("", "no-gpu 1");
        assert!(job.had_problem(reason), "{}", job.report.stderr);
    }
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn an_exclusive_gpu_is_used_when_it_is_named() {
    let job = with_gpu().and("FAKE_FAULT", "exclusive").run_forced(&format!("--device 1 {ONCE}"));
    job.assert_calls("dgemm 1", "");
    assert_eq!(job.blas()["gpu"]["device"], 1);
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn what_the_gpu_cannot_do_stays_on_the_cpu() {
    with_gpu().and("FAKE_FAULT", "full").run_forced(ONCE).assert_calls("", "no-room 1");
    let lowered = with_gpu().and("NVIDIA_TF32_OVERRIDE", "1");
    lowered.compare("9,9,9 sgemm dgemm").assert_calls("dgemm 18", "precision 18");
    let folder = with_gpu();
    folder.shell("rm ../driver/libcusolver.so.12");
    folder.compare("9,9,9 dgetrf dgemm").assert_calls("dgemm 18", "no-cusolver 1");
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn a_call_that_fails_after_part_of_its_result_is_finished_on_the_cpu() {
    for fault in ["fail 9", "crash 9", "hang 9"] {
        let folder = with_gpu().tiled(30).and("FAKE_FAULT", fault).and("COMPARE_EVERY", "99");
        let folder = folder.and("GPUWHY_TEST_DEADLINE_MS", "3000");
        let routines = match fault {
            "hang 9" => &["dgemm"][..],
            _ => &["dgemm", "zherk", "dsymm", "dtrsm", "ctrmm", "dgetrf", "dgesv", "dpotrf"],
        };
        for routine in routines {
            folder.compare(&format!("50,50,50 {routine} {routine}")).assert_calls("", "failed 2");
        }
    }
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn a_singular_matrix_is_reported_by_the_programs_own_lapack() {
    with_gpu()
        .tiled(24)
        .run_forced("python3 scenarios.py singular")
        .assert_calls("dgemm 1", "singular 2");
    let job = with_gpu().tiled(24).run_forced("python3 scenarios.py not_finite");
    job.assert_calls("dgetrf 1, sgetrf 1", "singular 4");
}

#[test]
#[ignore = "needs R and OpenBLAS"]
fn r_survives_an_invalid_call() {
    let folder = with_gpu();
    let call = r#"void wrong(int *n) { int info; dpotrf_("U", n, 0, n, &info); }"#;
    folder.shell(&format!(
        "echo '{call}' | cc -std=c89 -w -shared -fPIC -xc - -o wrong.so -l:liblapack.so.3"
    ));
    let script = r#"
        dyn.load("wrong.so")
        stopifnot(inherits(try(.C("wrong", -1L)), "try-error"), diag(9) %*% diag(9) == diag(9))
    "#;
    folder.0.write("work/invalid.R", script);
    folder.run_forced("Rscript invalid.R").assert_calls("dgemm 1", "invalid 1");
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn the_programs_forks_threads_signals_and_descriptors_are_undisturbed() {
    for (scenario, on_gpu, on_cpu) in [
        ("forks", "dgemm 2", "forked 1"),
        ("threads", "dgemm 16", ""),
        ("takes_signals", "dgemm 5", ""),
        ("reuses_descriptors", "dgemm 2", ""),
        ("closes_streams", "dgemm 1", ""),
        ("leaves_no_trace", "dgemm 1", ""),
    ] {
        with_gpu()
            .tiled(24)
            .run_forced(&format!("python3 scenarios.py {scenario}"))
            .assert_calls(on_gpu, on_cpu);
    }
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn an_idle_gpu_is_released_and_used_again() {
    let folder = with_gpu().and("GPUWHY_BLAS_IDLE_SECONDS", "3");
    let gone =
        "while grep -qs '^State:.[^Z]' /proc/$(awk '/allocate/ { print $2 }' ../gpu.log)/status";
    folder.0.write("work/wait", format!("{gone}; do sleep 0.1; done"));
    folder.shell("chmod +x wait");
    folder.run_forced("python3 scenarios.py idles ./wait").assert_calls("dgemm 2", "");
    assert!(folder.gpu_log().starts_with("start allocate first release start allocate"));
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn the_gpu_process_ends_with_a_program_that_is_killed() {
    let folder = with_gpu();
    let mut command = folder.blas_command("--offload always python3 scenarios.py idles");
    assert_eq!(run(command.arg("kill -9 $PPID"), b"").status, 128 + 9);
    let log = String::from_utf8(folder.read("../gpu.log")).unwrap();
    let status = format!("/proc/{}/status", log.split_whitespace().nth(1).unwrap());
    eventually(|| !std::fs::read_to_string(&status).is_ok_and(|text| !text.contains("zombie")));
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn small_calls_start_nothing_and_print_nothing() {
    let folder = with_gpu();
    folder.shell("gpuwhy blas install installed");
    let before = folder.gpu_log();
    let mut python = std::process::Command::new(folder.path("installed/bin/python3"));
    python.args(["scenarios.py", "starts_nothing"]).current_dir(folder.path(""));
    let done = run(python.env_clear().envs(folder.0.variables()), b"");
    assert_eq!((done.status, done.stdout + &done.stderr), (0, String::new()));
    assert_eq!(folder.gpu_log(), before);
}

#[test]
#[ignore = "needs OpenBLAS"]
fn threads_may_be_cancelled_or_fork_and_errors_may_jump_out_of_a_call() {
    let folder = with_gpu();
    folder
        .shell(&format!("cc -w -std=gnu11 scenarios.c -o scenarios -pthread -ldl {}", openblas()));
    for scenario in ["cancels", "forks", "never-forks"] {
        assert_eq!(folder.run_forced(&format!("./scenarios {scenario}")).on_cpu(), "");
    }
    let jumps = folder.and("GPUWHY_BLAS_DISABLE", "dgecon").run_forced("./scenarios jumps");
    assert_eq!(jumps.on_gpu(), "dgemm 2");
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn another_rounding_mode_or_a_limit_on_file_sizes_keeps_a_call_on_the_cpu() {
    let folder = with_gpu();
    folder
        .run_forced("python3 scenarios.py rounds_both_ways")
        .assert_calls("dgemm 1", "precision 2");
    let mut limited = folder.blas_command("--offload always sh -c");
    let job = folder.profile(limited.arg(format!("ulimit -f 50000; {ONCE}")), b"");
    job.assert_calls("", "no-gpu 1");
    assert!(job.had_problem("ulimit -f"));
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn messages_never_go_into_a_data_file_and_the_log_survives_a_change_of_folder() {
    let folder = with_gpu().and("GPUWHY_BLAS_TRACE", "1");
    folder.run_forced("python3 scenarios.py reuses_standard_error").assert_calls("dgemm 1", "");
    let folder = folder.and("GPUWHY_BLAS_LOG", "calls.log");
    folder.run_forced("python3 scenarios.py changes_folder");
    assert!(String::from_utf8(folder.read("calls.log")).unwrap().contains("dgemm[gpu]"));
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn an_extension_keeps_its_lapack_when_another_is_loaded_later() {
    let folder = with_gpu();
    let source = "void dgetrf_(); int pivots_are_wide() { long n = 2, p[2] = {0}, info = 0;
        double a[] = {1, 2, 3, 4}; dgetrf_(&n, &n, a, &n, p, &info); return p[0] == 2 && p[1] == 2; }";
    folder.0.write("work/extension.c", source);
    let wide = system("openblas64-pthread");
    folder.shell(&format!(
        "cc -std=gnu11 -shared -fPIC extension.c -o extension.so {wide}/libopenblas64.so.0"
    ));
    let job = format!("python3 scenarios.py loads_another_lapack_later {}", openblas());
    folder.blas_run(&job).assert_calls("", "too-small 1");
}
