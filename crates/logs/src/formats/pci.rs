//! What lspci's listing and its tree share.

use gpuwhy_evidence::{Evidence, Gpu, PciDevice, PciKind, redact};

/// `Tesla K40m` from `NVIDIA Corporation GK110BGL [Tesla K40m] (rev a1)`.
pub(crate) fn product_name(description: &str) -> String {
    let description = description.split(" (rev ").next().unwrap_or_default();
    let description = description.split(" (prog-if").next().unwrap_or_default();
    let bracketed = description.split('[').skip(1).filter_map(|part| part.split_once(']'));
    let product = bracketed.map(|(name, _)| name).find(|name| !name.contains(':'));
    let name = product.filter(|_| description.contains("NVIDIA")).unwrap_or(description);
    redact::secrets(name).chars().take(100).collect()
}

/// Devices that are nothing to do with GPUs keep only their address and their kind.
pub(crate) fn record(mut device: PciDevice, evidence: &mut Evidence) {
    match device.kind {
        PciKind::Other => {
            device =
                PciDevice { address: device.address, kind: device.kind, ..PciDevice::default() }
        }
        PciKind::NvidiaGpu if !evidence.gpus.iter().any(|gpu| gpu.address == device.address) => {
            // The PCI database's names differ from the driver's, so they stay with the PCI device.
            evidence.add_gpu(Gpu {
                address: device.address,
                quote: device.quote.clone(),
                ..Gpu::default()
            });
        }
        _ => {}
    }
    evidence.add_pci_device(device);
}
