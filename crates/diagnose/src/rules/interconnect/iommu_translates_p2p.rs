use crate::analysis::probe::pairs::{self, Tested};
use crate::rules::prelude::*;
use gpuwhy_evidence::{IommuFault, PciAddress};

pub(crate) const RULE: Rule = Rule {
    id: FindingId::IommuTranslatesP2p,
    title: "The IOMMU translates or blocks the GPUs' transfers",
    detects: "AMD-Vi or DMAR faults from a device that may be an NVIDIA GPU, or a translating IOMMU on a bare-metal machine with several GPUs. Without a fault or a symptom it is a note for GeForce cards, for GPUs joined by NVLink, and when `probe` finds the pairs fast and right.",
    matters: "NVIDIA does not support PCIe peer traffic through a translating IOMMU on bare-metal Linux. Transfers hang, crawl or silently corrupt data.",
    example: Example::Pasted(
        "nvidia 0000:21:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x0011 address=0xf0139000 flags=0x0020]",
    ),
    fix: "Add iommu=pt on x86, or iommu.passthrough=1 on Arm, to the kernel's command line, or turn the IOMMU (VT-d, AMD-Vi, SMMU) off in the firmware, and reboot. Risk: devices can then reach all memory, and without the IOMMU none can be passed to a virtual machine.",
    sources: &[sources::MULTI_GPU, sources::NCCL_TROUBLESHOOTING],
    causes: &[
        FindingId::CommunicationBound,
        FindingId::P2pSlow,
        FindingId::P2pCorrupts,
        FindingId::XidError,
        FindingId::SoftLockup,
        FindingId::GpuNotVisible,
    ],
    check,
};

/// Where Intel's integrated graphics always is.
const INTEL_GRAPHICS: PciAddress = PciAddress { domain: 0, bus: 0, device: 2, function: 0 };

fn check(evidence: &Evidence) -> Option<Draft> {
    let draft = by_faults(evidence).or_else(|| by_mode(evidence))?;
    // The faults that are read are those of Intel's and AMD's IOMMUs.
    let is_x86 = evidence.host.is_some() || !evidence.iommu_faults.is_empty();
    let (option, name) = match evidence.has(MessageKind::ArmProcessor) {
        true => ("iommu.passthrough=1", "SMMU"),
        false if is_x86 => ("iommu=pt", "VT-d, AMD-Vi"),
        false => return Some(draft),
    };
    Some(
        draft.fix(
            RULE.fix
                .replace("iommu=pt on x86, or iommu.passthrough=1 on Arm,", option)
                .replace("VT-d, AMD-Vi, SMMU", name),
        ),
    )
}

/// ACS is the nearer cause where both apply, but a fault of one GPU is not the IOMMU's.
fn suffering(evidence: &Evidence) -> Vec<Tested<'_>> {
    let mut all: Vec<Tested> = pairs::tested(evidence)
        .filter(|own| own.is_faulty() && own.is_translated(evidence))
        .collect();
    all.retain(|own| own.redirecting(evidence).is_empty());
    if pairs::common_gpu(evidence, &all).is_some() { Vec::new() } else { all }
}

/// `None` when nothing says what the device is.
fn is_gpu(evidence: &Evidence, fault: &IommuFault) -> Option<bool> {
    let address = fault.address?;
    let mut known = evidence.gpus.iter().filter_map(|gpu| gpu.address).peekable();
    let any_known = known.peek().is_some();
    if known.any(|gpu| gpu == address)
        || evidence.xids.iter().any(|xid| xid.address == Some(address))
    {
        return Some(true);
    }
    match fault.kernel_driver.as_deref() {
        Some("nvidia") => Some(true),
        Some(driver) if driver != "pci" => Some(false),
        _ => (address == INTEL_GRAPHICS
            || address.function != 0
            || any_known
            || evidence.pci_device(address).is_some())
        .then_some(false),
    }
}

fn by_faults(evidence: &Evidence) -> Option<Draft> {
    let faults: Vec<&IommuFault> = evidence
        .iommu_faults
        .iter()
        .filter(|fault| is_gpu(evidence, fault) != Some(false))
        .collect();
    let count = faults.iter().map(|fault| fault.count).reduce(u64::saturating_add)?;
    let devices = words::distinct(faults.iter().filter_map(|fault| fault.address));
    let from =
        if devices.is_empty() { String::new() } else { format!(" from {}", words::list(&devices)) };
    let transfers = words::count(count, "transfer");
    let draft = if faults.iter().any(|fault| is_gpu(evidence, fault) == Some(true)) {
        Draft::new(
            Error,
            Likely,
            format!(
                "the IOMMU blocked at least {transfers}{from}, which is GPU traffic, so jobs can hang or get wrong data"
            ),
        )
    } else {
        Draft::new(
            Warning,
            Possible,
            format!(
                "the IOMMU blocked at least {transfers}{from}; if lspci lists that device as a GPU, jobs on it can hang or get wrong data"
            ),
        )
    };
    Some(draft.subjects(devices).quotes(faults.iter().map(|fault| fault.quote.clone())))
}

fn by_mode(evidence: &Evidence) -> Option<Draft> {
    (evidence.gpus.len() > 1
        && !evidence.in_virtual_machine()
        && !topology::has_no_peer_access(evidence))
    .then_some(())?;
    let in_sysfs = evidence.pci.iter().find_map(|device| {
        let domain = device
            .iommu_domain
            .as_ref()
            .filter(|_| device.kind == PciKind::NvidiaGpu && topology::is_translated(device))?;
        Some(device.quote.saying(format!("{}: IOMMU domain {domain}", device.address?)))
    });
    // The kernel logs its default mode even when there is no IOMMU to apply it to.
    let in_effect =
        evidence.has(MessageKind::IommuActive) && !evidence.has(MessageKind::IommuPassthrough);
    let quote = in_sysfs.or_else(|| {
        evidence
            .message(MessageKind::IommuTranslating)
            .filter(|_| in_effect)
            .map(|message| message.quote.clone())
    })?;
    let offered = evidence.peers.access.iter().any(|pair| pair.possible);
    let suffering = suffering(evidence);
    if !suffering.is_empty() {
        let names = words::distinct(suffering.iter().map(Tested::name));
        let summary = format!(
            "the IOMMU translates the direct copies of {}, which fail their tests",
            words::count(names.len(), "pair")
        );
        let has_hung = suffering.iter().any(|own| own.trial.failure.is_some());
        let draft = Draft::new(Error, Likely, summary).subjects(names).quote(&quote);
        return Some(if has_hung { draft.causes(&[FindingId::ProbeHung]) } else { draft });
    }
    let is_harmless = topology::all_use_nvlink(evidence)
        || pairs::pcie_did_well(evidence)
        || !offered && evidence.gpus.iter().all(|gpu| environment::is_geforce(evidence, gpu));
    let severity =
        if is_harmless && !evidence.has(MessageKind::PeerDataWrong) { Note } else { Warning };
    let summary = format!(
        "the IOMMU translates addresses for {}, which can slow, hang or corrupt direct copies between them over PCIe",
        words::gpus(&evidence.gpus)
    );
    Some(Draft::new(severity, Possible, summary).quote(&quote))
}
