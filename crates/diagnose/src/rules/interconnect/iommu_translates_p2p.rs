use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::IommuTranslatesP2p,
    title: "The IOMMU translates or blocks the GPUs' transfers",
    detects: "AMD-Vi or DMAR faults from a device that may be an NVIDIA GPU, or a translating IOMMU on a bare-metal machine with several GPUs. Without a fault or a symptom it is a note for GeForce cards, for GPUs joined by NVLink, and when `probe` finds the pairs fast and correct.",
    matters: "NVIDIA does not support PCIe peer traffic through a translating IOMMU on bare-metal Linux. Transfers hang, crawl or silently corrupt data.",
    example: Pasted(
        "nvidia 0000:21:00.0: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x0011 address=0xf0139000 flags=0x0020]",
    ),
    fix: "Add iommu=pt on x86, or iommu.passthrough=1 on Arm, to the kernel's command line, or turn the IOMMU (VT-d, AMD-Vi, SMMU) off in the firmware, and reboot. Risk: devices can then reach all memory, and without the IOMMU none can be passed to a virtual machine.",
    sources: &[sources::MULTI_GPU, sources::NCCL_TROUBLESHOOTING],
    check: Check::Single(check),
};

/// Where Intel's integrated graphics always is.
const INTEL_GRAPHICS: PciAddress = PciAddress { domain: 0, bus: 0, device: 2, function: 0 };

fn check(evidence: &Evidence) -> Option<Draft> {
    let draft = by_faults(evidence).or_else(|| by_mode(evidence))?;
    // gpuwhy recognises only the faults of Intel's and AMD's IOMMUs.
    let is_x86 = evidence.is_live() || !evidence.iommu_faults.is_empty();
    let (option, name) = match evidence.has(MessageKind::ArmProcessor) {
        true => ("iommu.passthrough=1", "SMMU"),
        false if is_x86 => ("iommu=pt", "VT-d, AMD-Vi"),
        false => return Some(draft),
    };
    let fix = RULE.fix.replace("iommu=pt on x86, or iommu.passthrough=1 on Arm,", option);
    Some(draft.fix(fix.replace("VT-d, AMD-Vi, SMMU", name)))
}

/// The failed tests that the IOMMU may explain. ACS is the likelier cause where both apply, and so
/// is a GPU that all the failures have in common.
fn failing(evidence: &Evidence) -> Vec<PairTest<'_>> {
    let mut all: Vec<PairTest> = pairs::tested(evidence).filter(PairTest::is_faulty).collect();
    all.retain(|test| test.is_iommu_translated(evidence) && test.redirecting(evidence).is_empty());
    if pairs::common_gpu(evidence, &all).is_some() { Vec::new() } else { all }
}

/// Whether the device that faulted is an NVIDIA GPU. `None` when the evidence does not say.
fn is_gpu(evidence: &Evidence, fault: &IommuFault) -> Option<bool> {
    let address = fault.address?;
    let gpus: Vec<_> = evidence.gpus.iter().filter_map(|gpu| gpu.address).collect();
    if gpus.contains(&address) || evidence.xids.iter().any(|xid| xid.address == Some(address)) {
        return Some(true);
    }
    let is_known = !gpus.is_empty() || evidence.pci_device(address).is_some();
    match fault.kernel_driver.as_deref() {
        Some(driver) if driver != "pci" => Some(driver == "nvidia"),
        _ => (address == INTEL_GRAPHICS || address.function != 0 || is_known).then_some(false),
    }
}

fn by_faults(evidence: &Evidence) -> Option<Draft> {
    let mut faults = Vec::from_iter(&evidence.iommu_faults);
    faults.retain(|fault| is_gpu(evidence, fault) != Some(false));
    let count = faults.iter().map(|fault| fault.count).reduce(u64::saturating_add)?;
    let devices = words::distinct(faults.iter().filter_map(|fault| fault.address));
    let from = words::optional(" from ", Some(words::list(&devices)), "");
    let blocked = format!("the IOMMU blocked at least {}{from}", words::count(count, "transfer"));
    let draft = if faults.iter().any(|fault| is_gpu(evidence, fault) == Some(true)) {
        let effect = ", which is GPU traffic, so jobs can hang or get wrong data";
        Draft::new(Error, Likely, blocked + effect)
    } else {
        let effect = "; if lspci lists that device as a GPU, jobs on it can hang or get wrong data";
        Draft::new(Warning, Possible, blocked + effect)
    };
    Some(draft.subjects(devices).quotes(faults))
}

fn by_mode(evidence: &Evidence) -> Option<Draft> {
    let is_guest = evidence.in_virtual_machine();
    if evidence.gpus.len() < 2 || is_guest || topology::has_no_peer_access(evidence) {
        return None;
    }
    let mut translated =
        environment::pci_gpus(evidence).filter(|gpu| topology::is_iommu_translated(gpu));
    let in_sysfs = translated.find_map(|gpu| {
        let (address, domain) = gpu.address.zip(gpu.iommu_domain.as_ref())?;
        Some(gpu.quote.with_text(format!("{address}: IOMMU domain {domain}")))
    });
    // The kernel logs its default mode even when there is no IOMMU to apply it to.
    let in_effect =
        evidence.has(MessageKind::IommuActive) && !evidence.has(MessageKind::IommuPassthrough);
    let logged = evidence.message(MessageKind::IommuTranslating).filter(|_| in_effect);
    let quote = in_sysfs.or_else(|| Some(logged?.quote.clone()))?;
    let offered = evidence.peers.access.iter().any(|pair| pair.possible);
    let failing = failing(evidence);
    if !failing.is_empty() {
        let names = words::distinct(failing.iter().map(PairTest::name));
        let summary = format!(
            "the IOMMU translates the direct copies of {}, which fail their tests",
            words::count(names.len(), "pair")
        );
        let has_hung = failing.iter().any(|test| test.results.failure.is_some());
        let draft = Draft::new(Error, Likely, summary).subjects(names).quote(&quote);
        return Some(draft.when(has_hung, |draft| draft.causes(&[ProbeHung])));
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
