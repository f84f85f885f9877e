//! Builds a [`Gpu`] from fields. nvidia-smi's layouts all show the same fields, under the names
//! that `data/smi-fields.tsv` lists.

use std::sync::LazyLock;

use gpuwhy_evidence::{
    Clocks, ComputeMode, Ecc, Fact, Gpu, Link, Process, Quote, Throttle, Usage, table,
};

use super::leading_number;
use crate::sink::Sink;
use crate::span::Span;

/// One spelling of a field: the heading or XML path above it, if that matters, and its own name.
pub(crate) struct FieldName {
    pub parent: Option<&'static str>,
    pub name: &'static str,
    pub field: Field,
}

pub(crate) static CSV_NAMES: LazyLock<Vec<FieldName>> = LazyLock::new(|| names_in_column(1));
pub(crate) static QUERY_NAMES: LazyLock<Vec<FieldName>> = LazyLock::new(|| names_in_column(2));
pub(crate) static XML_NAMES: LazyLock<Vec<FieldName>> = LazyLock::new(|| names_in_column(3));

fn names_in_column(column: usize) -> Vec<FieldName> {
    let mut names = Vec::new();
    for row in table::rows::<4>(include_str!("../../data/smi-fields.tsv")) {
        for path in row[column].split('|').filter(|path| *path != "-") {
            let (parent, name) = path.rsplit_once('/').unzip();
            let field = table::required(row[0]);
            names.push(FieldName { parent, name: name.unwrap_or(path), field });
        }
    }
    names
}

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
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
    #[strum(disabled)]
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
    /// For a name in a list of throttle reasons, which may be one that gpuwhy does not know.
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
pub(crate) struct GpuBuilder {
    pub gpu: Gpu,
    usage: Usage,
    link: Link,
    clocks: Clocks,
    ecc: Ecc,
    device_max_generation: Option<u32>,
    /// The process being read is left out: it only draws graphics, or there are too many.
    skips_process: bool,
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
    let is_exclusive = value.starts_with("Exclusive") || value.starts_with("E. ");
    match value {
        "Default" => Some(ComputeMode::Default),
        "Prohibited" => Some(ComputeMode::Prohibited),
        _ => is_exclusive.then_some(ComputeMode::Exclusive),
    }
}

/// Points `quote` at the first line of a reading.
fn locate(quote: &mut Quote, span: Span) {
    if quote.line.is_none() {
        *quote = span.location();
    }
}

fn add(total: &mut Option<u64>, count: Option<u64>) {
    *total = count.map(|count| count.saturating_add(total.unwrap_or(0))).or(*total);
}

impl GpuBuilder {
    pub(crate) fn has(&self, field: Field) -> bool {
        self.seen.contains(&field)
    }

    pub(crate) fn set(&mut self, field: Field, value: &str, span: Span) {
        use Field::*;
        if !self.has(field) {
            self.seen.push(field);
        }
        let Self { gpu, usage, link, clocks, ecc, .. } = self;
        let number = leading_number(value);
        locate(&mut gpu.quote, span);
        match field {
            State | Utilization | MemoryUsed | MemoryTotal | Temperature => {
                locate(&mut usage.quote, span)
            }
            Generation | MaxGeneration | Lanes | MaxLanes => locate(&mut link.quote, span),
            Reason(_) | ReasonMask | SmClock | PowerLimit => locate(&mut clocks.quote, span),
            VolatileErrors | AggregateErrors => locate(&mut ecc.quote, span),
            RepairPending | RepairFailed => locate(&mut ecc.quote, span),
            _ => {}
        }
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
            State => usage.performance_state = value.strip_prefix('P').and_then(leading_number),
            Utilization => usage.utilization_percent = number,
            MemoryUsed => usage.memory_used_mib = leading_number(value),
            MemoryTotal => usage.memory_total_mib = leading_number(value),
            Temperature => usage.temperature_celsius = number,
            Generation => link.generation = number,
            MaxGeneration => link.max_generation = number,
            DeviceMaxGeneration => self.device_max_generation = number,
            Lanes => link.lanes = number,
            MaxLanes => link.max_lanes = number,
            Reason(reason) => {
                if let Some(active) = yes_or_no(value) {
                    clocks.reasons.get_or_insert_default().extend(active.then_some(reason));
                }
            }
            ReasonMask => {
                let mask = u64::from_str_radix(value.trim_start_matches("0x"), 16).ok();
                clocks.reasons = mask.map(Throttle::from_mask);
            }
            SmClock => clocks.sm_mhz = number,
            MaxSmClock => clocks.max_sm_mhz = number,
            // The first limit is the GPU's. A later section gives the module's under the same name.
            PowerLimit => clocks.power_limit_watts = clocks.power_limit_watts.or(number),
            DefaultPowerLimit => {
                clocks.default_power_limit_watts = clocks.default_power_limit_watts.or(number)
            }
            VolatileErrors => add(&mut ecc.volatile_uncorrectable, leading_number(value)),
            AggregateErrors => add(&mut ecc.aggregate_uncorrectable, leading_number(value)),
            RepairPending => ecc.repair_pending = ecc.repair_pending.max(yes_or_no(value)),
            RepairFailed => ecc.repair_failed = ecc.repair_failed.max(yes_or_no(value)),
            RecoveryAction => {
                let quote = span.quote_as(format!("GPU Recovery Action: {value}"));
                gpu.recovery_action = is_name(value).then(|| Fact::new(value.to_owned(), quote));
            }
            FabricState | FabricStatus => self.set_fabric(field, value, span),
            ProcessId | ProcessType | ProcessName | ProcessMemory => self.set_process(field, value),
        }
    }

    fn set_fabric(&mut self, field: Field, value: &str, span: Span) {
        let ready = match (field, value) {
            (_, "N/A" | "Not Supported") => return,
            (Field::FabricState, state) => state == "Completed",
            (_, status) if status.contains("Success") || status.contains("SUCCESS") => return,
            _ => false,
        };
        self.gpu.fabric_ready = Some(Fact::new(ready, span.quote_as(format!("fabric: {value}"))));
    }

    fn set_process(&mut self, field: Field, value: &str) {
        const MAX_PROCESSES: usize = 256;
        let processes = &mut self.gpu.processes;
        if field == Field::ProcessId {
            self.skips_process = processes.len() >= MAX_PROCESSES;
            if !self.skips_process {
                processes.push(Process { pid: leading_number(value), ..Process::default() });
            }
        }
        let Some(process) = processes.last_mut().filter(|_| !self.skips_process) else {
            return;
        };
        match field {
            Field::ProcessType if value.contains('G') => {
                self.skips_process = true;
                processes.pop();
            }
            Field::ProcessName => process.name = Some(program_name(value)),
            Field::ProcessMemory => process.memory_mib = leading_number(value),
            _ => {}
        }
    }

    /// Adds the GPU to the evidence, unless no field was set.
    pub(crate) fn record(self, format: &str, sink: &mut Sink) {
        if !self.seen.is_empty() {
            sink.evidence_from(format).add_gpu(self.finish());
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

/// The program without its folder and arguments, which may name the user or hold a secret.
pub(crate) fn program_name(command: &str) -> String {
    let program = command.split(' ').next().unwrap_or_default();
    program.rsplit(['/', '\\']).next().unwrap_or_default().chars().take(40).collect()
}
