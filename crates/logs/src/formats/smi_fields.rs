//! The fields that nvidia-smi's layouts share, put together into one GPU.

use gpuwhy_evidence::{Clocks, ComputeMode, Ecc, Fact, Gpu, Link, Process, Quote, Throttle, Usage};

use super::leading_number;
use crate::spot::Spot;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Field {
    Name,
    Index,
    Address,
    Uuid,
    Capability,
    Persistence,
    ComputeMode,
    Mig,
    Virtualization,
    State,
    Utilization,
    MemoryUsed,
    MemoryTotal,
    Temperature,
    Generation,
    MaxGeneration,
    DeviceMaxGeneration,
    Lanes,
    MaxLanes,
    Reason(Throttle),
    ReasonMask,
    SmClock,
    MaxSmClock,
    PowerLimit,
    DefaultPowerLimit,
    /// One of several counters, which are added up.
    VolatileErrors,
    AggregateErrors,
    RepairPending,
    RepairFailed,
    FabricState,
    FabricStatus,
    RecoveryAction,
    ProcessId,
    ProcessType,
    ProcessName,
    ProcessMemory,
}

impl Field {
    /// For a name that stands among the reasons, whether it is known or not.
    pub(crate) fn any_reason(name: &str) -> Self {
        Self::reason(name).unwrap_or(Self::Reason(Throttle::Unknown))
    }

    /// The throttle reason with this name, in any layout's spelling.
    pub(crate) fn reason(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase().replace(' ', "_");
        Some(Self::Reason(match name.as_str() {
            "idle" | "gpu_idle" => Throttle::Idle,
            "applications_clocks_setting" => Throttle::ApplicationClocks,
            "sw_power_cap" => Throttle::PowerCap,
            "hw_slowdown" => Throttle::HardwareSlowdown,
            "hw_thermal_slowdown" => Throttle::HardwareThermal,
            "hw_power_brake_slowdown" => Throttle::PowerBrake,
            "sw_thermal_slowdown" => Throttle::SoftwareThermal,
            "sync_boost" => Throttle::SyncBoost,
            "display_clock_setting" | "display_clocks_setting" => Throttle::DisplayClock,
            "board_limit" => Throttle::BoardLimit,
            "reliability" => Throttle::Reliability,
            _ => return None,
        }))
    }
}

#[derive(Default)]
pub(crate) struct GpuDraft {
    pub gpu: Gpu,
    usage: Usage,
    link: Link,
    clocks: Clocks,
    ecc: Ecc,
    device_max_generation: Option<u32>,
    process_draws_only: bool,
    seen: Vec<Field>,
}

fn yes_or_no(value: &str) -> Option<bool> {
    // People annotate the line that matters: `Active <-- here`.
    match value.split(' ').next()? {
        "Enabled" | "On" | "Yes" | "Active" => Some(true),
        "Disabled" | "Off" | "No" => Some(false),
        "Not" if value.starts_with("Not Active") => Some(false),
        _ => None,
    }
}

fn compute_mode(value: &str) -> Option<ComputeMode> {
    match value {
        "Default" => Some(ComputeMode::Default),
        "Prohibited" => Some(ComputeMode::Prohibited),
        _ => ["Exclusive", "E. "]
            .iter()
            .any(|start| value.starts_with(start))
            .then_some(ComputeMode::Exclusive),
    }
}

/// Notes where a reading starts.
fn place(quote: &mut Quote, spot: Spot) {
    if quote.line.is_none() {
        *quote = spot.saying(String::new());
    }
}

/// Keeps the first value: a later section may repeat the name for something else, such as a module.
fn first<T>(slot: &mut Option<T>, value: Option<T>) {
    *slot = slot.take().or(value);
}

fn add(total: &mut Option<u64>, count: Option<u64>) {
    *total = count.map(|count| count.saturating_add(total.unwrap_or(0))).or(*total);
}

impl GpuDraft {
    pub(crate) fn is_empty(&self) -> bool {
        self.seen.is_empty()
    }

    pub(crate) fn has(&self, field: Field) -> bool {
        self.seen.contains(&field)
    }

