//! `nvidia-smi -q`, whole or in fragments. Pasting loses the indentation, so a value's meaning comes
//! from the headings above it.

use gpuwhy_evidence::Throttle;

use super::Parser;
use super::smi_fields::{Field, GpuDraft};
use crate::prefix::Margin;
use crate::sink::Sink;
use crate::spot::Spot;

/// The query has ended after this many lines without a value.
const MAX_FOREIGN_LINES: u32 = 12;
/// A longer series of nameless fragments is one query in a loop, not more GPUs.
const MAX_NAMELESS_GPUS: u32 = 16;

#[derive(Clone, Copy, Default, PartialEq)]
enum Section {
    #[default]
    Other,
    Generation,
    Width,
    Memory,
    Utilization,
    Mig,
    Ecc {
        volatile: bool,
        double_bit: bool,
    },
    Repairs,
    Reasons,
    Clocks,
    MaxClocks,
    Fabric,
    Processes,
}

#[derive(Default)]
pub(crate) struct SmiQuery {
    active: bool,
    margin: Margin,
    section: Section,
    draft: GpuDraft,
    foreign_lines: u32,
    nameless_gpus: u32,
}

impl Section {
    fn after_heading(self, heading: &str) -> Self {
        match (heading, self) {
            ("PCIe Generation", _) => Self::Generation,
            ("Link Width", _) => Self::Width,
            ("FB Memory Usage" | "Memory Usage", _) => Self::Memory,
            ("Utilization", _) => Self::Utilization,
            ("MIG Mode", _) => Self::Mig,
            ("Volatile", _) => Self::Ecc { volatile: true, double_bit: false },
            ("Aggregate", _) => Self::Ecc { volatile: false, double_bit: false },
            ("Single Bit" | "Double Bit", Self::Ecc { volatile, .. }) => {
                Self::Ecc { volatile, double_bit: heading == "Double Bit" }
            }
            ("Retired Pages" | "Remapped Rows", _) => Self::Repairs,
            ("Clocks Throttle Reasons" | "Clocks Event Reasons", _) => Self::Reasons,
            ("Clocks", _) => Self::Clocks,
            ("Max Clocks", _) => Self::MaxClocks,
            ("Fabric", _) => Self::Fabric,
            ("Processes" | "Compute Processes", _) => Self::Processes,
            ("...", _) => self,
            _ => Self::Other,
        }
    }

    fn field(self, key: &str) -> Option<Field> {
        Some(match (self, key) {
            (_, "Product Name") => Field::Name,
            (_, "GPU UUID") => Field::Uuid,
            (_, "Bus Id") => Field::Address,
            (_, "Persistence Mode") => Field::Persistence,
            (_, "GPU Recovery Action") => Field::RecoveryAction,
            (_, "Compute Mode") => Field::ComputeMode,
            (_, "Virtualization Mode" | "Virtualization mode") => Field::Virtualization,
            (_, "Performance State") => Field::State,
            (_, "GPU Current Temp") => Field::Temperature,
            (_, "Power Limit" | "Current Power Limit") => Field::PowerLimit,
            (_, "Default Power Limit") => Field::DefaultPowerLimit,
            (
                _,
                "Remapping Failure Occurred" | "SRAM Threshold Exceeded" | "Unrepairable Memory",
            ) => Field::RepairFailed,
            (_, "Pending Page Blacklist" | "Channel Repair Pending" | "TPC Repair Pending")
            | (Self::Repairs, "Pending") => Field::RepairPending,
            (Self::Generation, "Max") => Field::MaxGeneration,
            (Self::Generation, "Device Max") => Field::DeviceMaxGeneration,
            (Self::Generation, "Current") => Field::Generation,
            (Self::Width, "Max") => Field::MaxLanes,
            (Self::Width, "Current") => Field::Lanes,
            (Self::Memory, "Total") => Field::MemoryTotal,
            (Self::Memory, "Used") => Field::MemoryUsed,
            (Self::Utilization, "Gpu" | "GPU") => Field::Utilization,
            (Self::Mig, "Current") => Field::Mig,
            (Self::Clocks, "SM") => Field::SmClock,
            (Self::MaxClocks, "SM") => Field::MaxSmClock,
            (Self::Fabric, "State") => Field::FabricState,
            (Self::Fabric, "Status") => Field::FabricStatus,
            (Self::Processes, "Process ID") => Field::ProcessId,
            (Self::Processes, "Type") => Field::ProcessType,
            (Self::Processes, "Name") => Field::ProcessName,
            (Self::Processes, "Used GPU Memory") => Field::ProcessMemory,
            (Self::Ecc { volatile, double_bit }, _)
                if key.contains("Uncorrectable") || double_bit && key == "Total" =>
            {
                if volatile {
                    Field::VolatileErrors
                } else {
                    Field::AggregateErrors
                }
            }
            _ => return None,
        })
    }
}

impl SmiQuery {
    /// `grep` leaves the same few lines once for each GPU, with nothing to tell them apart.
    fn starts_another_gpu(&self, field: Field) -> bool {
        let once_per_gpu = matches!(
            field,
            Field::Name
                | Field::Reason(_)
                | Field::MaxLanes
                | Field::MaxGeneration
                | Field::FabricState
                | Field::ComputeMode
        );
        once_per_gpu && field != Field::Reason(Throttle::Unknown) && self.draft.has(field)
    }

    fn set(&mut self, field: Field, value: &str, line: Spot, sink: &mut Sink) {
        if self.starts_another_gpu(field) {
            self.draft.gpu.index.get_or_insert(self.nameless_gpus);
            self.flush(sink);
            self.nameless_gpus = (self.nameless_gpus + 1) % MAX_NAMELESS_GPUS;
            self.draft.gpu.index = Some(self.nameless_gpus);
        }
        self.draft.set(field, value, line);
    }
}

impl Parser for SmiQuery {
    fn anchors(&self) -> Vec<&'static str> {
        vec![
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
        ]
    }

    fn anchor(&mut self, phrase: &'static str, spot: Spot, _: &mut Sink) -> bool {
        let exact = spot.text().replace('\n', " ") == phrase;
        if exact && !self.active {
            *self = Self {
                active: true,
                margin: Margin::new(spot.before_in_line()),
                ..Self::default()
            };
        }
        self.active
    }

    fn line(&mut self, line: Spot, sink: &mut Sink) -> bool {
        let text = self.margin.strip(line.line_text());
        if let Some((key, value)) = text.split_once(" : ") {
            self.foreign_lines = 0;
            let reason = || match self.section {
                _ if !value.contains("Active") => None,
                Section::Reasons => Some(Field::any_reason(key)),
                _ => Field::reason(key),
            };
            if let Some(field) = self.section.field(key).or_else(reason) {
                self.set(field, value, line, sink);
            }
        } else if let Some(address) = text
            .strip_prefix("GPU ")
            .filter(|rest| rest.parse::<gpuwhy_evidence::PciAddress>().is_ok())
        {
            self.flush(sink);
            self.draft.set(Field::Address, address, line);
        } else {
            self.foreign_lines += 1;
            self.section = self.section.after_heading(text);
        }
        self.active = self.foreign_lines < MAX_FOREIGN_LINES;
        self.active
    }

    fn flush(&mut self, sink: &mut Sink) {
        let draft = std::mem::take(&mut self.draft);
        if !draft.is_empty() {
            sink.recognised("nvidia-smi -q");
            sink.evidence.add_gpu(draft.finish());
        }
    }
}
