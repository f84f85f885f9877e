//! `nvidia-smi -q -x`. Pasted XML is rarely well-formed, so this follows the tags and asks no more.

use super::Parser;
use super::smi_fields::{Field, GpuDraft};
use crate::sink::Sink;
use crate::spot::Spot;

const MAX_DEPTH: usize = 12;
/// The document has ended after this much text without a tag.
const MAX_PENDING_BYTES: usize = 1024;

#[derive(Default)]
pub(crate) struct SmiXml {
    /// The open elements, from `gpu` down.
    path: Vec<String>,
    /// Text since the last whole tag.
    pending: String,
    draft: GpuDraft,
}

fn field(path: &[&str]) -> Option<Field> {
    Some(match path {
        ["product_name"] => Field::Name,
        ["uuid"] => Field::Uuid,
        ["persistence_mode"] => Field::Persistence,
        ["gpu_recovery_action"] => Field::RecoveryAction,
        ["compute_mode"] => Field::ComputeMode,
        ["performance_state"] => Field::State,
        ["mig_mode", "current_mig"] => Field::Mig,
        [_, "virtualization_mode"] => Field::Virtualization,
        ["pci", "pci_bus_id"] => Field::Address,
        [.., "max_link_gen"] => Field::MaxGeneration,
        [.., "max_device_link_gen"] => Field::DeviceMaxGeneration,
        [.., "current_link_gen"] => Field::Generation,
        [.., "max_link_width"] => Field::MaxLanes,
        [.., "current_link_width"] => Field::Lanes,
        ["fb_memory_usage", "total"] => Field::MemoryTotal,
        ["fb_memory_usage", "used"] => Field::MemoryUsed,
        ["utilization", "gpu_util"] => Field::Utilization,
        ["temperature", "gpu_temp"] => Field::Temperature,
        ["clocks", "sm_clock"] => Field::SmClock,
        ["max_clocks", "sm_clock"] => Field::MaxSmClock,
        [_, "power_limit" | "current_power_limit"] => Field::PowerLimit,
        [_, "default_power_limit"] => Field::DefaultPowerLimit,
        ["clocks_throttle_reasons" | "clocks_event_reasons", tag] => {
            Field::any_reason(tag.split_once("_reason_")?.1)
        }
        ["ecc_errors", period @ ("volatile" | "aggregate"), counter @ ..]
            if counter == ["double_bit", "total"] || counter.concat().contains("uncorrectable") =>
        {
            if *period == "volatile" {
                Field::VolatileErrors
            } else {
                Field::AggregateErrors
            }
        }
        [.., "remapped_row_pending" | "pending_blacklist" | "pending_retirement"] => {
            Field::RepairPending
        }
        [.., "remapped_row_failure" | "sram_threshold_exceeded"] => Field::RepairFailed,
        ["fabric", "state"] => Field::FabricState,
        ["fabric", "status"] => Field::FabricStatus,
        ["processes" | "compute_processes", _, "pid"] => Field::ProcessId,
        ["processes", _, "type"] => Field::ProcessType,
        ["processes" | "compute_processes", _, "process_name"] => Field::ProcessName,
        ["processes" | "compute_processes", _, "used_memory"] => Field::ProcessMemory,
        _ => return None,
    })
}

impl SmiXml {
    fn tag(&mut self, tag: &str, text: &str, line: Spot, sink: &mut Sink) {
        if let Some(id) = tag.strip_prefix("gpu id=") {
            self.flush(sink);
            self.path = vec!["gpu".to_owned()];
            self.draft.set(Field::Address, id.trim_matches('"'), line);
        } else if let Some(name) = tag.strip_prefix('/') {
            let Some(depth) = self.path.iter().rposition(|open| open == name.trim()) else {
                return;
            };
            let below_gpu: Vec<&str> =
                self.path[..=depth].iter().skip(1).map(String::as_str).collect();
            if let Some(field) = field(&below_gpu) {
                self.draft.set(field, text.trim(), line);
            }
            self.path.truncate(depth);
        } else if (1..MAX_DEPTH).contains(&self.path.len()) && !tag.ends_with('/') {
            self.path.push(tag.trim().to_owned());
        }
    }
}

impl Parser for SmiXml {
    fn anchors(&self) -> Vec<&'static str> {
        vec!["<gpu id="]
    }

    fn anchor(&mut self, _: &'static str, _: Spot, _: &mut Sink) -> bool {
        true
    }

    fn line(&mut self, line: Spot, sink: &mut Sink) -> bool {
        let mut text = std::mem::take(&mut self.pending);
        text.push_str(line.line_text());
        let mut rest = text.as_str();
        while let Some((before, tail)) = rest.split_once('<')
            && let Some((tag, tail)) = tail.split_once('>')
        {
            self.tag(tag, before, line, sink);
            rest = tail;
        }
        let more = rest.len() < MAX_PENDING_BYTES && (!self.path.is_empty() || rest.contains('<'));
        if more {
            self.pending = format!("{rest} ");
        } else {
            self.path.clear();
        }
        more
    }

    fn flush(&mut self, sink: &mut Sink) {
        let draft = std::mem::take(&mut self.draft);
        if !draft.is_empty() {
            sink.recognised("nvidia-smi -q -x");
            sink.evidence.add_gpu(draft.finish());
        }
    }
}
