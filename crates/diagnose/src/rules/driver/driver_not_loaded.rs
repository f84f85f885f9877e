use crate::knowledge::architectures;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::DriverNotLoaded,
    title: "The kernel driver is not running",
    detects: "nvidia-smi or NVML finding no driver, a module that the kernel refuses or lacks, another driver holding the GPU, or an NVIDIA GPU on the bus with no module loaded. In `scan`: a `--driver` that has dropped the GPU.",
    matters: "Nothing can use the GPU. It often follows a kernel upgrade for which the module was not rebuilt, or Secure Boot refusing an unsigned module.",
    example: Example::Pasted(
        "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.",
    ),
    fix: "As root, load the module and read why it fails:\n$ sudo modprobe nvidia; sudo dmesg | tail -20\nIf it is not found, install the driver, or rebuild it for the running kernel with `sudo dkms autoinstall`.",
    sources: &[sources::KERNEL_MODULES],
    causes: &[FindingId::LibraryMissing, FindingId::FabricManagerNotReady],
    check,
};

const SIGNS: [MessageKind; 6] = [
    MessageKind::ModuleRefused,
    MessageKind::ModuleAbsent,
    MessageKind::OtherDriverBound,
    MessageKind::GpuUnsupportedByDriver,
    MessageKind::DriverUnreachable,
    MessageKind::DevicesAbsent,
];

fn check(evidence: &Evidence) -> Option<Draft> {
    by_machine(evidence).or_else(|| by_target(evidence))
}

fn by_target(evidence: &Evidence) -> Option<Draft> {
    let driver = environment::driver(evidence).filter(|_| environment::is_only_named(evidence))?;
    // On Windows a branch goes on through the next few numbers, as 470 did to 475.
    let last_branch = |arch| {
        architectures::find(arch)?.last_branch.filter(|last| driver.value.major() >= last + 10)
    };
    let (gpu, arch, last) = environment::archs(evidence)
        .find_map(|(gpu, arch)| Some((gpu, arch, last_branch(arch)?)))?;
    let summary = format!(
        "{} no longer supports {}, so nothing could use that GPU",
        environment::the_driver(evidence),
        environment::describe(gpu, arch)
    );
    let draft = Draft::new(Error, Likely, summary).subjects([arch]).quote(&driver.quote);
    let source = if last == 580 { sources::END_OF_580 } else { sources::LEGACY_BRANCHES };
    Some(draft.cite(source).fix(format!("Stay on branch {last}, the last that supports it.")))
}

fn by_machine(evidence: &Evidence) -> Option<Draft> {
    let cards = || evidence.pci.iter().filter(|device| device.kind == PciKind::NvidiaGpu);
    let nouveau = cards().find(|card| card.kernel_driver.as_deref() == Some("nouveau"));
    let error = evidence.error(Api::Nvml, &[9]);
    let not_found = environment::no_driver_found(evidence);
    let logged = not_found.is_some();
    let quotes = environment::quotes_of(evidence, &SIGNS)
        .chain(not_found)
        .chain(error.map(|error| error.quote.clone()));
    let mut confidence = Certain;
    match &evidence.host {
        Some(host) => {
            let loaded = evidence.driver.version.is_some()
                || host.modules.iter().any(|module| module == "nvidia");
            let for_this_host =
                cards().any(|card| card.kernel_driver.as_deref() != Some("vfio-pci"));
            (!loaded
                && for_this_host
                && !evidence.has(MessageKind::AddressesUnassigned)
                && !environment::uses_windows_driver(evidence))
            .then_some(())?;
        }
        None if is_seen_working(evidence) || evidence.has(MessageKind::AddressesUnassigned) => {
            return None;
        }
        None if environment::uses_windows_driver(evidence) => return without_modules(evidence),
        None if nouveau.is_some()
            || SIGNS.iter().any(|sign| evidence.has(*sign))
            || error.is_some() => {}
        // A framework says the same of a driver that is only out of its reach.
        None if logged && !evidence.in_container() && evidence.driver.version.is_none() => {
            confidence = Likely
        }
        None => return None,
    }
    let (cause, fix) = cause(evidence, nouveau.is_some());
    let draft = Draft::new(
        Error,
        confidence,
        format!("the NVIDIA kernel driver is not running{cause}, so nothing can use the GPU"),
    )
    .quotes(quotes)
    .quotes(
        cards()
            .filter(|_| evidence.host.is_some() || nouveau.is_some())
            .map(|card| card.quote.clone()),
    )
    .fix(fix);
    Some(if confidence == Certain {
        draft.unless(&[FindingId::StubLibrary])
    } else {
        draft.unless(&[FindingId::StubLibrary, FindingId::DriverLibraryMismatch])
    })
}

/// A failure of nvidia-smi itself stands, unless its table follows or the failure is a container's.
fn is_seen_working(evidence: &Evidence) -> bool {
    let failure =
        evidence.message(MessageKind::DriverUnreachable).filter(|_| !evidence.in_container());
    let is_later = |table: &Quote| {
        failure.is_none_or(|failure| {
            table.source == failure.quote.source && table.line > failure.quote.line
        })
    };
    evidence.gpus.iter().any(|gpu| gpu.usage.is_some() && is_later(&gpu.quote))
}

/// Under WSL there is no module and no /proc/driver/nvidia, so only nvidia-smi's word counts.
fn without_modules(evidence: &Evidence) -> Option<Draft> {
    let draft = Draft::new(
        Error,
        Likely,
        "nvidia-smi cannot reach the Windows driver, so nothing can use the GPU",
    )
    .quote(&evidence.message(MessageKind::DriverUnreachable)?.quote);
    Some(draft.fix("Install or repair the driver in Windows. Under WSL, remove any Linux driver package, and run `wsl --update`."))
}

fn cause(evidence: &Evidence, nouveau: bool) -> (String, &'static str) {
    let refusal = evidence
        .message(MessageKind::ModuleRefused)
        .map(|message| message.text("rest").unwrap_or("see the kernel log"));
    match refusal {
        Some(reason)
            if ["key", "not permitted"].iter().any(|word| reason.to_lowercase().contains(word)) =>
        {
            (
                ": Secure Boot refuses the module's signature".to_owned(),
                "Install your distribution's signed module, enrol the key that signed this one (mokutil --import), or turn Secure Boot off in the firmware, which also lets other unsigned code boot.",
            )
        }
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
