use crate::analysis::topology::redirects;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::AcsRedirectsP2p,
    title: "PCIe bridges send peer traffic up to the CPU",
    detects: "PCIe Access Control Services (ACS) set to redirect requests, completions or egress on a bridge between two GPUs, or between a GPU and an RDMA adapter, that share a PCIe switch. Other bridges do not count, and neither does SrcValid alone. If the input does not show the PCIe topology, any such bit is a possible cause. It is only a warning if `probe` finds the pairs fast and correct anyway.",
    matters: "Traffic that could cross the switch goes through the CPU instead. Multi-GPU jobs run many times slower, or hang.",
    example: Pasted(
        "ACSCtl: SrcValid+ TransBlk- ReqRedir+ CmpltRedir+ UpstreamFwd+ EgressCtrl- DirectTrans-",
    ),
    fix: "Find out whether those bridges lie between the GPUs:\n$ sudo lspci -vvv | gpuwhy explain -\nIf so, turn ACS off in the firmware; the kernel turns it on again while an IOMMU is enabled. Risk: devices are less isolated from each other.",
    sources: &[sources::NCCL_TROUBLESHOOTING, sources::ACS_CASE],
    check: Check::Single(check),
};

/// The bridge's ACS register, with its address.
fn register(bridge: &&PciDevice) -> Option<Quote> {
    let quote = &bridge.acs_control.as_ref()?.quote;
    let unnamed = bridge.address.filter(|address| !quote.text.contains(&address.to_string()));
    Some(quote.with_text(words::optional("", unnamed, " ") + &quote.text))
}

fn check(evidence: &Evidence) -> Option<Draft> {
    if !evidence.pci.iter().any(redirects) {
        return None;
    }
    let above = |address| topology::bridges_above(evidence, address);
    let gpus: Vec<_> = evidence.gpus.iter().map(|gpu| above(gpu.address)).collect();
    let adapters = evidence.pci.iter().filter(|device| device.kind == PciKind::RdmaAdapter);
    let adapters: Vec<_> = adapters.map(|adapter| above(adapter.address)).collect();
    let (mut between_gpus, mut to_adapters) = (Vec::new(), Vec::new());
    for (position, gpu) in gpus.iter().enumerate() {
        let others = &gpus[position + 1..];
        between_gpus.extend(others.iter().flat_map(|other| topology::shared_path(gpu, other)));
        to_adapters.extend(adapters.iter().flat_map(|adapter| topology::shared_path(gpu, adapter)));
    }
    let redirected =
        || pairs::tested(evidence).filter(|test| !test.redirecting(evidence).is_empty());
    let failing: Vec<PairTest> = redirected().filter(PairTest::is_faulty).collect();
    between_gpus.extend(failing.iter().flat_map(|test| test.redirecting(evidence)));
    let over_pcie = !topology::all_use_nvlink(evidence) && !topology::has_no_peer_access(evidence);
    let on_path = |path: &[&PciDevice]| path.iter().any(|bridge| redirects(bridge));
    let (severity, between) = match (on_path(&between_gpus), on_path(&to_adapters)) {
        _ if !failing.is_empty() => (Error, "between GPUs whose direct copies fail their tests"),
        // `probe` tests one pair at a time, but a job's pairs share the link to the CPU.
        (true, _) if over_pcie && redirected().next().is_some() => (
            Warning,
            "between GPUs that share a PCIe switch, which can slow a job on several pairs, though one pair at a time did well",
        ),
        (true, _) if over_pcie => (
            Error,
            "between GPUs that share a PCIe switch, so a job on several GPUs can run many times slower, or hang",
        ),
        (_, true) => (
            Warning,
            "between GPUs and their network adapters, which can slow or hang a job on several nodes",
        ),
        (true, false) => (Note, "between GPUs whose peer traffic does not use PCIe"),
        (false, false) => {
            let is_placed = !gpus.is_empty() && gpus.iter().all(|bridges| !bridges.is_empty());
            let unread =
                between_gpus.iter().chain(&to_adapters).any(|bridge| bridge.acs_control.is_none());
            return without_topology(evidence, is_placed, unread);
        }
    };
    let all = between_gpus.into_iter().chain(to_adapters).filter(|bridge| redirects(bridge));
    let mut bridges = all.unique_by(|bridge| bridge.address).collect_vec();
    bridges.sort_by_key(|bridge| bridge.address);
    let addresses = words::distinct(bridges.iter().filter_map(|bridge| bridge.address));
    let summary = format!(
        "PCIe access control (ACS) redirects peer traffic through the CPU on {} {between}",
        words::count(addresses.len(), "bridge")
    );
    let draft = if evidence.in_virtual_machine() {
        Draft::new(Note, Possible, summary).fix("Change nothing here: a virtual machine's PCIe layout may not be the real one, and its host needs ACS. If jobs on several GPUs are slow, ask the provider.")
    } else if severity == Note {
        Draft::new(Note, Certain, summary)
            .fix("Nothing, while these GPUs exchange data over NVLink or not at all.")
    } else {
        Draft::new(severity, Certain, summary).fix(fix(&addresses))
    };
    let went_down =
        evidence.probe.iter().flat_map(|probe| &probe.unfinished).any(|test| test.direct);
    let has_hung = went_down || failing.iter().any(|test| test.results.failure.is_some());
    let draft = draft.when(has_hung, |draft| draft.causes(&[ProbeHung]));
    Some(draft.quotes(bridges.iter().filter_map(register)).subjects(addresses))
}

