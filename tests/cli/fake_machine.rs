//! A fake /proc, /sys and /dev, with a mock of the driver's libraries.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::support::{Run, gpuwhy, run};

static MOCK_DRIVER: LazyLock<Vec<u8>> = LazyLock::new(|| compile_mock(&["driver.c", "compiler.c"]));

/// Compiles files of tests/mocks into a shared library.
pub fn compile_mock(arguments: &[&str]) -> Vec<u8> {
    let output = tempfile::NamedTempFile::new().unwrap();
    assert!(
        Command::new("cc")
            .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mocks"))
            .args(arguments)
            .args(["-shared", "-fPIC", "-ldl", "-o"])
            .arg(output.path())
            .status()
            .unwrap()
            .success()
    );
    std::fs::read(output.path()).unwrap()
}

const SWITCH: &str = "sys/devices/pci0000:00/0000:00:02.0/0000:02:00.0";

pub struct FakeMachine {
    root: tempfile::TempDir,
    variables: Vec<(String, String)>,
}

impl FakeMachine {
    pub fn empty() -> Self {
        let machine = Self { root: tempfile::tempdir().unwrap(), variables: Vec::new() };
        machine.write("proc/sys/kernel/hostname", "gpu-7\n");
        machine.write("proc/uptime", "200000.0 1.0\n");
        machine.write("proc/self/mountinfo", "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n");
        machine.write("home/.profile", "");
        // On a machine with a real driver, an unloadable file keeps the real library out.
        machine.write("driver/libcuda.so.1", "");
        machine.write("driver/libnvidia-ml.so.1", "");
        let (home, driver) = (machine.text("home"), machine.text("driver"));
        machine.with("HOME", &home).with("LD_LIBRARY_PATH", &driver)
    }

    /// A healthy machine whose GPUs share one PCIe switch.
    pub fn with_gpus(count: u8) -> Self {
        let machine = Self::empty().with("FAKE_GPUS", &count.to_string());
        machine.write(
            "proc/driver/nvidia/version",
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15  Thu Jan 23\n",
        );
        machine.write("dev/kmsg", "6,1,1000,-;Linux version 6.8.0-1\n");
        for file in ["dev/nvidiactl", "dev/nvidia0", "dev/nvidia-uvm", "sys/module/nvidia/version"]
        {
            machine.write(file, "");
        }
        machine.library("driver/libcuda.so.1", "570.86.15");
        machine.library("driver/libnvidia-ml.so.1", "570.86.15");
        machine.bridge("sys/devices/pci0000:00/0000:00:02.0", 0);
        machine.bridge(SWITCH, 0);
        (0..count).for_each(|index| machine.card(index));
        machine
    }

    /// Sets an environment variable.
    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    /// `path`, as a string.
    pub fn text(&self, relative: &str) -> String {
        self.path(relative).to_str().unwrap().to_owned()
    }

    pub fn write(&self, relative: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        std::fs::write(self.path(relative), contents).unwrap();
    }

    fn link(&self, relative: &str, target: &Path) {
        self.write(relative, "");
        std::fs::remove_file(self.path(relative)).unwrap();
        symlink(target, self.path(relative)).unwrap();
    }

    /// Installs the mock driver as a versioned file, with a link from its soname.
    pub fn library(&self, soname: &str, version: &str) {
        let file = format!("{}.so.{version}", soname.split(".so").next().unwrap());
        self.write(&file, &*MOCK_DRIVER);
        self.link(soname, &self.path(&file));
    }

    pub fn with_driver(self, version: &str) -> Self {
        self.write(
            "proc/driver/nvidia/version",
            format!("NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}\n"),
        );
        self.library("driver/libcuda.so.1", version);
        self.library("driver/libnvidia-ml.so.1", version);
        self.with("FAKE_DRIVER", version)
    }

    pub fn port(index: u8) -> String {
        format!("{SWITCH}/0000:03:0{index}.0")
    }

    pub fn gpu(index: u8) -> String {
        format!("{}/0000:0{}:00.0", Self::port(index), 4 + index)
    }

    /// Writes a bridge's PCI configuration space, with one capability before ACS.
    pub fn bridge(&self, relative: &str, acs_control: u16) {
        let mut config = vec![0; 4096];
        config[0x100..0x104].copy_from_slice(&(0x0001_u32 | 0x200 << 20).to_le_bytes());
        config[0x200] = 0x0d;
        config[0x206..0x208].copy_from_slice(&acs_control.to_le_bytes());
        self.write(&format!("{relative}/config"), config);
    }

    /// Adds a GPU, and the switch port above it.
    pub fn card(&self, index: u8) {
        self.bridge(&Self::port(index), 0);
        self.endpoint(&Self::gpu(index));
    }

    /// Adds a GPU at a path in sysfs.
    pub fn endpoint(&self, gpu: &str) {
        self.write(&format!("{gpu}/vendor"), "0x10de\n");
        self.write(&format!("{gpu}/class"), "0x030200\n");
        self.link(
            &format!("sys/bus/pci/devices/{}", gpu.rsplit('/').next().unwrap()),
            &self.path(gpu),
        );
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = gpuwhy(arguments);
        command.envs(self.variables());
        command
    }

    pub fn variables(&self) -> Vec<(String, String)> {
        [&self.variables[..], &[("GPUWHY_TEST_ROOT".to_owned(), self.text(""))]].concat()
    }

    pub fn run(&self, arguments: &[&str]) -> Run {
        run(&mut self.command(arguments), b"")
    }

    pub fn check(&self) -> Run {
        self.run(&["check", "--json"])
    }
}
