//! Calls that go through the whole engine give the right results. The GPU is a mock.

use crate::fake_gpu::*;

fn netlib_input(name: &str) -> String {
    std::fs::read_to_string(system(name)).unwrap()
}

/// The programs exit with 0 whatever they find, so their verdicts are counted.
fn level_3_programs_pass(letter: char, routines: usize) {
    // The CBLAS programs need a variable that only the reference library has.
    let folder = with_gpu().tiled(5).and("GPUWHY_TEST_BLAS_PANEL", "2");
    let path = format!("{}:{}", system("blas"), folder.0.text("driver"));
    let folder = folder.and("LD_LIBRARY_PATH", &path);
    for (program, input, verdicts) in [
        (format!("xblat3{letter}"), format!("{letter}blat3.in"), 2),
        (format!("x{letter}cblat3"), format!("{letter}in3"), 3),
    ] {
        let mut command =
            folder.blas_command(&format!("--offload always {}", system("blas/") + &program));
        let job = folder.profile(&mut command, netlib_input(&format!("blas/{input}")).as_bytes());
        let summary = folder.path(&format!("{letter}blat3.out"));
        let text = std::fs::read_to_string(&summary).unwrap_or_default() + &job.output;
        drop(std::fs::remove_file(summary));
        assert_eq!(text.matches("PASSED").count(), verdicts * routines, "{text}");
        assert_eq!(job.routines().len(), routines);
        for routine in job.routines() {
            assert!(routine["gpu_calls"].as_u64().unwrap() > 500, "{routine}");
        }
        // Empty matrices and alpha = 0 count as too small.
        let reasons = job.on_cpu().replace(|c: char| c.is_ascii_digit() || c == ' ', "");
        assert_eq!(reasons, "invalid,too-small");
    }
}

#[test]
#[ignore = "needs netlib's test programs"]
fn the_netlib_programs_pass_in_single_precision() {
    level_3_programs_pass('s', 6);
}

#[test]
#[ignore = "needs netlib's test programs"]
fn the_netlib_programs_pass_in_double_precision() {
    level_3_programs_pass('d', 6);
}

#[test]
#[ignore = "needs netlib's test programs"]
fn the_netlib_programs_pass_for_complex_numbers() {
    level_3_programs_pass('c', 9);
}

