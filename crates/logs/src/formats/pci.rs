//! Records PCI devices, for the parsers of lspci and of the kernel log.

use gpuwhy_evidence::{Evidence, Gpu, PciAddress, PciDevice, PciKind, redact};

use crate::span::Span;

pub(crate) fn device_at(address: PciAddress, span: Span) -> PciDevice {
    let quote = span.quote_as(address.to_string());
    PciDevice { address: Some(address), quote, ..PciDevice::default() }
}

/// `Tesla K40m` from `NVIDIA Corporation GK110BGL [Tesla K40m] (rev a1)`.
pub(crate) fn product_name(description: &str) -> String {
    let description = description.split(" (rev ").next().unwrap_or_default();
    let description = description.split(" (prog-if").next().unwrap_or_default();
    let bracketed = description.split('[').skip(1).filter_map(|part| part.split_once(']'));
    let product = bracketed.map(|(name, _)| name).find(|name| !name.contains(':'));
    let name = product.filter(|_| description.contains("NVIDIA")).unwrap_or(description);
    redact::secrets(name).chars().take(100).collect()
}

/// A device that has nothing to do with GPUs keeps only its address and its kind.
pub(crate) fn record(mut device: PciDevice, evidence: &mut Evidence) {
    let PciDevice { address, kind, .. } = device;
    match kind {
        PciKind::Other => device = PciDevice { address, kind, ..PciDevice::default() },
        PciKind::NvidiaGpu if !evidence.gpus.iter().any(|gpu| gpu.address == address) => {
            // The PCI database's names differ from the driver's, so they stay with the PCI device.
            evidence.add_gpu(Gpu { address, quote: device.quote.clone(), ..Gpu::default() });
        }
        _ => {}
    }
    evidence.add_pci_device(device);
}
