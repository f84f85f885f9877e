//! How two GPUs are connected, and whether a direct copy between them might lock up the machine.

use gpuwhy_evidence::{Evidence, PathKind, PciDevice, ProbedGpu, Risk, Route};

use crate::analysis::topology;

pub fn route(evidence: &Evidence, from: &ProbedGpu, to: &ProbedGpu) -> Route {
    if from.address.is_some() && from.address == to.address {
        // They are two contexts or MIG instances of one GPU, so nothing crosses the bus.
        return Route::default();
    }
    if let Some(nvlinks) = nvlinks(evidence, from, to) {
        return Route { path: PathKind::Nvlink, nvlinks, risk: None };
    }
    let [a, b] = [from, to].map(|gpu| topology::bridges_above(evidence, gpu.address));
    let sockets = from.hardware.socket.zip(to.hardware.socket);
    let are_bridges_known = !a.is_empty() && !b.is_empty();
    let path = match sockets {
        _ if evidence.in_virtual_machine() || !are_bridges_known => PathKind::Unknown,
        _ if !topology::shared_path(&a, &b).is_empty() => PathKind::Switch,
        Some((one, other)) if one != other => PathKind::AcrossSockets,
        _ => PathKind::HostBridge,
    };
    let risks = [
        (evidence.in_virtual_machine(), Risk::VirtualMachine),
        (!are_bridges_known, Risk::UnknownPath),
        (!redirecting(evidence, from, to).is_empty(), Risk::AcsRedirects),
        (a.iter().chain(&b).any(|bridge| bridge.acs_control.is_none()), Risk::AcsUnreadable),
    ];
    let risk = risks.into_iter().find_map(|(applies, risk)| applies.then_some(risk));
    Route { path, nvlinks: None, risk }
}

pub(crate) fn is_iommu_translated(evidence: &Evidence, gpu: &ProbedGpu) -> bool {
    let device = gpu.address.and_then(|address| evidence.pci_device(address));
    device.is_some_and(topology::is_iommu_translated)
}

/// The bridges between two GPUs that have ACS redirection on. Traffic between two root ports passes
/// the CPU anyway, so root ports count only if an IOMMU translates it.
pub(crate) fn redirecting<'a>(
    evidence: &'a Evidence,
    from: &ProbedGpu,
    to: &ProbedGpu,
) -> Vec<&'a PciDevice> {
    let [mut a, mut b] = [from, to].map(|gpu| topology::bridges_above(evidence, gpu.address));
    let mut path = topology::shared_path(&a, &b);
    if path.is_empty() {
        if !is_iommu_translated(evidence, from) && !is_iommu_translated(evidence, to) {
            // The last bridge of each list is its root port.
            a.pop();
            b.pop();
        }
        path = [a, b].concat();
    }
    path.retain(|bridge| topology::redirects(bridge));
    path
}

/// `None` without NVLink, and `Some(None)` when the number of links is not known.
fn nvlinks(evidence: &Evidence, from: &ProbedGpu, to: &ProbedGpu) -> Option<Option<u32>> {
    let ends = [from.index, to.index];
    let mut paths = evidence.peers.paths.iter().filter(|path| path.is_nvlink());
    if !paths.any(|path| ends.contains(&Some(path.from)) && ends.contains(&Some(path.to))) {
        return None;
    }
    let wired =
        from.hardware.nvlinks_to_gpus.iter().filter(|far| Some(**far) == to.address).count();
    let switched = from.hardware.nvlinks_to_switches.min(to.hardware.nvlinks_to_switches);
    Some(Some(switched.saturating_add(wired as u32)).filter(|count| *count > 0))
}
