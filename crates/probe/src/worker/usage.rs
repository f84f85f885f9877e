//! Asks NVML who is using each GPU now.

use std::collections::BTreeMap;

use gpuwhy_cuda::{Device, Reading};
use gpuwhy_evidence::PciAddress;

use super::inventory::Drivers;
use super::report::{observed, step};
use super::resources::GpuResources;
use crate::protocol::{GpuUsage, Observation};

pub(super) fn used_mib(device: Device) -> Option<u64> {
    device.memory().ok().map(|memory| memory.used_bytes.div_ceil(1 << 20))
}

fn read(device: Device, address: Option<PciAddress>) -> GpuUsage {
    GpuUsage {
        address,
        processes: device.processes().ok().map(|all| all.iter().map(|(pid, _)| *pid).collect()),
        used_mib: used_mib(device),
        utilization_percent: device.utilization_percent().ok(),
        drives_a_display: device.read(Reading::DisplayActive).is_ok_and(|is_on| is_on != 0),
        worker_has_context: false,
    }
}

/// `tested` are the GPUs on which this worker has a context.
pub(super) fn report(drivers: &Drivers, tested: &BTreeMap<usize, GpuResources>) {
    step("the check for other jobs");
    let usage_of = |index| {
        let address = drivers.address(index);
        let unknown = GpuUsage { address, ..GpuUsage::default() };
        let usage = drivers.usage_device(index).map_or(unknown, |device| read(device, address));
        let ours = tested.values().filter(|gpu| gpu.device == drivers.device(index));
        let Some(baseline) = ours.map(|gpu| gpu.baseline_mib).max() else { return usage };
        // Leave out the memory and the utilization of our own tests.
        let used_mib = usage.used_mib.zip(baseline).map(|(now, then)| now.saturating_sub(then));
        GpuUsage { used_mib, utilization_percent: None, worker_has_context: true, ..usage }
    };
    let visible: Vec<GpuUsage> = (0..drivers.gpu_count).map(usage_of).collect();
    let is_hidden = |address| visible.iter().all(|gpu| gpu.address != Some(address));
    let hidden = drivers.nvml_devices().filter(|(address, _)| is_hidden(*address));
    let hidden = hidden.map(|(address, device)| read(device, Some(address))).collect();
    observed(Observation::Usage { visible, hidden });
}