fn fix(addresses: &[String]) -> String {
    format!(
        "As root, turn the redirection off until the next reboot. Risk: these devices are then no longer isolated from each other, so do not do it on a host that passes them to virtual machines.\n\
         $ for b in {}; do sudo setpci -s $b ECAP_ACS+0x6.w=0000:002c; done\n\
         To make it last, turn ACS off in the firmware, or boot with this kernel option (in GRUB, escape each semicolon): `pci=disable_acs_redir={}`",
        addresses.join(" "),
        addresses.join(";")
    )
}

/// For a paste that shows ACS registers, but not whether their bridges lie between the GPUs.
fn without_topology(evidence: &Evidence, gpus_placed: bool, path_unread: bool) -> Option<Draft> {
    let symptoms =
        [MessageKind::PeerDataWrong, MessageKind::RdmaCompletionError, MessageKind::Lockup];
    let has_symptom = environment::has_any(evidence, &symptoms);
    let may_matter = |device: &&PciDevice| match device.address {
        None => !gpus_placed || path_unread,
        Some(_) => !gpus_placed && matches!(device.kind, PciKind::Bridge | PciKind::Unknown),
    };
    let suspects: Vec<&PciDevice> =
        evidence.pci.iter().filter(|device| redirects(device)).filter(may_matter).collect();
    let paths = &evidence.peers.paths;
    let is_close =
        |pair: &PeerPath| ["PIX", "PXB"].contains(&pair.path.as_str()) || pair.is_nvlink();
    let no_shared_switch = !paths.is_empty() && !paths.iter().any(is_close);
    let whole_dump = evidence.pci.iter().any(|device| device.kind == PciKind::Other)
        && evidence.pci.iter().any(|device| device.secondary_bus.is_some());
    let is_ruled_out = (no_shared_switch || whole_dump && !path_unread) && !has_symptom;
    if suspects.is_empty() || evidence.is_live() || is_ruled_out {
        return None;
    }
    let summary = "PCIe access control (ACS) redirects peer traffic on some bridges, which slows or hangs a job on several GPUs if they lie between them; the input does not show whether they do";
    let severity = if evidence.in_virtual_machine() { Note } else { Warning };
    let draft = Draft::new(severity, if has_symptom { Likely } else { Possible }, summary);
    let draft = draft.subjects(suspects.iter().filter_map(|device| device.address));
    Some(draft.quotes(suspects.iter().filter_map(register)))
}
