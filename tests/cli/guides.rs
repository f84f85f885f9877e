//! Each guide of docs/guides, typed as it stands, on a made-up machine.

use std::process::Command;

use crate::fake_gpu::with_gpu;
use crate::fake_job::BUILT;
use crate::fake_machine::FakeMachine;
use crate::fake_server::{ACS_ON, port, server};
use crate::support::run;
use crate::toolkit::{PTX_ONLY, SM_90_ONLY, library, nvcc, ptxas};

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

struct Reader {
    page: String,
    machine: FakeMachine,
}

fn flat(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

impl Reader {
    fn of(guide: &str, machine: FakeMachine) -> Self {
        let page = std::fs::read_to_string(format!("{PROJECT}/docs/guides/{guide}.md")).unwrap();
        let reader = Self { page: page.replace(" \\\n   ", ""), machine };
        let gpuwhy = env!("CARGO_BIN_EXE_gpuwhy");
        reader.shell(&format!("mkdir bin; ln -s '{gpuwhy}' bin; ln -s '{PROJECT}/examples' ."));
        reader
    }

    /// Both streams.
    fn shell(&self, script: &str) -> String {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!("exec 2>&1; {script}")]).current_dir(self.machine.path(""));
        shell.env_clear().envs(self.machine.variables());
        let path = format!("{}:/usr/bin:/bin", self.machine.text("bin"));
        run(shell.env("PATH", path), b"").stdout
    }

    /// From now on `python3` plays these steps of tests/mocks/job.c.
    fn python_does(&self, steps: &str) {
        self.machine
            .write("bin/python3", format!("#!/bin/sh\nexec {}/job {steps}", BUILT.display()));
        self.shell("chmod +x bin/python3");
    }

    /// The page has the command. Its output and the page both have the phrases.
    #[track_caller]
    fn sees(&self, command: &str, phrases: &[&str]) -> String {
        assert!(self.page.contains(command), "the guide lacks {command}");
        // The mock computes on the CPU, so it gets small matrices, and a library of one routine.
        let output = flat(&self.shell(
            &command.replace("6000", "60").replace("/opt/R/lib/libopenblas.so.0", "work/one.so"),
        ));
        for phrase in phrases {
            assert!(output.contains(phrase), "no {phrase:?} in {output}");
            assert!(flat(&self.page).contains(phrase), "the guide lacks {phrase:?}");
        }
        output
    }

    /// For the commands that need no hardware.
    #[track_caller]
    fn sees_as_shown(&self, command: &str) {
        let (_, rest) = self.page.split_once(&format!("$ {command}\n")).unwrap();
        let output = self.shell(command);
        for part in rest.split("```").next().unwrap().split("...\n") {
            assert!(output.contains(part), "{part}\nis not in\n{output}");
        }
    }
}

#[test]
#[ignore = "needs nvcc"]
fn slow_start() {
    let machine =
        FakeMachine::for_jobs(1).with_driver("580.65.06").with("FAKE_CUDA_VERSION", "13000");
    machine.write(".dockerenv", "");
    machine.write("app/libcurand.so.10", library(PTX_ONLY));
    machine.write("rebuilt", nvcc(&format!("{SM_90_ONLY} main.cu")));
    let machine = machine.with("CUDA_HOME", ptxas("13.0").trim_end_matches("/bin/ptxas"));
    let reader = Reader::of("slow-start", machine);
    reader.sees("gpuwhy scan app", &["libcurand.so.10 jit"]);

    let scanned = reader.machine.run(&["scan", "--json", &reader.machine.text("app")]).json();
    let bytes = &scanned["evidence"]["binaries"][0]["coverage"]["sm_89"]["ptx_bytes"];
    reader.shell("mkdir -p ~/.nv/ComputeCache/a/b");
    reader.python_does(&format!(
        "load:app/libcurand.so.10 init context:0 jit:1.5:{bytes}:$HOME/.nv/ComputeCache/a/b/c kernels:900:100:0.1"
    ));
    reader.sees(
        "gpuwhy run -- python3 app/main.py",
        &["libcurand.so.10 has no machine code", "compiling it took", "is not on a volume"],
    );
    reader.shell("rm -r ~/.nv");
    reader.sees("gpuwhy cache warm app", &["Compiled"]);
    reader.sees("gpuwhy bake app --gpu H100 --in-place", &["libcurand.so.10 native"]);
    reader.sees("gpuwhy bake app --restore", &[]);
    assert!(
        std::fs::read(reader.machine.path("app/libcurand.so.10")).unwrap() == library(PTX_ONLY)
    );
    reader.sees(
        "gpuwhy scan rebuilt --gpu H100 --driver 535.104.05",
        &["driver-too-old", "Upgrade the driver to 580 or newer"],
    );
}

