//! `lspci -tv`. Its columns rarely survive pasting, but `+-` (more siblings follow) and `\-` (the
//! last one) are enough to tell which bus a line belongs to.

use gpuwhy_evidence::{PciAddress, PciKind};

use super::{BlockParser, pci};
use crate::sink::Sink;
use crate::span::Span;

const NVSWITCH_NAMES: [&str; 4] = ["NVSwitch", "Device 1ac2", "Device 1af1", "Device 22a3"];
const MAX_DEPTH: usize = 32;

#[derive(Default)]
pub(crate) struct LspciTree {
    domain: u32,
    /// The buses that still have devices to come.
    open_buses: Vec<u8>,
    unrelated_lines: u32,
}

fn kind(function: u8, description: &str) -> PciKind {
    if NVSWITCH_NAMES.iter().any(|name| description.contains(name)) {
        PciKind::NvSwitch
    } else if description.starts_with("NVIDIA") && function == 0 && !description.contains("Audio") {
        PciKind::NvidiaGpu
    } else if description.starts_with("Mellanox") {
        PciKind::RdmaAdapter
    } else {
        PciKind::Other
    }
}

/// `[0000:3a]` or `[3b-40]`: the domain if it is given, the first bus, and what follows.
fn bus_range(text: &str) -> Option<(Option<u32>, u8, &str)> {
    let (range, rest) = text.strip_prefix('[')?.split_once(']')?;
    let (domain, buses) = range.split_once(':').unwrap_or(("", range));
    let bus = u8::from_str_radix(buses.split('-').next()?, 16).ok()?;
    Some((u32::from_str_radix(domain, 16).ok(), bus, rest))
}

impl LspciTree {
    /// Records the chain of bridges in a line, and the device at its end. `None` for other text.
    fn parse_line(&mut self, line: Span, sink: &mut Sink) -> Option<()> {
        let text = line.line_text();
        let start = ["+-", "\\-", "-["].iter().filter_map(|mark| text.find(mark)).min()?;
        let mut rest = text[start..].trim_start_matches(['+', '\\', '-']);
        let mut bus;
        if let Some((domain, root, after)) = bus_range(rest) {
            (self.domain, bus, rest) = (domain?, root, after);
            self.open_buses.clear();
        } else {
            bus = *self.open_buses.last()?;
            rest.get(..4).filter(|slot| slot.contains('.'))?;
            if text[start..].starts_with('\\') {
                self.open_buses.pop();
            }
        }
        loop {
            let device = rest.trim_start_matches(['+', '-']);
            if rest[..rest.len() - device.len()].contains('+') && self.open_buses.len() < MAX_DEPTH
            {
                self.open_buses.push(bus);
            }
            let Some((slot, after)) = device.split_at_checked(4) else { return Some(()) };
            let address: PciAddress =
                format!("{:04x}:{bus:02x}:{slot}", self.domain).parse().ok()?;
            let mut found = pci::device_at(address, line);
            let evidence = sink.evidence_from("lspci -tv");
            let Some((_, secondary, after)) = after.strip_prefix('-').and_then(bus_range) else {
                found.kind = kind(address.function, after.trim());
                found.name = Some(pci::product_name(after.trim()));
                pci::record(found, evidence);
                return Some(());
            };
            (found.kind, found.secondary_bus) = (PciKind::Bridge, Some(secondary));
            pci::record(found, evidence);
            (bus, rest) = (secondary, after);
        }
    }
}

impl BlockParser for LspciTree {
    fn on_anchor(&mut self, _: &'static str, _: Span, _: &mut Sink) -> bool {
        self.unrelated_lines = 0;
        true
    }

    fn on_line(&mut self, line: Span, sink: &mut Sink) -> bool {
        // Long names wrap onto lines of their own.
        self.unrelated_lines =
            if self.parse_line(line, sink).is_some() { 0 } else { self.unrelated_lines + 1 };
        self.unrelated_lines < 4
    }
}
