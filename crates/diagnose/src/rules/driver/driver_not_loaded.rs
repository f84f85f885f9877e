use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::DriverNotLoaded,
    title: "The kernel driver is not running",
    detects: "nvidia-smi or NVML finding no driver, a module that the kernel refuses or lacks, another driver holding the GPU, or an NVIDIA GPU on the bus with no module loaded. In `scan`: a `--driver` that has dropped the GPU.",
    matters: "Nothing can use the GPU. It often follows a kernel upgrade for which the module was not rebuilt, or Secure Boot refusing an unsigned module.",
    example: Pasted(
        "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.",
    ),
    fix: "As root, load the module and read why it fails:\n$ sudo modprobe nvidia; sudo dmesg | tail -20\nIf it is not found, install the driver, or rebuild it for the running kernel with `sudo dkms autoinstall`.",
    sources: &[sources::KERNEL_MODULES],
    check: Check::FirstOf(&[by_machine, by_target]),
};

const MESSAGES: [MessageKind; 6] = [
    MessageKind::ModuleRefused,
    MessageKind::ModuleAbsent,
    MessageKind::OtherDriverBound,
    MessageKind::GpuUnsupportedByDriver,
    MessageKind::DriverUnreachable,
    MessageKind::DevicesAbsent,
];

/// A driver named with `--driver` that has dropped a GPU.
fn by_target(evidence: &Evidence) -> Option<Draft> {
    let driver = environment::driver_from_flag(evidence)?;
    // On Windows a branch goes on through the next few numbers, as 470 did to 475.
    let last_branch = |arch| {
        architectures::find(arch)?.last_branch.filter(|last| driver.value.major() >= last + 10)
    };
    let (gpu, arch, last) = environment::archs(evidence)
        .find_map(|(gpu, arch)| Some((gpu, arch, last_branch(arch)?)))?;
    let (name, gpu) = (environment::the_driver(evidence), environment::describe(gpu, arch));
    let summary = format!("{name} no longer supports {gpu}, so nothing could use that GPU");
    let draft = Draft::new(Error, Likely, summary).subjects([arch]).quote(driver);
    let source = if last == 580 { sources::END_OF_580 } else { sources::LEGACY_BRANCHES };
    Some(draft.cite(source).fix(format!("Stay on branch {last}, the last that supports it.")))
}

fn by_machine(evidence: &Evidence) -> Option<Draft> {
    let cards = || environment::pci_gpus(evidence);
    let has_nouveau = cards().any(|card| card.kernel_driver.as_deref() == Some("nouveau"));
    let error = evidence.error(&["NVML_ERROR_DRIVER_NOT_LOADED"]);
    let not_found = environment::no_driver_found(evidence);
    let has_version = evidence.driver.version.is_some();
    let is_windows = environment::uses_windows_driver(evidence);
    let confidence = match &evidence.host {
        // The firmware's fault, which gpu-not-visible reports.
        _ if evidence.has(MessageKind::AddressesUnassigned) => return None,
        Some(host) => {
            let is_loaded = has_version || host.modules.iter().any(|module| module == "nvidia");
            let is_for_guests =
                cards().all(|card| card.kernel_driver.as_deref() == Some("vfio-pci"));
            (!is_loaded && !is_for_guests && !is_windows).then_some(Certain)?
        }
        None if is_seen_working(evidence) => return None,
        None if is_windows => return on_windows(evidence),
        None if has_nouveau || error.is_some() => Certain,
        None if environment::has_any(evidence, &MESSAGES) => Certain,
        // A framework also says this when the driver runs but is out of its reach.
        None if not_found.is_some() && !evidence.in_container() && !has_version => Likely,
        None => return None,
    };
    let (cause, fix) = cause(evidence, has_nouveau);
    let summary =
        format!("the NVIDIA kernel driver is not running{cause}, so nothing can use the GPU");
    let cards = cards().filter(|_| evidence.is_live() || has_nouveau);
    let draft = Draft::new(Error, confidence, summary)
        .quotes(environment::quotes_of(evidence, &MESSAGES).chain(not_found))
        .quotes(error)
        .quotes(cards.map(|card| &card.quote))
        .unless(&[StubLibrary])
        .fix(fix);
    let is_unsure = confidence != Certain;
    Some(draft.when(is_unsure, |draft| draft.unless(&[DriverLibraryMismatch])))
}

/// Whether a pasted nvidia-smi table shows the driver running. If nvidia-smi also failed, outside a
/// container, only a table that comes later counts.
fn is_seen_working(evidence: &Evidence) -> bool {
    let failure =
        evidence.message(MessageKind::DriverUnreachable).filter(|_| !evidence.in_container());
    let follows =
        |table: &Quote, other: &Quote| table.source == other.source && table.line > other.line;
    let is_later = |table: &Quote| failure.is_none_or(|failure| follows(table, &failure.quote));
    evidence.gpus.iter().any(|gpu| gpu.usage.is_some() && is_later(&gpu.quote))
}

/// Windows and WSL have no kernel module to look for, so only a failure of nvidia-smi counts.
fn on_windows(evidence: &Evidence) -> Option<Draft> {
    let summary = "nvidia-smi cannot reach the Windows driver, so nothing can use the GPU";
    let fix = "Install or repair the driver in Windows. Under WSL, remove any Linux driver package, and run `wsl --update`.";
    let message = evidence.message(MessageKind::DriverUnreachable)?;
    Some(Draft::new(Error, Likely, summary).quote(message).fix(fix))
}

fn cause(evidence: &Evidence, nouveau: bool) -> (String, &'static str) {
    let refusal = evidence.message(MessageKind::ModuleRefused);
    let refusal = refusal.map(|message| message.text("rest").unwrap_or("see the kernel log"));
    let is_unsigned = |reason: &str| reason.contains("key") || reason.contains("not permitted");
    match refusal {
        Some(reason) if is_unsigned(&reason.to_lowercase()) => (
            ": Secure Boot refuses the module's signature".to_owned(),
            "Install your distribution's signed module, enrol the key that signed this one (mokutil --import), or turn Secure Boot off in the firmware, which also lets other unsigned code boot.",
        ),
        _ if nouveau || evidence.has(MessageKind::OtherDriverBound) => (
            ": another driver holds the GPU".to_owned(),
            "`lspci -k` names it. For nouveau, put `blacklist nouveau` in a file in /etc/modprobe.d, rebuild the initramfs and reboot.",
        ),
        _ if evidence.has(MessageKind::GpuUnsupportedByDriver) => (
            ": the installed module does not accept this GPU".to_owned(),
            "Install a driver that supports it. Kepler ends with branch 470, and Maxwell, Pascal and Volta with 580. The open modules need Turing or newer.",
        ),
        Some(reason) => (format!(": the kernel refuses the module ({reason})"), RULE.fix),
        None if evidence.has(MessageKind::ModuleAbsent) => {
            (": there is no module for the running kernel".to_owned(), RULE.fix)
        }
        None => (String::new(), RULE.fix),
    }
}