#[test]
#[ignore = "needs CUPTI's headers"]
fn upgrade() {
    let reader = Reader::of("upgrade", FakeMachine::for_jobs(1));
    reader.python_does(
        "init context:0 allocate:$2 ${CUDA_MODULE_LOADING:+allocate:800} sleep:0.7 say:1$NVIDIA_TF32_OVERRIDE",
    );
    let (old, eager) = ("python3 convolution.py", "CUDA_MODULE_LOADING=EAGER");
    let new = format!("{eager} NVIDIA_TF32_OVERRIDE=0 {old}");
    reader.sees(
        &format!("gpuwhy compare --runs 1 --warmup 0 --vary SIZE=256,1024 --run '{old} {{SIZE}}' --run '{new} {{SIZE}}'"),
        &[
            "more-memory",
            "CUDA_MODULE_LOADING (unset to EAGER) and NVIDIA_TF32_OVERRIDE (unset to 0) both changed",
            "the cause is CUDA_MODULE_LOADING;",
        ],
    );
    let output = reader.sees(
        &format!("gpuwhy compare --runs 2 --warmup 0 --run '{old} 256' --run '{eager} {old} 256' --run '{new} 256'"),
        &["It goes with CUDA_MODULE_LOADING=EAGER", "It goes with NVIDIA_TF32_OVERRIDE=0"],
    );
    assert!(output.contains("Unset CUDA_MODULE_LOADING again") && !output.contains("95% interval"));
    reader
        .python_does(&format!("init context:0{}", " compute:0.25 kernels:900:100:0.02".repeat(12)));
    reader.sees("gpuwhy run -- python3 slow_loader.py 4", &["warning: cpu-bound"]);
}

#[test]
#[ignore = "needs R"]
fn r_on_the_gpu() {
    let mut reader = Reader::of("r-on-the-gpu", with_gpu().0);
    reader.shell("cp examples/jobs/ridge.R .");
    reader.sees(
        "gpuwhy blas calibrate --library /opt/R/lib/libopenblas.so.0",
        &["calls go to the GPU"],
    );
    reader.sees(
        "gpuwhy blas run -- Rscript ridge.R 100 4000",
        &["12000 calls too small to gain from the GPU"],
    );
    reader.machine = reader.machine.with("GPUWHY_BLAS_OFFLOAD", "always");
    let result = reader.sees("Rscript ridge.R 6000", &["mean error"]);
    let profiled =
        reader.sees("gpuwhy blas run -- Rscript ridge.R 6000", &["dsyrk 10 10", "dgesv 10 10"]);
    reader.sees("gpuwhy blas install ~/gpu-blas", &["Launchers R, Rscript, rsession"]);
    reader.shell("rm gpu.log");
    assert_eq!(reader.sees("~/gpu-blas/bin/Rscript ridge.R 6000", &[]), result);
    assert!(profiled.starts_with(&result) && reader.shell("cat gpu.log").starts_with("start"));
}

#[test]
fn two_machines() {
    let reader = Reader::of("two-machines", server(1, "").with_math_library("libcublas.so.12"));
    reader.sees_as_shown(
        "gpuwhy compare examples/two-machines/fast.txt examples/two-machines/slow.txt --report ask.md",
    );
    assert!(reader.shell("cat ask.md").contains("<https://github.com/BVLC/caffe/issues/687>"));
    reader.sees_as_shown("echo 'cublasCreate returned error code 1' | gpuwhy explain -");
    reader.sees("gpuwhy probe", &["cuBLAS", ": normal", "all right"]);
}

#[test]
fn several_gpus() {
    let reader = Reader::of("several-gpus", server(4, ""));
    reader.sees_as_shown("gpuwhy explain examples/four-gpu-server.txt");
    (0..4).for_each(|gpu| reader.machine.bridge(&port(gpu), ACS_ON));
    reader.sees("\"$(command -v gpuwhy)\" check", &["error: acs-redirects-p2p", "setpci"]);
    assert!(reader.sees("gpuwhy probe", &[]).contains("6 pairs went untested"));
    (0..4).for_each(|gpu| reader.machine.bridge(&port(gpu), 0));
    assert!(!reader.sees("gpuwhy probe", &[]).contains("error"));
    assert_eq!(reader.machine.touched("direct").len(), 12);
}

#[test]
#[ignore = "needs CUPTI's headers"]
fn several_gpus_and_their_job() {
    let reader = Reader::of("several-gpus", FakeMachine::for_jobs(2));
    let command = "gpuwhy run -- python3 slow_reads.py";
    reader.python_does("init context:1 context:0 kernels:1900:100:2");
    reader.sees(command, &["gpu-imbalance"]);
    reader.shell("mkfifo samples; (for i in $(seq 15); do sleep 0.2; printf x; done > samples) <&- >&- 2>&- &");
    reader.python_does("init context:0 read:samples");
    reader.sees(command, &["warning: io-bound", "s after start-up while"]);
}
