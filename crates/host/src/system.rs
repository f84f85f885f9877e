//! The kernel, the container, the variables and what /proc says about the driver.

use gpuwhy_evidence::{Fact, Message, MessageKind, Quote, Version, redact};

use super::Observed;
use gpuwhy_sys::machine::{Machine, list, read_start};
use gpuwhy_sys::ulimit::address_limit_bytes;

/// From Linux 6.1.
const ARCHITECTURE: &str = "/proc/sys/kernel/arch";

pub fn gather(machine: &Machine) -> Observed {
    let Observed { mut evidence, mut host } = Observed::default();
    host.kernel = machine.read("/proc/sys/kernel/osrelease");
    host.container = container(machine).map(str::to_owned);
    host.shm_bytes = rustix::fs::statvfs(machine.path("/dev/shm"))
        .ok()
        .map(|fs| fs.f_blocks.saturating_mul(fs.f_frsize));
    host.address_limit_bytes =
        machine.read("/proc/self/limits").and_then(|limits| address_limit_bytes(&limits));
    host.device_nodes = list(&machine.path("/dev"));
    host.device_nodes.retain(|name| {
        name.starts_with("nvidia") || ["dxg", "nvhost-gpu", "nvgpu"].contains(&name.as_str())
    });
    host.modules = list(&machine.path("/sys/module"));
    host.modules.retain(|name| name.starts_with("nvidia") || name == "nouveau");
    evidence.driver.version = driver_version(machine);

    if let Some(kernel) =
        host.kernel.as_ref().filter(|kernel| kernel.to_lowercase().contains("microsoft"))
    {
        evidence.add_message(Message::new(
            MessageKind::Wsl,
            Quote::new("/proc/sys/kernel/osrelease", kernel),
        ));
    }
    let architecture =
        machine.read(ARCHITECTURE).unwrap_or_else(|| std::env::consts::ARCH.to_owned());
    if architecture == "aarch64" {
        evidence.add_message(Message::new(
            MessageKind::ArmProcessor,
            Quote::new(ARCHITECTURE, architecture),
        ));
    }
    let first_cpu = read_start(&machine.path("/proc/cpuinfo"), 4096).unwrap_or_default();
    if memchr::memmem::find(&first_cpu, b" hypervisor").is_some() {
        evidence.add_message(Message::new(
            MessageKind::VirtualMachine,
            Quote::new("/proc/cpuinfo", "flags: hypervisor"),
        ));
    }
    for name in gpuwhy_evidence::variables::names() {
        if let Some(value) = machine.variable(name) {
            let value = redact::secrets(&value).into_owned();
            let quote = Quote::new("environment", format!("{name}={value}"));
            evidence.environment.insert(name.to_owned(), Fact::new(value, quote));
        }
    }
    Observed { evidence, host }
}

/// This file takes none of the driver's locks, so it answers even when the driver is stuck.
fn driver_version(machine: &Machine) -> Option<Fact<Version>> {
    const PATH: &str = "/proc/driver/nvidia/version";
    let text = machine.read(PATH)?;
    let version: Version = text
        .lines()
        .next()?
        .split(' ')
        .filter(|word| word.contains('.'))
        .find_map(|word| word.parse().ok())?;
    let quote = Quote::new(PATH, format!("kernel module {version}"));
    Some(Fact::new(version, quote))
}

fn container(machine: &Machine) -> Option<&'static str> {
    let by_variable = [
        ("KUBERNETES_SERVICE_HOST", "kubernetes"),
        ("APPTAINER_CONTAINER", "apptainer"),
        ("SINGULARITY_CONTAINER", "singularity"),
        ("ENROOT_PID", "enroot"),
    ];
    let by_file = [("/.dockerenv", "docker"), ("/run/.containerenv", "podman")];
    let by_cgroup = [("kubepods", "kubernetes"), ("/docker/", "docker"), ("/lxc/", "lxc")];
    let cgroups = machine.read("/proc/1/cgroup").unwrap_or_default();
    let found = by_variable.iter().find(|(name, _)| machine.variable(name).is_some());
    let found = found.or_else(|| by_file.iter().find(|(path, _)| machine.path(path).exists()));
    found
        .or_else(|| by_cgroup.iter().find(|(word, _)| cgroups.contains(word)))
        .map(|(_, kind)| *kind)
}
