//! A mock CUDA job, on a machine with mocks of CUPTI and NVML.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::fake_machine::FakeMachine;
use crate::support::{Run, run};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/fake-job");

/// A folder with `job` and `libjob.so`, and with `11/` and `13/`, each holding a mock of that CUPTI. `named-11.so` has
/// only the soname of the older. Building them needs CUPTI's headers.
pub static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = PathBuf::from(FOLDER);
    let cc = |arguments: String| {
        let mut command = Command::new("cc");
        command.args(["-w", "-D_GNU_SOURCE"]).args(arguments.split(' ')).current_dir(&folder);
        assert!(
            command.status().unwrap().success(),
            "run scripts/test, which installs the headers"
        );
    };
    for (release, package, [kernel, jit]) in
        [(11, "cuda_cupti", ["8", ""]), (13, "cu13", ["10", "2"])]
    {
        std::fs::create_dir_all(folder.join(release.to_string())).unwrap();
        let copy = if release == 11 { 5 } else { 6 };
        cc(format!(
            "-shared -fPIC -Wl,-Bsymbolic-functions,-soname,libcupti.so.13 -o {release}/libcupti.so.13 {ROOT}/tests/mocks/cupti.c \
             -I{ROOT}/.test-tools/cupti-{release}/nvidia/{package}/include -I{ROOT}/.test-tools/cuda-13.0/nvidia/cu13/include \
             -DKERNEL=CUpti_ActivityKernel{kernel} -DCOPY=CUpti_ActivityMemcpy{copy} -DJIT=CUpti_ActivityJit{jit}"
        ));
    }
    cc("-shared -x c /dev/null -Wl,-soname,libcupti.so.11.8 -o named-11.so".to_owned());
    cc("-shared -x c /dev/null -Wl,-soname,libcudart.so.13 -o runtime-13.so".to_owned());
    cc(format!(
        "{ROOT}/tests/mocks/job.c -o job -Wl,-z,now,-z,relro 13/libcupti.so.13 -ldl -lpthread"
    ));
    cc(format!(
        "{ROOT}/tests/mocks/job.c -shared -fPIC -o libjob.so 13/libcupti.so.13 -ldl -lpthread"
    ));
    folder
});

impl FakeMachine {
    pub fn for_jobs(gpus: u8) -> Self {
        let machine = Self::with_gpus(gpus);
        machine.write("users/.empty", "");
        machine.write("tmp/.empty", "");
        machine.library("driver/libnvidia-ptxjitcompiler.so.1", "570.86.15");
        let (users, temporary) = (machine.text("users"), machine.text("tmp"));
        let machine = machine.with("FAKE_USERS", &users).with("TMPDIR", &temporary);
        machine.with("PATH", "/usr/bin:/bin").with_cupti(13)
    }

    pub fn with_cupti(self, release: u32) -> Self {
        let path = format!("{}:{FOLDER}/{release}", self.text("driver"));
        self.with("LD_LIBRARY_PATH", &path)
    }

    /// `gpuwhy run` with a JSON report, and these flags.
    pub fn profile(&self, flags: &[&str]) -> Command {
        let mut command = self.command(&["run", "--report", &self.text("report.json")]);
        command.args(flags).current_dir(self.path(""));
        command
    }

    pub fn profile_job(&self, flags: &[&str], steps: &str) -> Command {
        let mut command = self.profile(flags);
        command.arg("--").arg(BUILT.join("job")).args(steps.split(' '));
        command
    }

    pub fn job(&self, flags: &[&str], steps: &str) -> Profiled {
        self.finish(&mut self.profile_job(flags, steps))
    }

    pub fn finish(&self, command: &mut Command) -> Profiled {
        self.profiled(run(command, b""))
    }

    pub fn profiled(&self, Run { status, stdout, stderr }: Run) -> Profiled {
        let report = std::fs::read_to_string(self.path("report.json")).unwrap_or_default();
        Profiled { output: stdout, run: Run { status, stdout: report, stderr } }
    }
}

pub struct Profiled {
    /// The job's.
    pub output: String,
    /// With the report in place of standard output.
    pub run: Run,
}

impl std::ops::Deref for Profiled {
    type Target = Run;

    fn deref(&self) -> &Run {
        &self.run
    }
}

impl Profiled {
    /// `path` is below `evidence.job`, as in `time/jit_seconds`.
    pub fn get(&self, path: &str) -> Value {
        self.json().pointer(&format!("/evidence/job/{path}")).cloned().unwrap_or_default()
    }

    pub fn number(&self, path: &str) -> f64 {
        self.get(path).as_f64().unwrap_or_else(|| panic!("no {path} in {}", self.stdout))
    }

    #[track_caller]
    pub fn assert_first(&self, id: &str, words: &str) {
        let first = self.alarms().first().cloned().unwrap_or_default();
        assert!(first == id && self.says(id, "summary", words), "{}", self.stderr);
        let parts = self
            .get("time")
            .as_object()
            .unwrap()
            .values()
            .map(|part| part.as_f64().unwrap())
            .sum::<f64>();
        assert!((parts - self.number("wall_seconds")).abs() < 1e-6, "{}", self.stdout);
    }
}
