//! A fake server for `probe`, with four GPUs on each PCIe switch and one switch on each CPU socket.

use std::sync::LazyLock;

use crate::fake_machine::{FakeMachine, compile_mock};
use crate::support::Run;

static MOCK_DRIVER: LazyLock<Vec<u8>> = LazyLock::new(|| compile_mock(&["-O2", "probed.c"]));

/// What the kernel sets when it turns ACS on.
pub const ACS_ON: u16 = 0x1d;

pub fn root_port(gpu: u8) -> String {
    format!("sys/devices/pci0000:00/0000:00:0{}.0", 2 + gpu / 4)
}

fn switch(gpu: u8) -> String {
    format!("{}/0000:{:02x}:00.0", root_port(gpu), 64 * (gpu / 4) + 14)
}

pub fn port_address(gpu: u8) -> String {
    format!("0000:{:02x}:0{}.0", 64 * (gpu / 4) + 15, gpu % 4)
}

pub fn port(gpu: u8) -> String {
    format!("{}/{}", switch(gpu), port_address(gpu))
}

pub fn card(gpu: u8) -> String {
    format!("{}/0000:{:02x}:00.0", port(gpu), 16 * (gpu + 1))
}

/// `faults` are those of tests/mocks/probed.c.
pub fn server(count: u8, faults: &str) -> FakeMachine {
    let machine = FakeMachine::with_gpus(0).with("FAKE_GPUS", &count.to_string());
    for library in ["libcuda.so.570.86.15", "libnvidia-ml.so.570.86.15"] {
        machine.write(&format!("driver/{library}"), &*MOCK_DRIVER);
    }
    machine.write("proc/sys/kernel/random/boot_id", "first boot");
    for gpu in 0..count {
        [root_port(gpu), switch(gpu), port(gpu)].iter().for_each(|path| machine.bridge(path, 0));
        machine.endpoint(&card(gpu));
        machine.write(&format!("{}/local_cpulist", card(gpu)), (gpu / 4).to_string());
        let package = format!("sys/devices/system/cpu/cpu{}/topology/physical_package_id", gpu / 4);
        machine.write(&package, (gpu / 4).to_string());
    }
    machine
        .with("FAKE_FAULTS", faults)
        .with_path("FAKE_GPU_LOG", "gpu.log")
        .with_path("FAKE_KMSG", "dev/kmsg")
}

impl FakeMachine {
    pub fn probe(&self, flags: &[&str]) -> Run {
        self.run(&[&["probe", "--json", "--load", "0"], flags].concat())
    }

    pub fn with_path(self, variable: &str, relative: &str) -> Self {
        let path = self.text(relative);
        self.with(variable, &path)
    }

    /// For a test in which something hangs.
    pub fn with_short_timeout(self) -> Self {
        self.with("GPUWHY_TEST_DEADLINE_MS", "3000")
    }

    pub fn with_math_library(self, name: &str) -> Self {
        self.write(&format!("driver/{name}"), &*MOCK_DRIVER);
        self
    }

    /// Takes the mock's log, with lines such as `context 0` and `direct 0 1`, and returns the rest of
    /// those that start with `kind`.
    pub fn touched(&self, kind: &str) -> Vec<String> {
        let log = std::fs::read_to_string(self.path("gpu.log")).unwrap_or_default();
        self.write("gpu.log", "");
        let mut lines: Vec<String> =
            log.lines().filter_map(|line| Some(line.strip_prefix(kind)?.trim().into())).collect();
        lines.sort();
        lines.dedup();
        lines
    }
}

impl Run {
    pub fn skips_because(&self, words: &str) -> bool {
        self.json()["skipped"].to_string().contains(words)
    }

    pub fn subjects(&self, id: &str) -> Vec<String> {
        let mut all: Vec<String> =
            serde_json::from_value(self.finding(id)["subjects"].take()).unwrap();
        all.sort();
        all
    }
}
