//! Draws the PCIe tree from the host to each GPU, and marks the devices that findings name.

use std::collections::BTreeMap;

use gpuwhy_diagnose::analysis::topology;
use gpuwhy_diagnose::{Finding, Severity};
use gpuwhy_evidence::{Evidence, FindingId, Gpu, PciAddress, PciKind};
use maud::{Markup, html};

/// Only these mark a device. A finding about how a job uses a GPU is not the GPU's fault.
const HARDWARE_FINDINGS: [FindingId; 8] = [
    FindingId::AcsRedirectsP2p,
    FindingId::IommuTranslatesP2p,
    FindingId::PcieLinkDegraded,
    FindingId::XidError,
    FindingId::EccErrors,
    FindingId::GpuThrottled,
    FindingId::GpuCorrupts,
    FindingId::GpuUnderperforms,
];

/// The devices directly below one device, by address.
#[derive(Default)]
struct Branch(BTreeMap<PciAddress, Branch>);

/// Empty if no bridge is known, since a flat tree shows nothing. The classes are in `style.css`.
pub(crate) fn tree(evidence: &Evidence, findings: &[&Finding]) -> Markup {
    let adapters = evidence.pci.iter().filter(|pci| pci.kind == PciKind::RdmaAdapter);
    let leaves = evidence.gpus.iter().map(|gpu| gpu.address).chain(adapters.map(|pci| pci.address));
    let mut root = Branch::default();
    for leaf in leaves.flatten() {
        let above = topology::bridges_above(evidence, Some(leaf));
        let path = above.iter().rev().filter_map(|bridge| bridge.address).chain([leaf]);
        path.fold(&mut root, |branch, address| branch.0.entry(address).or_default());
    }
    html! {
        @if root.0.values().any(|branch| !branch.0.is_empty()) {
            figure.long { ul.tree { li { "Host" (branches(&root, evidence, findings)) } } }
        }
    }
}

fn branches(branch: &Branch, evidence: &Evidence, findings: &[&Finding]) -> Markup {
    html! {
        @if !branch.0.is_empty() {
            ul { @for (address, below) in &branch.0 { li { (device(*address, evidence, findings)) (branches(below, evidence, findings)) } } }
        }
    }
}

fn device(address: PciAddress, evidence: &Evidence, findings: &[&Finding]) -> Markup {
    let gpu = evidence.gpus.iter().find(|gpu| gpu.address == Some(address));
    let names = [Some(address.to_string()), gpu.map(Gpu::label)];
    let is_about_it = |finding: &&&Finding| {
        finding.severity > Severity::Note
            && HARDWARE_FINDINGS.iter().any(|id| finding.id == *id)
            && names.iter().flatten().any(|name| finding.subjects.contains(name))
    };
    let faults: Vec<_> = findings.iter().filter(is_about_it).collect();
    let is_adapter =
        evidence.pci_device(address).is_some_and(|pci| pci.kind == PciKind::RdmaAdapter);
    let class =
        faults.iter().map(|fault| fault.severity).max().map(|worst| format!("fault {worst}"));
    html! {
        span class=[class] {
            code { (address) } " "
            @match gpu {
                Some(gpu) => { b { @if let Some(index) = gpu.index { "GPU " (index) } @else { "GPU" } } " " (gpu.name.as_deref().unwrap_or_default()) },
                None if is_adapter => "network adapter",
                None => span.soft { "bridge" },
            }
            @for fault in faults { " " b class=(fault.severity) { (fault.id) } }
        }
    }
}