#[test]
#[ignore = "needs netlib's test programs"]
fn the_netlib_programs_pass_for_double_complex_numbers() {
    level_3_programs_pass('z', 9);
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn nothing_but_the_result_is_read_or_written_at_any_shape() {
    for (sizes, tile) in [("37,29,23", 99), ("37,29,23", 11), ("6,5,90", 99), ("90,7,9", 99)] {
        let job = with_gpu().tiled(tile).compare(sizes);
        assert_eq!((job.output.trim(), job.routines().len(), job.on_cpu()), ("462", 60, "".into()));
    }
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn a_call_larger_than_the_memory_is_tiled_unless_it_is_a_factorisation() {
    let folder = with_gpu().and("GPUWHY_BLAS_MEMORY_MIB", "1").and("COMPARE_EVERY", "9");
    let job = folder.compare("400,410,420 dgemm dtrsm zherk dpotrf");
    job.assert_calls("dgemm 2, dtrsm 3, zherk 1", "no-room 1");
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn integers_of_64_bits_work_under_their_own_names_and_the_plain_ones() {
    let folder = with_gpu().tiled(11).and("COMPARE_EVERY", "5");
    let libraries = std::fs::read_dir(format!("{PROJECT}/.test-tools/numpy-2/numpy.libs")).unwrap();
    let mut libraries = libraries.map(|file| file.unwrap().path().display().to_string());
    let of_wheel = libraries.find(|file| file.contains("openblas")).unwrap();
    let of_debian = system("openblas64-pthread/libopenblas64.so.0");
    for library in [format!("{of_wheel} scipy_{{}}_64_"), format!("{of_debian} {{}}_")] {
        let job = folder.run_forced(&format!("python3 compare.py {library} 21,19,17"));
        assert_eq!((job.routines().len(), job.on_cpu()), (60, "".into()));
        let job = folder.run_forced(&format!("python3 decompositions.py {library} 9,7,3"));
        assert_eq!(job.on_gpu().split(", ").count(), 44);
    }
}

#[test]
#[ignore = "needs R and OpenBLAS"]
fn r_multiplies_and_factorises_on_the_gpu() {
    let job = with_gpu().tiled(24).run_forced("Rscript algebra.R 60 1");
    job.assert_calls("dgecon 1, dgemm 1, dgesv 1, dgetrf 1, dpotrf 1, dsyrk 1", "");
    assert_eq!(job.output.lines().count(), 5);
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn the_wheels_of_numpy_and_scipy_use_the_gpu() {
    let folder = with_gpu().tiled(24);
    let of_numpy = "dgemm 1, dgesv 1, dgetrf 1, dpotrf 1, dsyrk 1, sgemm 1, zgemm 1";
    folder.run_forced("python3 scenarios.py numpy_algebra").assert_calls(of_numpy, "");
    folder
        .run_forced("python3 scenarios.py scipy_algebra")
        .assert_calls("dgetrf 1, dgetrs 1, dtrsm 1", "");
    let old = folder.and("PYTHONPATH", &format!("{PROJECT}/.test-tools/numpy-1"));
    old.run_forced("python3 scenarios.py numpy_algebra").assert_calls(of_numpy, "");
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn numpy_warns_of_an_overflow_or_a_new_nan_as_it_does_on_the_cpu() {
    let (folder, warns) = (with_gpu().tiled(24), "python3 scenarios.py warns");
    let job = folder.run_forced(warns);
    job.assert_calls("dgemm 5, sgemm 5, zgemm 3", "");
    assert_eq!(job.output, folder.blas_run(&format!("--offload never {warns}")).output);
    assert_eq!(["overflow", "invalid"].map(|word| job.output.matches(word).count()), [3, 4]);
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn matrices_may_be_in_the_gpus_memory_whatever_their_size() {
    let compare =
        format!("python3 compare.py {} {{}}_ 9,8,7 dgemm zherk strsm ctrmm dsyr2k", openblas());
    for every in ["1", "2"] {
        let job = with_gpu().and("COMPARE_ON_GPU", every).blas_run(&compare);
        job.assert_calls("ctrmm 24, dgemm 18, dsyr2k 8, strsm 24, zherk 8", "");
        assert_eq!(job.blas()["gpu"]["name"], "NVIDIA L40S");
    }
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn the_gpus_of_an_nvblas_file_share_a_call() {
    for (list, tile) in [("0 1", 99), ("ALL", 11), ("1 7 0 1", 99)] {
        let folder = with_gpu().tiled(tile).with_nvblas_conf(&format!("NVBLAS_GPU_LIST {list}"));
        let job = folder.compare("37,29,23");
        assert_eq!((job.output.trim(), job.on_cpu()), ("462", "".into()));
        assert!(folder.gpu_log().contains("first") && folder.gpu_log().contains("second"));
        assert!(job.report.stderr.contains("large products also use GPU"), "{}", job.report.stderr);
    }
    let folder =
        with_gpu().with_nvblas_conf("NVBLAS_GPU_LIST 0 1").and("GPUWHY_BLAS_DEVICES", "0,1");
    folder.compare("37,29,23 dgemm");
    assert!(!folder.gpu_log().contains("second"));
}

#[test]
fn the_library_exports_the_routines_names_and_nothing_else() {
    let folder = without_gpu();
    let names = folder.output(
        "gpuwhy blas install installed > /dev/null; nm -D --defined-only -j installed/lib/libgpuwhy_blas.so",
    );
    assert_eq!(names.lines().count(), 30 * 11 + 74 * 6 + 2);
    let of = |routine| names.lines().filter(|name| name.contains(routine)).collect::<Vec<_>>();
    assert_eq!(
        of("zher2k").join(" "),
        "cblas_zher2k cblas_zher2k64_ cblas_zher2k_64 scipy_cblas_zher2k scipy_cblas_zher2k64_ \
         scipy_zher2k_ scipy_zher2k_64_ zher2k zher2k_ zher2k_64 zher2k_64_"
    );
    assert_eq!(of("spotri").len(), 6);
}