    pub(crate) fn set(&mut self, field: Field, value: &str, spot: Spot) {
        use Field::*;
        if !self.has(field) {
            self.seen.push(field);
        }
        let (gpu, number) = (&mut self.gpu, leading_number(value));
        place(&mut gpu.quote, spot);
        match field {
            Name => gpu.name = Some(value.to_owned()).filter(|name| is_name(name)),
            Index => gpu.index = number,
            Address => gpu.address = value.parse().ok().or(gpu.address),
            Uuid => gpu.uuid = value.starts_with("GPU-").then(|| value.to_owned()),
            Capability => gpu.compute_capability = value.parse().ok(),
            Persistence => gpu.persistence = yes_or_no(value),
            ComputeMode => gpu.compute_mode = compute_mode(value),
            Mig => gpu.mig = yes_or_no(value),
            Virtualization => gpu.virtualized = Some(["Pass-Through", "VGPU"].contains(&value)),
            State | Utilization | MemoryUsed | MemoryTotal | Temperature => {
                self.set_usage(field, value, spot)
            }
            Generation => self.link.generation = number,
            MaxGeneration => self.link.max_generation = number,
            DeviceMaxGeneration => self.device_max_generation = number,
            Lanes => self.link.lanes = number,
            MaxLanes => self.link.max_lanes = number,
            Reason(reason) => {
                if let Some(active) = yes_or_no(value) {
                    self.clocks.reasons.get_or_insert_default().extend(active.then_some(reason));
                }
            }
            ReasonMask => {
                let mask = u64::from_str_radix(value.trim_start_matches("0x"), 16).ok();
                self.clocks.reasons = mask.map(Throttle::from_mask);
            }
            SmClock => self.clocks.sm_mhz = number,
            MaxSmClock => self.clocks.max_sm_mhz = number,
            PowerLimit => first(&mut self.clocks.power_limit_watts, number),
            DefaultPowerLimit => first(&mut self.clocks.default_power_limit_watts, number),
            VolatileErrors => add(&mut self.ecc.volatile_uncorrectable, leading_number(value)),
            AggregateErrors => add(&mut self.ecc.aggregate_uncorrectable, leading_number(value)),
            RepairPending => {
                self.ecc.repair_pending = self.ecc.repair_pending.max(yes_or_no(value))
            }
            RepairFailed => self.ecc.repair_failed = self.ecc.repair_failed.max(yes_or_no(value)),
            RecoveryAction => {
                let quote = spot.saying(format!("GPU Recovery Action: {value}"));
                gpu.recovery_action = is_name(value).then(|| Fact::new(value.to_owned(), quote));
            }
            FabricState | FabricStatus => self.set_fabric(field, value, spot),
            ProcessId | ProcessType | ProcessName | ProcessMemory => self.set_process(field, value),
        }
        match field {
            Generation | MaxGeneration | Lanes | MaxLanes => place(&mut self.link.quote, spot),
            Reason(_) | ReasonMask | SmClock | PowerLimit => place(&mut self.clocks.quote, spot),
            VolatileErrors | AggregateErrors | RepairPending | RepairFailed => {
                place(&mut self.ecc.quote, spot)
            }
            _ => {}
        }
    }

    fn set_usage(&mut self, field: Field, value: &str, spot: Spot) {
        let usage = &mut self.usage;
        place(&mut usage.quote, spot);
        match field {
            Field::State => {
                usage.performance_state = value.strip_prefix('P').and_then(leading_number)
            }
            Field::Utilization => usage.utilization_percent = leading_number(value),
            Field::MemoryUsed => usage.memory_used_mib = leading_number(value),
            Field::MemoryTotal => usage.memory_total_mib = leading_number(value),
            _ => usage.temperature_celsius = leading_number(value),
        }
    }

    fn set_fabric(&mut self, field: Field, value: &str, spot: Spot) {
        let ready = match (field, value) {
            (_, "N/A" | "Not Supported") => return,
            (Field::FabricState, state) => state == "Completed",
            (_, status) if status.contains("Success") || status.contains("SUCCESS") => return,
            _ => false,
        };
        self.gpu.fabric_ready = Some(Fact::new(ready, spot.saying(format!("fabric: {value}"))));
    }

    fn set_process(&mut self, field: Field, value: &str) {
        const MAX_PROCESSES: usize = 256;
        let processes = &mut self.gpu.processes;
        if field == Field::ProcessId {
            self.process_draws_only = processes.len() >= MAX_PROCESSES;
            if !self.process_draws_only {
                processes.push(Process { pid: leading_number(value), ..Process::default() });
            }
        }
        let Some(process) = processes.last_mut().filter(|_| !self.process_draws_only) else {
            return;
        };
        match field {
            Field::ProcessType if value.contains('G') => {
                self.process_draws_only = true;
                processes.pop();
            }
            Field::ProcessName => process.name = Some(program_name(value)),
            Field::ProcessMemory => process.memory_mib = leading_number(value),
            _ => {}
        }
    }

    pub(crate) fn finish(self) -> Gpu {
        let Self { mut gpu, usage, mut link, mut clocks, ecc, device_max_generation, .. } = self;
        let load = (usage.performance_state, usage.utilization_percent);
        (link.performance_state, link.utilization_percent) = load;
        (clocks.performance_state, clocks.utilization_percent) = load;
        // Some cards are locked below what their link advertises.
        link.max_generation =
            link.max_generation.map(|max| max.min(device_max_generation.unwrap_or(max)));
        gpu.usage = usage.quote.line.is_some().then_some(usage);
        gpu.link = (link.lanes.is_some() || link.generation.is_some()).then_some(link);
        gpu.clocks = clocks.quote.line.is_some().then_some(clocks);
        let has_ecc = ecc.volatile_uncorrectable.or(ecc.aggregate_uncorrectable).is_some()
            || ecc.repair_pending.or(ecc.repair_failed).is_some();
        gpu.ecc = has_ecc.then_some(ecc);
        gpu
    }
}

fn is_name(text: &str) -> bool {
    (2..=80).contains(&text.len())
        && !["N/A", "ERR!", "Unknown Error"].contains(&text)
        && !text.starts_with('[')
}

/// Without its folder and arguments, which may name the user or hold a secret.
pub(crate) fn program_name(command: &str) -> String {
    let program = command.split(' ').next().unwrap_or_default();
    program.rsplit(['/', '\\']).next().unwrap_or_default().chars().take(40).collect()
}
