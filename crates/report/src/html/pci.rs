//! The way from the host to each GPU, with what the findings name marked on it.

use std::collections::BTreeMap;

use gpuwhy_diagnose::analysis::topology;
use gpuwhy_diagnose::{Finding, Severity};
use gpuwhy_evidence::{Evidence, FindingId, PciAddress, PciKind};
use maud::{Markup, html};

/// Findings about a job's use of a GPU are no fault of the device.
const OF_HARDWARE: [FindingId; 8] = [
    FindingId::AcsRedirectsP2p,
    FindingId::IommuTranslatesP2p,
    FindingId::PcieLinkDegraded,
    FindingId::XidError,
    FindingId::EccErrors,
    FindingId::GpuThrottled,
    FindingId::GpuCorrupts,
    FindingId::GpuUnderperforms,
];

#[derive(Default)]
struct Branch(BTreeMap<PciAddress, Branch>);

pub(crate) fn tree(evidence: &Evidence, findings: &[&Finding]) -> Markup {
    let adapters = evidence.pci.iter().filter(|own| own.kind == PciKind::RdmaAdapter);
    let ends = evidence.gpus.iter().map(|gpu| gpu.address).chain(adapters.map(|own| own.address));
    let mut root = Branch::default();
    for end in ends.flatten() {
        let above = topology::bridges_above(evidence, Some(end));
        let way = above.iter().rev().filter_map(|bridge| bridge.address).chain([end]);
        way.fold(&mut root, |branch, address| branch.0.entry(address).or_default());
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
    let names = [Some(address.to_string()), gpu.map(|own| own.label())];
    let names_it = |finding: &&&Finding| {
        finding.severity > Severity::Note
            && OF_HARDWARE.iter().any(|id| finding.id == *id)
            && names.iter().flatten().any(|name| finding.subjects.contains(name))
    };
    let faults: Vec<_> = findings.iter().filter(names_it).collect();
    let is_adapter =
        evidence.pci_device(address).is_some_and(|own| own.kind == PciKind::RdmaAdapter);
    let tone = faults.iter().map(|own| own.severity).max().map(|own| format!("fault {own}"));
    html! {
        span class=[tone] {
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
