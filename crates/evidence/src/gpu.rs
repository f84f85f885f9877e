use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Arch, Fact, PciAddress, Quote};

/// One device. Figures that only make sense together, such as a link's speed and the load at that
/// moment, sit in one reading and are never mixed with another's.
#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    Vec => #[serde(skip_serializing_if = "Vec::is_empty")],
)]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Gpu {
    /// Null when the evidence only numbers the device.
    #[serde_with(skip_apply)]
    pub name: Option<String>,
    pub index: Option<u32>,
    pub address: Option<PciAddress>,
    pub uuid: Option<String>,
    /// Present when the evidence states it; otherwise rules look the name up.
    pub compute_capability: Option<Arch>,
    pub persistence: Option<bool>,
    pub compute_mode: Option<ComputeMode>,
    pub mig: Option<bool>,
    pub virtualized: Option<bool>,
    pub usage: Option<Usage>,
    pub link: Option<Link>,
    pub clocks: Option<Clocks>,
    pub ecc: Option<Ecc>,
    pub nvlinks: Option<NvLinks>,
    /// Whether the GPU has joined its NVSwitch fabric; absent when it has none.
    pub fabric_ready: Option<Fact<bool>>,
    /// In the words of `nvidia-smi -q`, such as None or Reset.
    pub recovery_action: Option<Fact<String>>,
    pub processes: Vec<Process>,
    pub quote: Quote,
}

impl Gpu {
    /// How reports refer to the device: `GPU 3`, or its address.
    pub fn label(&self) -> String {
        match (self.index, self.address) {
            (Some(index), _) => format!("GPU {index}"),
            (None, Some(address)) => format!("GPU {address}"),
            (None, None) => "GPU".to_owned(),
        }
    }

    /// Whether it is one device of a machine, and not just a kind of GPU.
    pub fn is_located(&self) -> bool {
        self.index.is_some() || self.address.is_some()
    }

    pub fn model(&self) -> &str {
        self.name.as_deref().unwrap_or("GPU")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ComputeMode {
    Default,
    Exclusive,
    Prohibited,
    #[serde(other)]
    Unknown,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Usage {
    pub utilization_percent: Option<u32>,
    pub memory_used_mib: Option<u64>,
    pub memory_total_mib: Option<u64>,
    /// 0 is the fastest state, 8 and above are idle.
    pub performance_state: Option<u32>,
    pub temperature_celsius: Option<u32>,
    pub quote: Quote,
}

/// A PCIe link, and how busy the GPU was when it was read.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Link {
    pub generation: Option<u32>,
    pub max_generation: Option<u32>,
    pub lanes: Option<u32>,
    pub max_lanes: Option<u32>,
    /// lspci's own mark on a width below the maximum, which it may not have shown.
    pub marked_narrow: Option<bool>,
    pub performance_state: Option<u32>,
    pub utilization_percent: Option<u32>,
    /// It was read while a kernel of `probe` filled the GPU.
    pub under_test: Option<bool>,
    pub quote: Quote,
}

/// Clock speeds and what holds them back.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Clocks {
    /// Absent when the reasons were not shown.
    pub reasons: Option<BTreeSet<Throttle>>,
    pub sm_mhz: Option<u32>,
    pub max_sm_mhz: Option<u32>,
    pub power_limit_watts: Option<u32>,
    pub default_power_limit_watts: Option<u32>,
    pub performance_state: Option<u32>,
    pub utilization_percent: Option<u32>,
    /// It was read while a kernel of `probe` filled the GPU.
    pub under_test: Option<bool>,
    pub quote: Quote,
}

/// The driver's own figure is an average, which lags behind a short test.
fn load_percent(under_test: Option<bool>, utilization_percent: Option<u32>) -> Option<u32> {
    if under_test == Some(true) { Some(100) } else { utilization_percent }
}

impl Link {
    pub fn load_percent(&self) -> Option<u32> {
        load_percent(self.under_test, self.utilization_percent)
    }
}

impl Clocks {
    pub fn load_percent(&self) -> Option<u32> {
        load_percent(self.under_test, self.utilization_percent)
    }

    pub fn held_by(&self, reason: Throttle) -> bool {
        self.reasons.as_ref().is_some_and(|reasons| reasons.contains(&reason))
    }
}

/// NVML's clock event reasons, in the order of their bits.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Throttle {
    Idle,
    ApplicationClocks,
    PowerCap,
    HardwareSlowdown,
    SyncBoost,
    SoftwareThermal,
    HardwareThermal,
    PowerBrake,
    DisplayClock,
    BoardLimit,
    Reliability,
    /// One that this release does not know.
    #[serde(other)]
    Unknown,
}

impl Throttle {
    pub fn from_mask(mask: u64) -> BTreeSet<Self> {
        let by_bit = [
            Self::Idle,
            Self::ApplicationClocks,
            Self::PowerCap,
            Self::HardwareSlowdown,
            Self::SyncBoost,
            Self::SoftwareThermal,
            Self::HardwareThermal,
            Self::PowerBrake,
            Self::DisplayClock,
            Self::BoardLimit,
            Self::Reliability,
        ];
        let set = (0..u64::BITS as usize).filter(|bit| mask >> bit & 1 == 1);
        set.map(|bit| by_bit.get(bit).copied().unwrap_or(Self::Unknown)).collect()
    }
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Ecc {
    /// Uncorrectable errors since the driver was loaded.
    pub volatile_uncorrectable: Option<u64>,
    /// Uncorrectable errors in the card's lifetime.
    pub aggregate_uncorrectable: Option<u64>,
    /// Bad memory is waiting for a reset to be taken out of use.
    pub repair_pending: Option<bool>,
    /// Bad memory could not be taken out of use.
    pub repair_failed: Option<bool>,
    pub quote: Quote,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NvLinks {
    pub active: u32,
    pub inactive: u32,
    pub quote: Quote,
}

/// A process with a compute context. Those that only draw are left out.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Process {
    pub pid: Option<u32>,
    pub name: Option<String>,
    pub memory_mib: Option<u64>,
}
