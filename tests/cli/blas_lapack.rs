//! Solvers and decompositions keep LAPACK's contract, and R's. The GPU is a mock.

use crate::fake_gpu::*;

const LEVEL_3: [&str; 9] =
    ["gemm", "symm", "hemm", "syrk", "herk", "syr2k", "her2k", "trmm", "trsm"];

/// Returns the number of verdicts, and the routines that ran on the GPU. The programs exit with 0
/// whatever they find.
fn netlib(program: &str, input: &str, disabled: &[&str]) -> (usize, String) {
    let folder = with_gpu().tiled(32).and("GPUWHY_TEST_BLAS_PANEL", "16");
    let path = format!("{}:{}:{}", system("blas"), system("lapack"), folder.0.text("driver"));
    let disabled: String =
        disabled.iter().map(|name| format!("{}{name},", &program[7..])).collect();
    let folder = folder.and("LD_LIBRARY_PATH", &path).and("GPUWHY_BLAS_DISABLE", &disabled);
    let mut command = folder.blas_command("--offload always sh -c");
    command.arg(format!("ulimit -s unlimited; {}", system(&format!("lapack/{program}"))));
    let job = folder.profile(&mut command, input.as_bytes());
    assert!(!job.output.contains("fail") && !job.on_cpu().contains("failed"), "{}", job.output);
    let offloaded = job.routines().into_iter().filter(|routine| routine["gpu_calls"] != 0);
    let names: Vec<_> = offloaded.map(|it| it["name"].as_str().unwrap()[1..].to_owned()).collect();
    (job.output.matches("passed").count(), names.join(" "))
}

fn input(name: &str) -> String {
    std::fs::read_to_string(system(&format!("lapack/{name}"))).unwrap()
}

/// Its QR tests make two million tiny products, which would take minutes.
#[test]
#[ignore = "needs netlib's test programs"]
fn all_of_lapacks_linear_equation_and_least_squares_tests_pass() {
    let names = "getrf getrs gesv potrf potri gecon potrs posv geqrf orgqr ormqr gels gelsd gesvd";
    assert_eq!(netlib("xlintstd", &input("dtest.in"), &LEVEL_3), (86, names.to_owned()));
}

#[test]
#[ignore = "needs netlib's test programs"]
fn the_lapack_tests_of_the_offloaded_solvers_pass_with_every_call_on_the_gpu() {
    for letter in ['s', 'z'] {
        let is_wanted = |line: &&str| {
            !line.starts_with(['S', 'D', 'Z']) || ["at", "GE", "PO"].contains(&&line[1..3])
        };
        let whole = input(&format!("{letter}test.in"));
        let wanted: String = whole.split_inclusive('\n').filter(is_wanted).collect();
        let (verdicts, names) = netlib(&format!("xlintst{letter}"), &wanted, &[]);
        assert_eq!(verdicts, 8);
        assert!(names.starts_with("gemm") && names.contains("getrs gesv potrf potri"), "{names}");
    }
}

