use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::PcieLinkDegraded,
    title: "A GPU's PCIe link is narrower or slower than it can be",
    detects: "A link with fewer lanes than the card has, or a lower PCIe generation while the GPU is busy. An idle GPU lowers both to save power, so that does not count. Nor do the narrow links of laptops and of models that are narrow by design; a card whose model is unknown may have 8 lanes.",
    matters: "Copies to and from the GPU slow in proportion. Jobs that keep their data on the GPU hardly notice.",
    example: Pasted("GPU Link Info\n    Link Width\n        Max : 16x\n        Current : 2x"),
    fix: "An idle link saves power, so measure it under load, with `gpuwhy probe` or by running this during a job:\n$ nvidia-smi --query-gpu=pcie.link.gen.current,pcie.link.gen.max,pcie.link.width.current,pcie.link.width.max,pstate,utilization.gpu --format=csv\nIf it stays so, see in the mainboard's manual how many lanes that slot gets. Then reseat the card and its riser, or move it to a full slot.",
    sources: &[sources::NVIDIA_SMI],
    check: Check::Single(check),
};

const BUSY_PERCENT: u32 = 30;
const IDLE_STATE: u32 = 8;

/// What is wrong with a link, in words.
fn degradation(link: &Link, normal_lanes: Option<u32>) -> Option<String> {
    let is_busy = link.load_percent() >= Some(BUSY_PERCENT);
    // In states slower than P2 the driver lowers the link, even while a desktop uses the GPU.
    let at_full_speed = is_busy && link.performance_state.is_none_or(|state| state <= 2);
    let is_idle = link.performance_state >= Some(IDLE_STATE)
        || link.performance_state.is_none() && link.load_percent() == Some(0);
    let max_lanes = link.max_lanes.or(link.marked_narrow.map(|_| 16));
    let narrow = link.lanes.zip(max_lanes).filter(|(lanes, max)| {
        !is_idle && (1..normal_lanes.unwrap_or(*max).min(*max)).contains(lanes)
    });
    let narrow = narrow.map(|(lanes, _)| {
        link.max_lanes.map_or(format!("only x{lanes}"), |max| format!("x{lanes} of x{max}"))
    });
    let slow =
        link.generation.zip(link.max_generation).filter(|(now, max)| at_full_speed && now < max);
    let slow = slow.map(|(now, max)| format!("generation {now} of {max} under load"));
    Some(words::list(narrow.into_iter().chain(slow))).filter(|text| !text.is_empty())
}

fn normal_lanes(evidence: &Evidence, gpu: &Gpu) -> Option<u32> {
    let name = environment::gpu_name(evidence, gpu).unwrap_or_default();
    let is_laptop = ["Laptop", "Max-Q", "Mobile"].iter().any(|word| name.contains(word));
    match environment::model(evidence, gpu) {
        _ if is_laptop => Some(4),
        Some(model) => model.normal_lanes,
        // The kernel and lspci may not name the model, and many are x8 by design.
        None => gpu.link.is_none().then_some(8),
    }
}

/// The link as the PCI bus or the kernel log shows it. The driver's reading is better, since it
/// comes with the load. In a virtual machine these values are made up.
fn link_on_bus(evidence: &Evidence, gpu: &Gpu) -> Option<Link> {
    let address = gpu.address.filter(|_| !evidence.in_virtual_machine())?;
    let performance_state = gpu.usage.as_ref().and_then(|usage| usage.performance_state);
    if let Some(link) = evidence.pci_device(address).and_then(|device| device.link.clone()) {
        return Some(Link { performance_state, ..link });
    }
    let mut messages = evidence.messages_of(MessageKind::LinkLimited);
    let message = messages.find(|message| message.value("address") == Some(address))?;
    let (lanes, max_lanes) = (message.value("lanes"), message.value("max_lanes"));
    let quote = message.quote.clone();
    Some(Link { lanes, max_lanes, performance_state, quote, ..Link::default() })
}

fn has_half_its_lanes(gpu: &Gpu) -> bool {
    gpu.link.as_ref().is_some_and(|link| {
        link.lanes.map(|lanes| lanes.saturating_mul(2)) == link.max_lanes
            && link.generation == link.max_generation
    })
}

fn check(evidence: &Evidence) -> Option<Draft> {
    let mut degraded = Vec::new();
    for gpu in &evidence.gpus {
        let Some(link) = gpu.link.clone().or_else(|| link_on_bus(evidence, gpu)) else { continue };
        let text = degradation(&link, normal_lanes(evidence, gpu));
        degraded.extend(text.map(|text| (gpu, text, link.quote)));
    }
    if degraded.is_empty() {
        return without_heading(evidence);
    }
    let summary = format!(
        "the PCIe link of {} runs at {}, which slows copies to and from the GPU in proportion",
        words::gpus(degraded.iter().map(|(gpu, ..)| *gpu)),
        words::list(degraded.iter().map(|(_, text, _)| text))
    );
    let quotes = degraded
        .iter()
        .map(|(gpu, text, quote)| quote.with_text(format!("{}: {text}", gpu.label())));
    let was_tested =
        |gpu: &Gpu| gpu.link.as_ref().is_some_and(|link| link.under_test == Some(true));
    let draft = match degraded.iter().all(|(gpu, ..)| was_tested(gpu)) {
        true if evidence.in_virtual_machine() => {
            let severity = if evidence.gpus.iter().all(has_half_its_lanes) { Note } else { Warning };
            Draft::new(severity, Possible, summary).fix("This is a virtual machine, and some instance types give each GPU fewer lanes by design. Ask the provider what this one should have.")
        }
        true => Draft::new(Warning, Certain, summary).fix("See in the mainboard's manual how many lanes that slot gets, and of which generation. Then reseat the card and its riser, or move it to a full slot."),
        false => Draft::new(Warning, Possible, summary),
    };
    Some(draft.quotes(quotes).subjects(degraded.iter().map(|(gpu, ..)| gpu.label())))
}

/// For the output of `lspci -s GPU -vv | grep Lnk`, which does not name the device. It counts only
/// if every link in it is an x16 one, since others belong to other cards.
fn without_heading(evidence: &Evidence) -> Option<Draft> {
    let devices = evidence.pci.iter().filter(|device| device.kind == PciKind::Unknown);
    let nameless = || devices.clone().filter_map(|device| device.link.as_ref());
    let has_other_card = nameless().any(|link| link.max_lanes.is_some_and(|lanes| lanes != 16));
    if has_other_card || evidence.gpus.iter().any(|gpu| gpu.link.is_some()) {
        return None;
    }
    let normal = evidence.gpus.iter().filter_map(|gpu| normal_lanes(evidence, gpu)).min();
    let (link, text) = nameless().find_map(|link| Some((link, degradation(link, normal)?)))?;
    let summary = format!(
        "a PCIe link, presumably the GPU's, runs at {text}, which slows copies in proportion"
    );
    Some(Draft::new(Warning, Possible, summary).quote(&link.quote))
}
