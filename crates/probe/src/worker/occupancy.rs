//! Who else is using the GPUs now.

use gpuwhy_cuda::{Device, Reading, uuid_text};
use gpuwhy_evidence::PciAddress;

use super::bench::Bench;
use super::{Drivers, step, survey};
use crate::protocol::{Event, Occupancy, Sight};

/// Without privileges, NVML says nothing of the users of a MIG instance's parent.
pub(crate) fn account(drivers: &Drivers, gpu: usize) -> Option<Device<'_>> {
    let whole = survey::in_nvml(drivers, gpu)?;
    let instance = || {
        let uuid = drivers.cuda.device_uuid(drivers.device(gpu)).ok()?;
        drivers.nvml.as_ref()?.device_by_uuid(&uuid_text("MIG", uuid)).ok()
    };
    whole.mig_enabled().is_ok_and(|is_on| is_on).then(instance).flatten().or(Some(whole))
}

pub(crate) fn used_mib(device: Device) -> Option<u64> {
    device.memory().ok().map(|memory| memory.used_bytes.div_ceil(1 << 20))
}

fn read(device: Device, address: Option<PciAddress>) -> Occupancy {
    let processes = device.processes().ok().map(|all| all.iter().map(|(pid, _)| *pid).collect());
    Occupancy {
        address,
        processes,
        used_mib: used_mib(device),
        percent: device.utilization_percent().ok(),
        drives_a_display: device.read(Reading::DisplayActive).is_ok_and(|is_on| is_on != 0),
        is_held: false,
    }
}

pub(crate) fn report(drivers: &Drivers, benches: &[&Bench]) {
    step("the look at the GPUs' users");
    let of_offered = |gpu| {
        let address = survey::address(drivers, gpu);
        let unknown = Occupancy { address, ..Occupancy::default() };
        let all = account(drivers, gpu).map_or(unknown, |device| read(device, address));
        let own = benches.iter().filter(|bench| bench.device == drivers.device(gpu));
        let Some(settled) = own.map(|bench| bench.settled_mib).max() else { return all };
        let used_mib = all.used_mib.zip(settled).map(|(now, then)| now.saturating_sub(then));
        Occupancy { used_mib, percent: None, is_held: true, ..all }
    };
    let offered: Vec<Occupancy> = (0..drivers.offered).map(of_offered).collect();
    let hidden = survey::all_in_nvml(drivers)
        .filter(|(address, _)| offered.iter().all(|own| own.address != Some(*address)))
        .map(|(address, device)| read(device, Some(address)))
        .collect();
    Event::Saw(Sight::Users { offered, hidden }).send();
}