#[test]
#[ignore = "needs netlib's test programs"]
fn lapacks_eigenvalue_and_singular_value_tests_pass() {
    for (program, file, verdicts, names) in [
        ("xeigtstd", "sep.in", 11, "orgqr ormqr syevd syevr syev"),
        ("xeigtstc", "sep.in", 11, "ungqr unmqr heevd heevr heev"),
        ("xeigtstd", "svd.in", 16, "geqrf orgqr ormqr gesdd gesvd"),
    ] {
        assert_eq!(netlib(program, &input(file), &LEVEL_3), (verdicts, names.to_owned()));
    }
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn every_job_of_every_decomposition_writes_what_lapack_does_and_no_more() {
    for sizes in ["23,17,5", "12,31,20"] {
        let job = with_gpu().tiled(99).decompose(sizes);
        // Those are the calls for left eigenvectors.
        assert_eq!(
            (job.output.trim(), job.routines().len(), job.on_cpu()),
            ("208", 44, "unsupported 8".into())
        );
    }
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn numpy_decomposes_on_the_gpu() {
    let old = with_gpu().and("PYTHONPATH", &format!("{PROJECT}/.test-tools/numpy-1"));
    for folder in [with_gpu(), old] {
        let job = folder.run_forced("python3 scenarios.py numpy_decompositions");
        job.assert_calls("dgeev 1, dgelsd 1, dgeqrf 1, dgesdd 1, dorgqr 1, dsyevd 1", "");
    }
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn numpys_own_copies_stay_right_when_threads_share_them() {
    let folder = with_gpu().and("GPUWHY_BLAS_THREADS", "3");
    folder.run_forced("python3 scenarios.py large_copies").assert_calls("dgeqrf 3, zgeqrf 2", "");
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn small_singular_values_are_kept_even_if_the_fast_method_loses_them() {
    for fault in ["", "inexact"] {
        let job = with_gpu()
            .and("FAKE_FAULT", fault)
            .run_forced("python3 scenarios.py keeps_small_singular_values");
        job.assert_calls("dgeqrf 2, dgesdd 3, dorgqr 2", "");
    }
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn a_nan_a_lost_rank_or_an_extreme_scale_is_left_to_the_cpu() {
    with_gpu()
        .run_forced("python3 scenarios.py fails_as_on_the_cpu")
        .assert_calls("dgesdd 1", "singular 4");
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn a_decomposition_that_fails_halfway_is_redone_on_the_cpu() {
    for routine in ["dgeqrf", "dorgqr", "dgels", "zsyevd", "dgelsd"] {
        let job = with_gpu()
            .tiled(99)
            .and("FAKE_FAULT", "fail 16")
            .decompose(&format!("50,45,20 {routine}"));
        assert!(job.on_gpu().is_empty() && job.on_cpu().starts_with("failed"), "{routine}");
    }
    let job = with_gpu().and("GPUWHY_BLAS_MEMORY_MIB", "1").decompose("190,190,9 dgesdd");
    job.assert_calls("dgesdd 1", "no-room 3");
}

#[test]
#[ignore = "needs R and OpenBLAS"]
fn rs_models_have_the_same_ranks_pivots_and_coefficients() {
    let folder = with_gpu().tiled(99);
    folder.blas_run("--offload never Rscript models.R 30");
    let job = folder.run_forced("Rscript models.R 30");
    let on_gpu = "dgeev 1, dgemm 1, dgesdd 2, dpotri 1, dqrdc2 3, dqrls 9, dsyevr 1";
    job.assert_calls(on_gpu, "singular 5, unsupported 1");
    assert_eq!(job.blas()["libraries"].as_array().unwrap().len(), 1);
}

#[test]
#[ignore = "needs R and OpenBLAS"]
fn rs_large_vectors_get_huge_pages_once_it_has_used_the_gpu() {
    let folder = with_gpu();
    let script = "advised <- function() sum(grepl('^VmFlags.* hg', readLines('/proc/self/smaps')))
        before <- numeric(5e6); first <- advised(); product <- diag(9) %*% diag(9)
        after <- numeric(5e6); cat(first, advised() > 0)";
    folder.0.write("work/large.R", script);
    let has_them = std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists();
    assert_eq!(
        folder.run_forced("Rscript large.R").output,
        if has_them { "0 TRUE" } else { "0 FALSE" }
    );
    assert_eq!(folder.blas_run("--offload never Rscript large.R").output, "0 FALSE");
}

#[test]
fn another_librarys_routine_that_is_named_like_one_of_rs_is_left_alone() {
    let folder = with_gpu();
    folder.0.write("work/own.c", "int dqrls_(int n) { return n + 1; }");
    folder.0.write("work/main.c", "int dqrls_(int); int main() { return dqrls_(41) != 42; }");
    folder.shell("cc -shared -fPIC own.c -o libown.so; cc main.c ./libown.so -o main");
    folder.run_forced("./main").assert_calls("", "");
}
