//! Test inputs with GPU code, from the real nvcc or from tests/mocks, and a folder in which to run
//! gpuwhy on them. scripts/test installs nvcc.

#[path = "../mocks/archives.rs"]
pub mod archives;
#[path = "../mocks/gpu_code.rs"]
pub mod gpu_code;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

use serde_json::Value;

use crate::fake_machine::FakeMachine;
use crate::support::{Run, run};
pub use archives::{tar, zip};

pub const PTX_ONLY: &str = "-gencode=arch=compute_75,code=compute_75";
pub const SM_80_ONLY: &str = "-gencode=arch=compute_80,code=sm_80";
pub const SM_90_ONLY: &str = "-gencode=arch=compute_90,code=sm_90";

/// Runs nvcc in tests/kernels, and returns its output. Each set of arguments is built only once.
pub fn nvcc_of(release: &str, arguments: &str) -> Vec<u8> {
    type Build = Arc<OnceLock<Vec<u8>>>;
    static BUILDS: Mutex<BTreeMap<String, Build>> = Mutex::new(BTreeMap::new());
    let build = BUILDS.lock().unwrap().entry(format!("{release} {arguments}")).or_default().clone();
    let compile = || {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let cuda = root.join(format!(".test-tools/cuda-{release}/nvidia/cu13"));
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new(cuda.join("bin/nvcc"));
        command.current_dir(root.join("tests/kernels")).args(arguments.split(' '));
        command.arg("-L").arg(cuda.join("lib")).arg("-o").arg(folder.path().join("out"));
        let output = command.output().expect("run scripts/test, which installs nvcc");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "nvcc {arguments}: {errors}");
        std::fs::read(folder.path().join("out")).unwrap()
    };
    build.get_or_init(compile).clone()
}

pub fn nvcc(arguments: &str) -> Vec<u8> {
    nvcc_of("13.0", arguments)
}

pub fn library(flags: &str) -> Vec<u8> {
    nvcc(&format!("{flags} -shared -Xcompiler -fPIC -cudart none main.cu"))
}

pub fn ptxas(release: &str) -> String {
    format!("{}/.test-tools/cuda-{release}/nvidia/cu13/bin/ptxas", env!("CARGO_MANIFEST_DIR"))
}

pub fn cuobjdump() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(".test-tools/cuobjdump/nvidia/cu13/bin/cuobjdump")
}

/// A folder in which gpuwhy runs.
pub struct Folder(pub FakeMachine);

impl Folder {
    pub fn on<B: AsRef<[u8]>>(machine: FakeMachine, files: &[(&str, B)]) -> Self {
        files.iter().for_each(|(name, bytes)| machine.write(&format!("work/{name}"), bytes));
        let temporary = machine.text("tmp");
        std::fs::create_dir(&temporary).unwrap();
        Self(machine.with("TMPDIR", &temporary))
    }

    /// On a machine with no GPU.
    pub fn with<B: AsRef<[u8]>>(files: &[(&str, B)]) -> Self {
        Self::on(FakeMachine::empty(), files)
    }

    /// On a machine with no GPU, but with the real ptxas of CUDA 13.0.
    pub fn baking<B: AsRef<[u8]>>(files: &[(&str, B)]) -> Self {
        Self::with(files).and("CUDA_HOME", ptxas("13.0").trim_end_matches("/bin/ptxas"))
    }

    /// Sets an environment variable.
    pub fn and(self, variable: &str, value: &str) -> Self {
        Self(self.0.with(variable, value))
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// A snapshot of a folder: every path, with its mode and its checksum or link target.
    pub fn tree(&self, name: &str) -> String {
        self.output(&format!(
            "find ./{name} -printf '%p %y%m %l\\n' -type f -exec cksum {{}} + 2>&1 | sort"
        ))
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.0.command(&arguments.split(' ').collect::<Vec<_>>());
        command.current_dir(self.path(""));
        command
    }

    pub fn run(&self, arguments: &str) -> Run {
        run(&mut self.command(arguments), b"")
    }

    pub fn bake(&self, arguments: &str) -> Run {
        self.run(&format!("--json bake {arguments}"))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path(&format!("work/{name}"))
    }

    /// Runs `gpuwhy scan` with `input` on its standard input.
    pub fn pipe(&self, arguments: &str, input: &[u8]) -> Run {
        run(&mut self.command(&format!("scan {arguments}")), input)
    }

    pub fn scan(&self, arguments: &str) -> Run {
        self.pipe(&format!("--json {arguments}"), b"")
    }

    /// Runs a shell script, which must succeed. In it, `gpuwhy` runs on the fake machine.
    pub fn output(&self, script: &str) -> String {
        let quote =
            |(name, value): (_, String)| format!("{name}='{}'", value.replace('\'', r"'\''"));
        let variables = Vec::from_iter(self.0.variables().into_iter().map(quote)).join(" ");
        let program = env!("CARGO_BIN_EXE_gpuwhy");
        let script = format!("gpuwhy() {{ env -i {variables} '{program}' \"$@\"; }}\n{script}");
        let done = run(Command::new("sh").args(["-ec", &script]).current_dir(self.path("")), b"");
        assert!(done.status == 0, "{script}\n{}{}", done.stdout, done.stderr);
        done.stdout
    }

    pub fn shell(&self, script: &str) {
        self.output(script);
    }
}

impl Run {
    pub fn binaries(&self) -> Vec<Value> {
        self.json()["evidence"]["binaries"].as_array().unwrap().clone()
    }

    pub fn paths(&self) -> Vec<String> {
        self.binaries().iter().map(|binary| binary["path"].as_str().unwrap().to_owned()).collect()
    }

    /// The first file's verdicts, in the order of the architectures.
    pub fn verdicts(&self) -> String {
        let binaries = self.binaries();
        let verdicts =
            binaries.first().unwrap_or_else(|| panic!("no GPU code: {}", self.stdout))["verdicts"]
                .as_object()
                .unwrap();
        verdicts.values().map(|verdict| verdict.as_str().unwrap()).collect::<Vec<_>>().join(" ")
    }
}
