//! lspci's listing at any verbosity, and what `grep` leaves of it.

use gpuwhy_evidence::{Fact, Link, PciAddress, PciDevice, PciKind};

use super::{BlockParser, leading_number, pci, word_after};
use crate::prefix::LinePrefix;
use crate::sink::Sink;
use crate::span::{Span, head};

/// The ACS control register's flags, in the order of their bits.
const ACS_FLAGS: [&str; 7] =
    ["SrcValid", "TransBlk", "ReqRedir", "CmpltRedir", "UpstreamFwd", "EgressCtrl", "DirectTrans"];
/// The command, three registers, and parts of a device's heading.
pub(crate) const ANCHORS: &[&str] = &[
    "lspci",
    "ACSCtl:",
    "LnkCap:",
    "LnkSta:",
    "bridge:",
    "bridge [0",
    "controller:",
    "controller [0",
    ": 10de:",
];
/// The listing has ended after this many lines in a row that are not lspci's.
const MAX_UNRELATED_LINES: u32 = 150;

#[derive(Default)]
pub(crate) struct Lspci {
    prefix: LinePrefix,
    device: PciDevice,
    link: Link,
    unrelated_lines: u32,
}

/// `3b:00.0 3D controller: NVIDIA Corporation ...`
fn heading(line: &str) -> Option<(PciAddress, &str, &str)> {
    let (slot, rest) =
        line.split_once(' ').filter(|(slot, _)| matches!(slot.as_bytes(), [.., b'.', _]))?;
    let address = slot.parse().ok()?;
    let (class, description) = rest.split_once(": ")?;
    Some((address, class, description))
}

fn kind(class: &str, description: &str) -> PciKind {
    let nvidia =
        description.to_ascii_lowercase().contains("nvidia") || description.contains("10de:");
    let is = |names: &[&str]| names.iter().any(|name| class.starts_with(name));
    if is(&["PCI bridge", "0604"]) {
        PciKind::Bridge
    } else if nvidia && is(&["VGA", "3D", "Display", "030"]) {
        PciKind::NvidiaGpu
    } else if nvidia && is(&["Bridge", "0680"]) {
        PciKind::NvSwitch
    } else if is(&["Infiniband"]) || is(&["Ethernet"]) && description.contains("Mellanox") {
        PciKind::RdmaAdapter
    } else {
        PciKind::Other
    }
}

fn acs_control(text: &str) -> Option<u16> {
    let flags: String = head(text, 160).split_ascii_whitespace().collect();
    let mut control = None;
    for (bit, flag) in ACS_FLAGS.iter().enumerate() {
        if let Some((_, state)) = flags.split_once(flag) {
            *control.get_or_insert(0) |= u16::from(state.starts_with('+')) << bit;
        }
    }
    control
}

/// `Speed 8GT/s (ok), Width x16`, as the generation and the lanes.
fn speed_and_width(text: &str) -> (Option<u32>, Option<u32>) {
    let text = head(text, 100);
    let rate = word_after(text, "Speed").and_then(|word| word.split_once("GT/s")?.0.parse().ok());
    let lanes = word_after(text, "Width").and_then(|word| leading_number(word.strip_prefix('x')?));
    (rate.and_then(Link::generation_of), lanes)
}

impl Lspci {
    /// Reads a line under a device's heading. Returns whether it is one of lspci's.
    fn detail(&mut self, line: Span, sink: &mut Sink) -> bool {
        let text = line.line_text();
        let Some((label, _)) = text.split_once(':') else { return false };
        let rest = &line.text_and_after()[label.len().min(line.text_and_after().len())..];
        match label.rsplit(' ').next().unwrap_or_default() {
            "Bus" => {
                let bus = word_after(text, "secondary=").map(|word| word.trim_end_matches(','));
                self.device.secondary_bus = bus.and_then(|bus| u8::from_str_radix(bus, 16).ok());
            }
            "ACSCtl" => {
                // After grep, a repeated register belongs to a device whose heading was dropped.
                if self.device.acs_control.is_some() || self.device.kind == PciKind::NvidiaGpu {
                    self.flush(sink);
                }
                let control = acs_control(rest);
                self.device.acs_control = control.map(|bits| Fact::new(bits, line.quote()));
                // Devices without an address are told apart by their quote.
                if self.device.address.is_none() {
                    self.device.quote = line.quote_as(format!("ACS {control:x?}"));
                }
            }
            "LnkCap" => {
                if self.link.max_lanes.is_some() {
                    self.flush(sink);
                }
                (self.link.max_generation, self.link.max_lanes) = speed_and_width(rest);
            }
            "LnkSta" => {
                if self.link.lanes.is_some() {
                    self.flush(sink);
                }
                (self.link.generation, self.link.lanes) = speed_and_width(rest);
                let width = head(rest, 100).split_once("Width").map_or("", |(_, width)| width);
                let after_width = width.split_ascii_whitespace().nth(1);
                self.link.marked_narrow = (after_width == Some("(downgraded)")).then_some(true);
                self.link.quote = line.quote();
                if self.device.address.is_none() {
                    let Link { lanes, max_lanes, .. } = self.link;
                    self.device.quote = line.quote_as(format!("link {lanes:?} of {max_lanes:?}"));
                }
            }
            "use" if label.ends_with("Kernel driver in use") => {
                self.device.kernel_driver = word_after(text, "use:").map(str::to_owned);
            }
            "Capabilities" | "Subsystem" | "Control" | "Flags" => {}
            _ => return false,
        }
        true
    }
}

impl BlockParser for Lspci {
    fn on_anchor(&mut self, phrase: &'static str, span: Span, sink: &mut Sink) -> bool {
        if phrase == "lspci" {
            // A new command: what follows is about the slot that it names, if it names one.
            self.flush(sink);
            let command = span.after().lines().next().unwrap_or_default();
            let mut slots = command.split(' ').filter(|word| word.contains(':'));
            self.device.address = slots.find_map(|word| word.trim_start_matches("-s").parse().ok());
        } else if !["ACSCtl:", "LnkCap:", "LnkSta:"].contains(&phrase) {
            // A heading starts with its slot, so what stands before that is a line prefix.
            let before = span.before_in_line();
            let is_slot = |word: &&str| word.contains('.') && word.parse::<PciAddress>().is_ok();
            let Some(slot) = before.split(' ').find(is_slot) else { return false };
            self.prefix = LinePrefix::new(before.split(slot).next().unwrap_or_default());
        }
        self.unrelated_lines = 0;
        true
    }

    fn on_line(&mut self, line: Span, sink: &mut Sink) -> bool {
        self.unrelated_lines += 1;
        if let Some((address, class, description)) = heading(self.prefix.strip(line.line_text())) {
            self.flush(sink);
            self.unrelated_lines = 0;
            let kind = kind(class, description);
            let name = (kind != PciKind::Other).then(|| pci::product_name(description));
            let quote = line.quote_as(format!("{address} {}", head(class, 40)));
            self.device =
                PciDevice { address: Some(address), kind, name, quote, ..PciDevice::default() };
        } else if self.detail(line, sink) {
            self.unrelated_lines = 0;
        }
        self.unrelated_lines < MAX_UNRELATED_LINES
    }

    fn flush(&mut self, sink: &mut Sink) {
        let mut device = std::mem::take(&mut self.device);
        device.link = Some(std::mem::take(&mut self.link)).filter(|link| link.lanes.is_some());
        if device.kind != PciKind::Unknown || device.link.is_some() || device.acs_control.is_some()
        {
            pci::record(device, sink.evidence_from("lspci"));
        }
    }
}
