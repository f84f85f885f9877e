//! What each GPU has, and which can reach which.

use gpuwhy_cuda::{Attribute, Device, Reading, Result};
use gpuwhy_evidence::{Arch, Hardware, PciAddress, ProbedGpu};

use super::{Drivers, step};
use crate::protocol::{Event, Sight};
use gpuwhy_host::driver_query::MAX_NVLINKS;
use gpuwhy_sys::Machine;

pub(crate) fn report(drivers: &Drivers) -> Result<()> {
    for gpu in 0..drivers.offered {
        step("the listing of the GPUs");
        Event::Saw(Sight::Gpu(Box::new(describe(drivers, gpu)?))).send();
    }
    for from in 0..drivers.offered {
        for to in (0..drivers.offered).filter(|to| *to != from) {
            let (a, b) = (drivers.device(from), drivers.device(to));
            let possible = a == b || drivers.cuda.can_access_peer(a, b)?;
            Event::Saw(Sight::PeerAccess { from, to, possible }).send();
        }
    }
    Ok(())
}

pub(crate) fn address(drivers: &Drivers, gpu: usize) -> Option<PciAddress> {
    let read = |which| drivers.cuda.attribute(drivers.device(gpu), which).ok();
    let slot = (read(Attribute::PciDomain)?, read(Attribute::PciBus)?, read(Attribute::PciDevice)?);
    Some(PciAddress::of_slot(slot))
}

pub(crate) fn all_in_nvml(drivers: &Drivers) -> impl Iterator<Item = (PciAddress, Device<'_>)> {
    let devices = drivers.nvml.iter().flat_map(|nvml| {
        (0..nvml.device_count().unwrap_or_default()).filter_map(|index| nvml.device(index).ok())
    });
    devices.filter_map(|device| Some((PciAddress::of_slot(device.pci_slot().ok()?), device)))
}

pub(crate) fn in_nvml(drivers: &Drivers, gpu: usize) -> Option<Device<'_>> {
    let address = address(drivers, gpu)?;
    all_in_nvml(drivers).find_map(|(own, device)| (own == address).then_some(device))
}

/// The CPUs of the GPU's own NUMA node.
pub(crate) fn local_cpus(address: Option<PciAddress>) -> Vec<usize> {
    let list = address.and_then(|address| {
        Machine::current().read(&format!("/sys/bus/pci/devices/{address}/local_cpulist"))
    });
    list.map(|list| cpus_in(&list)).unwrap_or_default()
}

/// Reads `0-3,8`.
fn cpus_in(list: &str) -> Vec<usize> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let last: usize = last.parse().ok()?;
        Some(first.parse().ok()?..last.saturating_add(1).min(rustix::thread::CpuSet::MAX_CPU))
    };
    list.split(',').filter_map(range).flatten().collect()
}

/// A GPU that claims the CPUs of several sockets does not know its own.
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
    let (address, in_nvml) = (address(drivers, gpu), in_nvml(drivers, gpu));
    let read = |reading| in_nvml.and_then(|device| device.read(reading).ok());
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
    in_nvml.into_iter().for_each(|device| add_nvlinks(device, &mut hardware));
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
            hardware
                .nvlinks_to_gpus
                .extend(device.nvlink_remote_slot(link).map(PciAddress::of_slot));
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
