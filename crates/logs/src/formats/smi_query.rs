//! `nvidia-smi -q`, whole or in fragments. Pasting loses the indentation, so a value's meaning
//! comes from the headings above it.

use gpuwhy_evidence::{PciAddress, Throttle};

use super::BlockParser;
use super::smi_fields::{Field, GpuBuilder, QUERY_NAMES};
use crate::prefix::LinePrefix;
use crate::sink::Sink;
use crate::span::Span;

/// Headings and keys that people start a paste with, or grep for.
pub(crate) const ANCHORS: &[&str] = &[
    "NVSMI LOG",
    "Attached GPUs :",
    "GPU 0000",
    "Product Name :",
    "Persistence Mode :",
    "Compute Mode :",
    "Performance State :",
    "PCIe Generation",
    "Link Width",
    "Clocks Throttle Reasons",
    "Clocks Event Reasons",
    "SW Power Cap :",
    "HW Slowdown :",
    "HW Thermal Slowdown :",
    "HW Power Brake Slowdown :",
    "SW Thermal Slowdown :",
    "ECC Errors",
    "Volatile SRAM",
    "Volatile Single Bit",
    "Retired Pages",
    "Remapped Rows",
    "Remapping Failure Occurred :",
    "Power Readings",
    "Fabric State :",
];
/// The query has ended after this many lines without a value.
const MAX_UNRELATED_LINES: u32 = 12;
/// A longer series of unnamed fragments is one query in a loop, not more GPUs.
const MAX_UNNAMED_GPUS: u32 = 16;

#[derive(Default)]
pub(crate) struct SmiQuery {
    active: bool,
    prefix: LinePrefix,
    /// The last heading. Old drivers nest them for ECC, which is kept as `Volatile/Double Bit`.
    heading: String,
    builder: GpuBuilder,
    unrelated_lines: u32,
    unnamed_gpus: u32,
}

impl SmiQuery {
    fn set_heading(&mut self, text: &str) {
        match text {
            // People cut lines out of a paste with this.
            "..." => {}
            "Single Bit" | "Double Bit" => {
                self.heading = format!("{}/{text}", self.outer_heading())
            }
            _ => text.clone_into(&mut self.heading),
        }
    }

    fn outer_heading(&self) -> &str {
        self.heading.split('/').next().unwrap_or_default()
    }

    /// The field that the line `key : value` gives under the current heading.
    fn field(&self, key: &str, value: &str) -> Option<Field> {
        let mut named = QUERY_NAMES.iter().filter(|known| known.name == key);
        if let Some(known) = named.find(|known| known.parent.is_none_or(|of| of == self.heading)) {
            return Some(known.field);
        }
        let is_uncorrectable = || {
            key.contains("Uncorrectable") || key == "Total" && self.heading.ends_with("/Double Bit")
        };
        match self.outer_heading() {
            "Volatile" if is_uncorrectable() => Some(Field::VolatileErrors),
            "Aggregate" if is_uncorrectable() => Some(Field::AggregateErrors),
            _ if !value.contains("Active") => None,
            "Clocks Throttle Reasons" | "Clocks Event Reasons" => Some(Field::any_reason(key)),
            _ => Field::reason(key),
        }
    }

    /// `grep` leaves the same few lines once for each GPU, with nothing to tell them apart.
    fn starts_another_gpu(&self, field: Field) -> bool {
        use Field::*;
        let is_once_per_gpu = match field {
            Reason(reason) => reason != Throttle::Unknown,
            _ => matches!(field, Name | MaxLanes | MaxGeneration | FabricState | ComputeMode),
        };
        is_once_per_gpu && self.builder.has(field)
    }

    fn set(&mut self, field: Field, value: &str, line: Span, sink: &mut Sink) {
        if self.starts_another_gpu(field) {
            self.builder.gpu.index.get_or_insert(self.unnamed_gpus);
            self.flush(sink);
            self.unnamed_gpus = (self.unnamed_gpus + 1) % MAX_UNNAMED_GPUS;
            self.builder.gpu.index = Some(self.unnamed_gpus);
        }
        self.builder.set(field, value, line);
    }
}

impl BlockParser for SmiQuery {
    fn on_anchor(&mut self, phrase: &'static str, span: Span, _: &mut Sink) -> bool {
        // Anchors ignore case, but "link width" in a sentence must not start a block.
        if !self.active && span.text().replace('\n', " ") == phrase {
            let prefix = LinePrefix::new(span.before_in_line());
            *self = Self { active: true, prefix, ..Self::default() };
        }
        self.active
    }

    fn on_line(&mut self, line: Span, sink: &mut Sink) -> bool {
        let text = self.prefix.strip(line.line_text());
        if let Some((key, value)) = text.split_once(" : ") {
            self.unrelated_lines = 0;
            if let Some(field) = self.field(key, value) {
                self.set(field, value, line, sink);
            }
        } else if let Some(address) = text.strip_prefix("GPU ")
            && address.parse::<PciAddress>().is_ok()
        {
            self.flush(sink);
            self.builder.set(Field::Address, address, line);
        } else {
            self.unrelated_lines += 1;
            self.set_heading(text);
        }
        self.active = self.unrelated_lines < MAX_UNRELATED_LINES;
        self.active
    }

    fn flush(&mut self, sink: &mut Sink) {
        std::mem::take(&mut self.builder).record("nvidia-smi -q", sink);
    }
}
