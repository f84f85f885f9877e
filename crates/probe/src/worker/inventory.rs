//! Starts the driver, lists the GPUs and their hardware, and finds each one in NVML.

use gpuwhy_cuda::{Attribute, Device, Driver, Nvml, Reading, Result, uuid_text};
use gpuwhy_evidence::{Arch, Hardware, PciAddress, ProbedGpu};
use gpuwhy_host::driver_query::MAX_NVLINKS;
use gpuwhy_sys::Machine;

use super::report::{observed, start, step};
use crate::protocol::Observation;

/// To test pairs on one GPU: each device is listed twice, and gets two contexts.
const TWO_CONTEXTS_VARIABLE: &str = "GPUWHY_TEST_TWO_CONTEXTS";

pub(super) struct Drivers {
    pub cuda: Driver,
    nvml: Option<Nvml>,
    device_count: usize,
    /// Equal to `device_count`, unless each device is listed twice.
    pub gpu_count: usize,
}

impl Drivers {
    pub(super) fn start() -> Result<Self> {
        let load = || Driver::load().and_then(|cuda| cuda.init().map(|()| cuda));
        let cuda = start("driver", || None, load)?;
        let device_count = cuda.device_count()? as usize;
        let copies = if std::env::var_os(TWO_CONTEXTS_VARIABLE).is_some() { 2 } else { 1 };
        Ok(Self { cuda, nvml: Nvml::start().ok(), device_count, gpu_count: device_count * copies })
    }

    pub(super) fn device(&self, gpu: usize) -> u32 {
        (gpu % self.device_count.max(1)) as u32
    }

    pub(super) fn report_gpus(&self) -> Result<()> {
        for gpu in 0..self.gpu_count {
            step("the listing of the GPUs");
            observed(Observation::Gpu(Box::new(describe(self, gpu)?)));
        }
        for from in 0..self.gpu_count {
            for to in (0..self.gpu_count).filter(|to| *to != from) {
                let (a, b) = (self.device(from), self.device(to));
                let possible = a == b || self.cuda.can_access_peer(a, b)?;
                observed(Observation::PeerAccess { from, to, possible });
            }
        }
        Ok(())
    }

    pub(super) fn address(&self, gpu: usize) -> Option<PciAddress> {
        let read = |which| self.cuda.attribute(self.device(gpu), which).ok();
        let (domain, bus) = (read(Attribute::PciDomain)?, read(Attribute::PciBus)?);
        Some(PciAddress::of_slot((domain, bus, read(Attribute::PciDevice)?)))
    }

    pub(super) fn nvml_devices(&self) -> impl Iterator<Item = (PciAddress, Device<'_>)> {
        let count = self.nvml.as_ref().and_then(|nvml| nvml.device_count().ok()).unwrap_or(0);
        let devices = (0..count).filter_map(|index| self.nvml.as_ref()?.device(index).ok());
        devices.filter_map(|device| Some((PciAddress::of_slot(device.pci_slot().ok()?), device)))
    }

    pub(super) fn nvml_device(&self, gpu: usize) -> Option<Device<'_>> {
        let wanted = self.address(gpu)?;
        self.nvml_devices().find_map(|(address, device)| (address == wanted).then_some(device))
    }

    /// The NVML device that lists a GPU's users: with MIG the instance, as the whole needs root.
    pub(super) fn usage_device(&self, gpu: usize) -> Option<Device<'_>> {
        let whole = self.nvml_device(gpu)?;
        let instance = || {
            let uuid = self.cuda.device_uuid(self.device(gpu)).ok()?;
            self.nvml.as_ref()?.device_by_uuid(&uuid_text("MIG", uuid)).ok()
        };
        (whole.mig_enabled() == Ok(true)).then(instance).flatten().or(Some(whole))
    }
}

/// The CPUs of the GPU's NUMA node.
pub(super) fn local_cpus(address: Option<PciAddress>) -> Vec<usize> {
    let file = address.map(|address| format!("/sys/bus/pci/devices/{address}/local_cpulist"));
    cpus_in(&file.and_then(|file| Machine::current().read(&file)).unwrap_or_default())
}

/// Parses a list such as `0-3,8`.
fn cpus_in(list: &str) -> Vec<usize> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let last: usize = last.parse().ok()?;
        Some(first.parse().ok()?..last.saturating_add(1).min(rustix::thread::CpuSet::MAX_CPU))
    };
    list.split(',').filter_map(range).flatten().collect()
}

/// The CPU socket that a GPU is attached to. It is unknown if its CPUs span several.
fn socket(address: Option<PciAddress>) -> Option<u32> {
    let cpus = local_cpus(address);
    let package = |cpu: &usize| {
        let file = format!("/sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id");
        Machine::current().read(&file)?.parse().ok()
    };
    package(cpus.first()?).filter(|first| cpus.last().and_then(package) == Some(*first))
}

fn describe(drivers: &Drivers, gpu: usize) -> Result<ProbedGpu> {
    const VIRTUAL_GPU: u32 = 2;
    let (cuda, device) = (&drivers.cuda, drivers.device(gpu));
    let attribute = |which| cuda.attribute(device, which).ok().filter(|value| *value > 0);
    let (address, nvml) = (drivers.address(gpu), drivers.nvml_device(gpu));
    let read = |reading| nvml.and_then(|device| device.read(reading).ok());
    let mut hardware = Hardware {
        compute_capability: cuda.architecture(device).ok().map(Arch::new),
        multiprocessors: attribute(Attribute::Multiprocessors),
        clock_mhz: attribute(Attribute::ClockKilohertz).map(|khz| khz / 1000),
        memory_clock_mhz: attribute(Attribute::MemoryClockKilohertz).map(|khz| khz / 1000),
        memory_bus_bits: attribute(Attribute::MemoryBusBits),
        fp64_ratio: attribute(Attribute::SingleToDoubleRatio),
        integrated: attribute(Attribute::Integrated).is_some(),
        socket: socket(address),
        ..Hardware::default()
    };
    nvml.into_iter().for_each(|device| add_nvlinks(device, &mut hardware));
    let name = cuda.device_name(device)?;
    let partial = name.contains(" MIG ") || read(Reading::VirtualizationMode) == Some(VIRTUAL_GPU);
    Ok(ProbedGpu { cuda_index: gpu, address, name, hardware, partial, ..ProbedGpu::default() })
}

fn add_nvlinks(device: Device, hardware: &mut Hardware) {
    const SWITCH: u32 = 2;
    let is_active = |link: &u32| device.read(Reading::NvLinkActive(*link)).is_ok_and(|on| on != 0);
    for link in (0..MAX_NVLINKS).filter(is_active) {
        if device.read(Reading::NvLinkRemoteKind(link)) == Ok(SWITCH) {
            hardware.nvlinks_to_switches += 1;
        } else {
            let peer = device.nvlink_remote_slot(link).map(PciAddress::of_slot);
            hardware.nvlinks_to_gpus.extend(peer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn any_list_gives_cpus_that_a_set_can_hold(list in "[-0-9,x]{0,30}") {
            assert!(cpus_in(&list).iter().all(|cpu| *cpu < rustix::thread::CpuSet::MAX_CPU));
        }
    }

    #[test]
    fn ranges_and_single_cpus_are_read() {
        assert_eq!(cpus_in("0-2,8,10-11"), [0, 1, 2, 8, 10, 11]);
    }
}
