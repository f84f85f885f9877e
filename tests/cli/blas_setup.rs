//! The findings of `blas run`, the launchers, and NVBLAS's file.

use std::process::Command;

use crate::fake_gpu::*;
use crate::support::{Run, run};
use crate::toolkit::Folder;

impl Folder {
    /// With the launchers of `installed` first on the path.
    fn launch(&self, installed: &str, script: &str) -> Run {
        let script = format!("PATH=\"$PWD/{installed}/bin:$PATH\"; {script}");
        let mut shell = Command::new("/bin/sh");
        shell.args(["-ec", &script]).env_clear().envs(self.0.variables());
        run(shell.current_dir(self.path("")), b"")
    }

    pub fn with_nvblas_conf(self, lines: &str) -> Self {
        self.0.write("work/user.conf", lines);
        let file = self.0.text("work/user.conf");
        self.and("NVBLAS_CONFIG_FILE", &file)
    }
}

#[test]
fn the_job_keeps_its_streams_and_its_exit_status() {
    let folder = without_gpu();
    let done = run(folder.command("blas run sh -c").arg("cat; exit 7"), b"given");
    assert_eq!((done.status, done.stdout.as_str()), (7, "given"));
    assert_eq!(folder.run("blas run no-such-command").status, 127);
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn the_table_lists_calls_sizes_places_and_reasons() {
    let folder = with_gpu().and("GPUWHY_BLAS_DISABLE", "SSYRK");
    let job = folder.compare("9,8,7 dgemm ssyrk");
    let text = job.report.stderr.split_whitespace().collect::<Vec<_>>().join(" ");
    for words in ["dgemm 18 18", "9 x 8 x 7", "8 on the CPU: turned off", "18 of 26 calls ran"] {
        assert!(text.contains(words), "{text}");
    }
    let saved = folder.run("explain report.json").stdout;
    assert!(saved.contains("18 of 26 calls ran"), "{saved}");
}

#[test]
#[ignore = "needs R and OpenBLAS"]
fn a_job_that_never_calls_the_blas_is_told_why() {
    let folder = with_gpu();
    folder.0.write("work/missing.R", "a <- matrix(NA_real_, 50, 50); b <- a %*% a");
    let job = folder.blas_run("Rscript missing.R");
    assert!(job.report.says("blas-not-intercepted", "fix", "matprod"));
    assert_eq!(job.blas()["routines"], serde_json::json!([]));
    folder.shell("echo 'int main() {}' | cc -static -xc - -o static");
    assert!(folder.blas_run("./static").report.says("blas-not-intercepted", "summary", "static"));
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn every_one_of_many_small_calls_is_counted() {
    let job = with_gpu().blas_run("python3 product.py 20 5000");
    job.assert_calls("", "too-small 5000");
    assert_eq!(job.report.notes(), ["blas-calls-too-small"]);
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn a_missing_gpu_is_named_and_not_the_size_of_the_calls() {
    let job = without_gpu().blas_run("python3 product.py 20 50");
    assert_eq!(job.report.notes(), ["gpu-not-visible"]);
}

#[test]
#[ignore = "needs R and OpenBLAS"]
fn the_reference_blas_is_a_finding_and_openblas_is_not() {
    let is_slow = |folder: Folder| {
        let job = folder.blas_run("Rscript algebra.R 20 1").report;
        [job.alarms(), job.notes()].concat().contains(&"blas-unoptimized".to_owned())
    };
    let on = |folders: String| without_gpu().and("R_LD_LIBRARY_PATH", &folders);
    assert!(is_slow(on(format!("{}:{}", system("blas"), system("lapack")))));
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        let kernels = |name| on(system("openblas-pthread")).and("OPENBLAS_CORETYPE", name);
        assert!(is_slow(kernels("Prescott")) && !is_slow(kernels("Haswell")));
    }
}

#[test]
#[ignore = "needs R, NumPy and OpenBLAS"]
fn launchers_offload_from_any_folder_without_gpuwhy_on_the_path() {
    for name in ["plain", "it's mine"] {
        let folder = with_gpu().and("GPUWHY_BLAS_OFFLOAD", "always").and("GPUWHY_BLAS_TRACE", "1");
        assert_eq!(run(folder.command("blas install").arg("first"), b"").status, 0);
        std::fs::rename(folder.path("first"), folder.path(name)).unwrap();
        for job in
            ["python3 product.py 30 1", "Rscript algebra.R 30 1", "R -s -f algebra.R --args 30 1"]
        {
            let done = folder.launch(name, job);
            assert!(
                done.status == 0 && done.stderr.contains("dgemm[gpu]: m=30"),
                "{}",
                done.stderr
            );
        }
    }
}

#[test]
fn a_launcher_passes_on_arguments_and_other_preloads_but_not_nvblas() {
    let folder = without_gpu();
    folder.0.write(
        "work/bin/rsession",
        "#!/bin/sh\nprintf '%s|' \"$@\" \"$LD_PRELOAD\" \"$GPUWHY_BLAS_REPRODUCIBLE\"",
    );
    folder.shell("chmod +x bin/rsession; cp one.so libnvblas.so; gpuwhy blas install a; gpuwhy blas install --reproducible b");
    let done = folder.launch(
        "b",
        "PATH=$PATH:a/bin:bin LD_PRELOAD='./libnvblas.so ./one.so' rsession 'a b' '' '*'",
    );
    let library = folder.path("b/lib/libgpuwhy_blas.so");
    assert_eq!(done.stdout, format!("a b||*|{}:./one.so|1|", library.display()));
    let done = folder.launch("b", "rsession");
    assert!(done.status == 127 && done.stderr.contains("rsession was not found"));
}

#[test]
fn installing_again_works_and_never_replaces_another_program() {
    let folder = without_gpu();
    folder.shell("gpuwhy blas install installed; gpuwhy blas install installed; mkdir -p venv/bin; echo real > venv/bin/python");
    let before = folder.tree("venv");
    for (name, cause) in [("venv", "is not gpuwhy's"), ("a:b", "cannot name")] {
        let done = folder.run(&format!("blas install {name}"));
        assert!(done.status == 2 && done.stderr.contains(cause), "{}", done.stderr);
    }
    assert_eq!(folder.tree("venv"), before);
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn an_nvblas_file_is_honoured_and_its_other_keywords_get_a_note() {
    let folder = with_gpu().with_nvblas_conf(
        "NVBLAS_CPU_BLAS_LIB ./one.so\r\nNVBLAS_GPU_LIST 1\r\nNVBLAS_LOGFILE blas.log\r\n\
         NVBLAS_TRACE_LOG_ENABLED\r\nNVBLAS_GPU_DISABLED_DGEMM\r\nNVBLAS_TILE_DIM 2048\r\n",
    );
    let job = folder.compare("9,8,7 dgemm dsyrk");
    job.assert_calls("dsyrk 8", "disabled 18");
    assert_eq!(job.blas()["gpu"]["device"], 1);
    assert!(job.blas()["libraries"][0]["path"].as_str().unwrap().ends_with("one.so"));
    let log = String::from_utf8(folder.read("blas.log")).unwrap();
    assert_eq!((log.matches("dgemm[cpu]").count(), log.matches("dsyrk[gpu]").count()), (18, 8));
    assert!(job.report.says("nvblas-misconfigured", "summary", "sets NVBLAS_TILE_DIM"));
    assert!(job.report.notes().contains(&"nvblas-misconfigured".to_owned()));
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn a_broken_nvblas_file_does_not_break_the_job() {
    let job = with_gpu().with_nvblas_conf("NVBLAS_CPU_BLAS_LIB /gone.so\n").compare("9,8,7 dsyrk");
    job.assert_calls("dsyrk 8", "");
    assert!(job.had_problem("NVBLAS_CPU_BLAS_LIB is not used"));
}

#[test]
#[ignore = "needs OpenBLAS"]
fn check_validates_an_nvblas_set_up() {
    let check = |lines: &str, preload: &str| {
        let folder =
            Folder::on(crate::fake_machine::FakeMachine::with_gpus(1), &[("libnvblas.so", "")]);
        folder.0.write("etc/ld.so.preload", preload);
        folder.with_nvblas_conf(lines).run("--json check")
    };
    let good = format!("NVBLAS_CPU_BLAS_LIB {}\n", openblas());
    assert_eq!(check(&good, "./libnvblas.so").alarms(), [""; 0]);
    assert_eq!(check("", "").alarms(), [""; 0]);
    for (lines, preload, words) in [
        ("NVBLAS_GPU_LIST ALL".to_owned(), "./libnvblas.so", "has no NVBLAS_CPU_BLAS_LIB"),
        ("NVBLAS_CPU_BLAS_LIB /gone.so".to_owned(), "./libnvblas.so", "no such file"),
        ("NVBLAS_CPU_BLAS_LIB ./user.conf".to_owned(), "./libnvblas.so", "not a shared library"),
        (format!("{good}NVBLAS_GPU_LIST 3"), "./libnvblas.so", "lists GPU 3"),
        (format!("{good}NVBLAS_GPU_LIST=0"), "./libnvblas.so", "cannot be understood"),
        (good.clone(), "/gone/libnvblas.so", "does not exist"),
    ] {
        let done = check(&lines, preload);
        assert_eq!(done.alarms(), ["nvblas-misconfigured"], "{lines}");
        assert!(done.says("nvblas-misconfigured", "summary", words), "{}", done.stdout);
    }
}

#[test]
fn a_launcher_needs_no_tool_on_the_path_and_changes_no_other_variable() {
    let folder = without_gpu();
    folder.run("blas install installed");
    folder.shell("mkdir real; ln -s /usr/bin/env real/python3");
    let given = "folder=/data name=a program=b library=c a.b=d";
    let script = format!("env PATH=$PWD/installed/bin:$PWD/real {given} python3");
    let seen = folder.launch("installed", &script).stdout;
    assert!(given.split(' ').all(|pair| seen.lines().any(|line| line == pair)), "{seen}");
    assert!(seen.contains("libgpuwhy_blas.so") && !seen.contains("\ngpuwhy_"), "{seen}");
}

#[test]
#[ignore = "needs NumPy and OpenBLAS"]
fn an_invalid_gpu_list_and_a_bench_too_large_for_memory_are_reported() {
    let folder = with_gpu().and("GPUWHY_BLAS_DEVICES", "GPU-abc");
    assert!(folder.run_forced("python3 scenarios.py once").had_problem("GPUWHY_BLAS_DEVICES"));
    folder.0.write("proc/meminfo", "MemAvailable: 1000000 kB\n");
    let bench = folder.run(&format!("blas bench --library {} --sizes 100000", openblas()));
    assert!(bench.status == 2 && bench.stderr.contains("nothing was timed"), "{}", bench.stderr);
}
