//! A fake machine with a mock GPU that computes on the CPU, and helpers to run BLAS jobs on it.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::fake_machine::{FakeMachine, compile_mock};
use crate::support::{Run, run};
use crate::toolkit::Folder;

pub const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
static GPU: LazyLock<Vec<u8>> = LazyLock::new(|| compile_mock(&["gpu.c", "-O2", "-Wl,-Bsymbolic"]));
static ONE_ROUTINE: LazyLock<Vec<u8>> = LazyLock::new(|| compile_mock(&["blas.c"]));

/// A file of Debian's BLAS and LAPACK packages.
pub fn system(name: &str) -> String {
    format!("/usr/lib/{}-linux-gnu/{name}", std::env::consts::ARCH)
}

pub fn openblas() -> String {
    system("openblas-pthread/libopenblas.so.0")
}

/// The folder has `one.so`, a BLAS with only dgemm, and the scripts of tests/blas.
pub fn without_gpu() -> Folder {
    with_programs(FakeMachine::empty())
}

pub fn with_gpu() -> Folder {
    let machine = FakeMachine::with_gpus(1);
    machine.write("driver/libcublas.so.13", &*GPU);
    // The three must be one loaded file, since they share its state.
    for name in ["driver/libcuda.so.1", "driver/libcusolver.so.12"] {
        drop(std::fs::remove_file(machine.path(name)));
        std::fs::hard_link(machine.path("driver/libcublas.so.13"), machine.path(name)).unwrap();
    }
    let (driver, log) = (machine.text("driver"), machine.text("gpu.log"));
    let folder = with_programs(machine).and("GPUWHY_BLAS_CUDA", &driver);
    folder.and("FAKE_GPU_LOG", &log).and("FAKE_GPU_NAME", "NVIDIA L40S")
}

fn with_programs(machine: FakeMachine) -> Folder {
    let folder = Folder::on(machine, &[("one.so", &*ONE_ROUTINE)]);
    for script in std::fs::read_dir(format!("{PROJECT}/tests/blas")).unwrap().flatten() {
        std::os::unix::fs::symlink(script.path(), folder.path("").join(script.file_name()))
            .unwrap();
    }
    folder
        .and("PATH", &std::env::var("PATH").unwrap())
        .and("PYTHONPATH", &format!("{PROJECT}/.test-tools/numpy-2"))
        .and("OPENBLAS_NUM_THREADS", "1")
        .and("FAKE_LAPACK", &openblas())
}

/// Counts by name, as in `dgemm 2, dsyrk 1`.
fn listed(counts: impl Iterator<Item = (Value, Value)>) -> String {
    let mut sums = BTreeMap::<String, u64>::new();
    for (name, count) in counts.filter(|(_, count)| *count != 0) {
        *sums.entry(name.as_str().unwrap().to_owned()).or_default() += count.as_u64().unwrap();
    }
    sums.iter().map(|(name, sum)| format!("{name} {sum}")).collect::<Vec<_>>().join(", ")
}

/// A finished `blas run`. The `stdout` of `report` is the JSON report, and `output` is the job's.
pub struct BlasRun {
    pub report: Run,
    pub output: String,
}

impl BlasRun {
    pub fn blas(&self) -> Value {
        self.report.json()["evidence"]["blas"].take()
    }

    pub fn routines(&self) -> Vec<Value> {
        self.blas()["routines"].as_array().unwrap().clone()
    }

    pub fn on_gpu(&self) -> String {
        listed(self.routines().iter().map(|row| (row["name"].clone(), row["gpu_calls"].clone())))
    }

    /// By reason.
    pub fn on_cpu(&self) -> String {
        let all = self.routines().into_iter().flat_map(|row| row["on_cpu"].as_array().cloned());
        listed(all.flatten().map(|row| (row["reason"].clone(), row["calls"].clone())))
    }

    /// Checks the GPU's calls by routine, and the CPU's by reason.
    #[track_caller]
    pub fn assert_calls(&self, on_gpu: &str, on_cpu: &str) {
        let found = (self.on_gpu(), self.on_cpu());
        assert_eq!(found, (on_gpu.to_owned(), on_cpu.to_owned()), "{}", self.report.stderr);
    }

    pub fn had_problem(&self, words: &str) -> bool {
        self.blas()["problems"].to_string().contains(words)
    }
}

impl Folder {
    /// Panels of 4, and tiles of at most `tile`.
    pub fn tiled(self, tile: u32) -> Self {
        self.and("GPUWHY_TEST_BLAS_PANEL", "4").and("GPUWHY_TEST_BLAS_TILE", &tile.to_string())
    }

    pub fn blas_command(&self, arguments: &str) -> Command {
        self.command(&format!("--report report.json blas run {arguments}"))
    }

    /// The job must succeed.
    #[track_caller]
    pub fn profile(&self, command: &mut Command, input: &[u8]) -> BlasRun {
        let Run { status, stdout: output, stderr } = run(command, input);
        assert_eq!(status, 0, "{command:?}\n{output}{stderr}");
        let stdout = String::from_utf8(self.read("report.json")).unwrap();
        BlasRun { report: Run { status, stdout, stderr }, output }
    }

    #[track_caller]
    pub fn blas_run(&self, arguments: &str) -> BlasRun {
        self.profile(&mut self.blas_command(arguments), b"")
    }

    #[track_caller]
    pub fn run_forced(&self, job: &str) -> BlasRun {
        self.blas_run(&format!("--offload always {job}"))
    }

    /// Checks those routines against OpenBLAS, with all their flags.
    #[track_caller]
    pub fn compare(&self, sizes_and_routines: &str) -> BlasRun {
        self.run_forced(&format!("python3 compare.py {} {{}}_ {sizes_and_routines}", openblas()))
    }

    /// The same for the decompositions.
    #[track_caller]
    pub fn decompose(&self, sizes_and_routines: &str) -> BlasRun {
        self.run_forced(&format!(
            "python3 decompositions.py {} {{}}_ {sizes_and_routines}",
            openblas()
        ))
    }

    /// What the GPU's processes did, as in `start allocate release`.
    pub fn gpu_log(&self) -> String {
        let log = std::fs::read_to_string(self.0.path("gpu.log")).unwrap_or_default();
        log.split_whitespace().step_by(2).collect::<Vec<_>>().join(" ")
    }
}
