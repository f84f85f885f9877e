//! lspci's listing at any verbosity, and what `grep` leaves of it.

use gpuwhy_evidence::{Fact, Link, PciAddress, PciDevice, PciKind};

use super::pci;
use super::{Parser, leading_number, word_after};
use crate::prefix::Margin;
use crate::sink::Sink;
use crate::spot::{Spot, head};

/// The control register's flags, in the order of their bits.
const ACS_FLAGS: [&str; 7] =
    ["SrcValid", "TransBlk", "ReqRedir", "CmpltRedir", "UpstreamFwd", "EgressCtrl", "DirectTrans"];
const CLASS_ANCHORS: [&str; 5] =
    ["bridge:", "bridge [0", "controller:", "controller [0", ": 10de:"];
/// The listing has ended after this many lines that are none of lspci's.
const MAX_FOREIGN_LINES: u32 = 150;

#[derive(Default)]
pub(crate) struct Lspci {
    margin: Margin,
    device: PciDevice,
    link: Link,
    foreign_lines: u32,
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
        if let Some((_, sign)) = flags.split_once(flag) {
            *control.get_or_insert(0) |= u16::from(sign.starts_with('+')) << bit;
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
    /// Returns whether the line is one of lspci's.
    fn detail(&mut self, line: Spot, sink: &mut Sink) -> bool {
        let text = line.line_text();
        let Some((label, _)) = text.split_once(':') else { return false };
        let onward = &line.onward()[label.len().min(line.onward().len())..];
        match label.rsplit(' ').next().unwrap_or_default() {
            "Bus" => {
                let bus = word_after(text, "secondary=").map(|word| word.trim_end_matches(','));
                self.device.secondary_bus = bus.and_then(|bus| u8::from_str_radix(bus, 16).ok());
            }
            "ACSCtl" => {
                // Under grep, a second register belongs to a device whose heading was dropped.
                if self.device.acs_control.is_some() || self.device.kind == PciKind::NvidiaGpu {
                    self.flush(sink);
                }
                self.device.acs_control =
                    acs_control(onward).map(|bits| Fact::new(bits, line.quote()));
                if self.device.address.is_none() {
                    self.device.quote = line.saying(format!("ACS {:x?}", acs_control(onward)));
                }
            }
            "LnkCap" => {
                if self.link.max_lanes.is_some() {
                    self.flush(sink);
                }
                (self.link.max_generation, self.link.max_lanes) = speed_and_width(onward);
            }
            "LnkSta" => {
                if self.link.lanes.is_some() {
                    self.flush(sink);
                }
                (self.link.generation, self.link.lanes) = speed_and_width(onward);
                let after_width = head(onward, 100)
                    .split_once("Width")
                    .and_then(|(_, rest)| rest.split_ascii_whitespace().nth(1));
                self.link.marked_narrow = (after_width == Some("(downgraded)")).then_some(true);
                self.link.quote = line.quote();
                if self.device.address.is_none() {
                    self.device.quote = line
                        .saying(format!("link {:?} of {:?}", self.link.lanes, self.link.max_lanes));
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

impl Parser for Lspci {
    fn anchors(&self) -> Vec<&'static str> {
        [&CLASS_ANCHORS[..], &["lspci", "ACSCtl:", "LnkCap:", "LnkSta:"]].concat()
    }

    fn anchor(&mut self, phrase: &'static str, spot: Spot, sink: &mut Sink) -> bool {
        if phrase == "lspci" {
            // A new command: what follows is about the slot that it names, if it names one.
            self.flush(sink);
            let command = spot.after().lines().next().unwrap_or_default();
            self.device.address = command
                .split(' ')
                .filter(|word| word.contains(':'))
                .find_map(|word| word.trim_start_matches("-s").parse().ok());
        } else if CLASS_ANCHORS.contains(&phrase) {
            let before = spot.before_in_line();
            let slot = before
                .split(' ')
                .find(|word| word.contains('.') && word.parse::<PciAddress>().is_ok());
            let Some((margin, _)) = slot.and_then(|slot| before.split_once(slot)) else {
                return false;
            };
            self.margin = Margin::new(margin);
        }
        self.foreign_lines = 0;
        true
    }

    fn line(&mut self, line: Spot, sink: &mut Sink) -> bool {
        self.foreign_lines += 1;
        if let Some((address, class, description)) = heading(self.margin.strip(line.line_text())) {
            self.flush(sink);
            self.foreign_lines = 0;
            let kind = kind(class, description);
            let name = (kind != PciKind::Other).then(|| pci::product_name(description));
            let quote = line.saying(format!("{address} {}", head(class, 40)));
            self.device =
                PciDevice { address: Some(address), kind, name, quote, ..PciDevice::default() };
        } else if self.detail(line, sink) {
            self.foreign_lines = 0;
        }
        self.foreign_lines < MAX_FOREIGN_LINES
    }

    fn flush(&mut self, sink: &mut Sink) {
        let mut device = std::mem::take(&mut self.device);
        device.link = Some(std::mem::take(&mut self.link)).filter(|link| link.lanes.is_some());
        if device.kind != PciKind::Unknown || device.link.is_some() || device.acs_control.is_some()
        {
            sink.recognised("lspci");
            pci::record(device, &mut sink.evidence);
        }
    }
}
