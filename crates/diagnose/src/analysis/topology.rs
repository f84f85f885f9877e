//! How GPUs reach each other over PCIe and NVLink. ACS (Access Control Services) on a bridge can
//! redirect their traffic through the CPU, and an IOMMU can translate its addresses.

use gpuwhy_evidence::{Evidence, Gpu, Measure, Measurement, PciAddress, PciDevice, PciKind};

use crate::analysis::environment;
use crate::knowledge::gpus;

/// Direct copies across sockets can be slower than those staged through the host, but not by half.
pub(crate) const SLOW_SHARE_OF_STAGED: f64 = 0.5;
/// A quarter of a first-generation x16 link.
pub(crate) const FLOOR_GB_PER_SECOND: f64 = 1.0;
/// Healthy pairs have a latency of 1 to 20 µs.
pub(crate) const SLOW_MICROSECONDS: f64 = 100.0;
/// The bits of ACS that the kernel's own peer-to-peer code tests.
const REDIRECT_BITS: u16 = 0x2c;

pub(crate) fn redirects(device: &PciDevice) -> bool {
    device.acs_control.as_ref().is_some_and(|control| control.value & REDIRECT_BITS != 0)
}

pub(crate) fn is_iommu_translated(device: &PciDevice) -> bool {
    device.iommu_domain.as_ref().is_some_and(|domain| domain.starts_with("DMA"))
}

/// The bridges above a device, nearest first, as far as they are known.
pub fn bridges_above(evidence: &Evidence, address: Option<PciAddress>) -> Vec<&PciDevice> {
    let Some(mut address) = address else { return Vec::new() };
    let mut bridges = Vec::new();
    // Bus numbers fall on the way up, so damaged input cannot make this loop.
    while let Some((bridge, parent)) = evidence.pci.iter().find_map(|bridge| {
        let parent = bridge
            .address
            .filter(|parent| parent.domain == address.domain && parent.bus < address.bus)?;
        (bridge.secondary_bus == Some(address.bus)).then_some((bridge, parent))
    }) {
        bridges.push(bridge);
        address = parent;
    }
    bridges
}

/// The bridges that traffic between two devices passes when it can stay below the host bridge.
/// Empty when it crosses the host bridge anyway.
pub(crate) fn shared_path<'a>(a: &[&'a PciDevice], b: &[&'a PciDevice]) -> Vec<&'a PciDevice> {
    for (depth, common) in a.iter().enumerate() {
        if let Some(other_depth) = b.iter().position(|bridge| bridge.address == common.address) {
            return [&a[..=depth], &b[..other_depth]].concat();
        }
    }
    // After grep, a paste may lack a switch's upstream port, but its downstream ports share a bus.
    let bus_of = |bridges: &[&PciDevice]| {
        bridges.last().and_then(|bridge| bridge.address).map(|port| (port.domain, port.bus))
    };
    let is_switch_port = |bridge: &&PciDevice| {
        let name = bridge.name.as_deref().unwrap_or_default();
        ["PLX", "PEX", "Switch"].iter().any(|word| name.contains(word))
    };
    let share_switch = bus_of(a) == bus_of(b) && a.last().is_some_and(is_switch_port);
    if share_switch { [a, b].concat() } else { Vec::new() }
}

/// Whether every GPU has NVLink to another, so that peer traffic keeps off PCIe.
pub(crate) fn all_use_nvlink(evidence: &Evidence) -> bool {
    let has_nvlink = |gpu: &Gpu| {
        gpu.nvlinks.as_ref().is_some_and(|links| links.active > 0)
            || evidence.peers.paths.iter().any(|path| {
                path.is_nvlink() && [Some(path.from), Some(path.to)].contains(&gpu.index)
            })
            || is_sxm(evidence, gpu)
    };
    evidence.pci.iter().any(|device| device.kind == PciKind::NvSwitch)
        || evidence.gpus.len() > 1 && evidence.gpus.iter().all(has_nvlink)
}

/// Whether the GPU sits on a board that always wires up its NVLinks.
pub(crate) fn is_sxm(evidence: &Evidence, gpu: &Gpu) -> bool {
    const BOARD_MODELS: [&str; 8] =
        ["H100", "H800", "H20", "H200", "B200", "B300", "GB200", "GB300"];
    environment::gpu_name(evidence, gpu).is_some_and(|name| {
        let is_card = name.contains("PCI") || name.contains("NVL");
        name.contains("SXM")
            || !is_card && BOARD_MODELS.iter().any(|model| gpus::has_words(name, model))
    })
}

/// Whether the GPUs are known not to use peer access, so that nothing on the path can hurt it.
pub(crate) fn has_no_peer_access(evidence: &Evidence) -> bool {
    let access = &evidence.peers.access;
    !access.is_empty() && access.iter().all(|pair| !pair.possible)
}

pub(crate) fn has_rdma_adapter(evidence: &Evidence) -> bool {
    evidence.pci.iter().any(|device| device.kind == PciKind::RdmaAdapter)
}

pub fn measured(evidence: &Evidence, measure: Measure) -> impl Iterator<Item = &Measurement> {
    evidence.peers.measurements.iter().filter(move |cell| cell.measure == measure)
}
