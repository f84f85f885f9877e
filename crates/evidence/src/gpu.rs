//! A GPU, and the readings that nvidia-smi and NVML give for it.

use std::collections::BTreeSet;

use crate::json::{apply, json_enum, json_struct, sparse_json_struct};
use crate::{Arch, Fact, PciAddress, Quote};

/// One GPU. Values that were read together, such as a link's speed and the load at that moment,
/// stay together in `usage`, `link`, `clocks` or `ecc`.
#[apply(sparse_json_struct!)]
pub struct Gpu {
    /// Null when the evidence gives only an index or an address.
    #[serde_with(skip_apply)]
    pub name: Option<String>,
    pub index: Option<u32>,
    pub address: Option<PciAddress>,
    pub uuid: Option<String>,
    /// Present only when the evidence states it. Otherwise gpuwhy looks it up by `name`.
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

    /// Whether it is a device in a machine, rather than a model such as `scan --gpu` names.
    pub fn is_located(&self) -> bool {
        self.index.is_some() || self.address.is_some()
    }

    pub fn model(&self) -> &str {
        self.name.as_deref().unwrap_or("GPU")
    }
}

#[apply(json_enum!)]
pub enum ComputeMode {
    Default,
    Exclusive,
    Prohibited,
    #[serde(other)]
    Unknown,
}

#[apply(json_struct!)]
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
#[apply(json_struct!)]
pub struct Link {
    pub generation: Option<u32>,
    pub max_generation: Option<u32>,
    pub lanes: Option<u32>,
    pub max_lanes: Option<u32>,
    /// lspci marked the width as "(downgraded)". `max_lanes` may still be unknown.
    pub marked_narrow: Option<bool>,
    pub performance_state: Option<u32>,
    pub utilization_percent: Option<u32>,
    /// It was read while a kernel of `probe` filled the GPU.
    pub under_test: Option<bool>,
    pub quote: Quote,
}

/// Clock speeds, and why they are throttled.
#[apply(json_struct!)]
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

/// The driver's utilisation is an average, which lags behind a short test.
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

    pub fn is_throttled_by(&self, reason: Throttle) -> bool {
        self.reasons.as_ref().is_some_and(|reasons| reasons.contains(&reason))
    }
}

/// NVML's clock event reasons, in the order of their bits.
#[apply(json_enum!)]
#[derive(strum::FromRepr)]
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
        let set = (0..u64::BITS as usize).filter(|bit| mask >> bit & 1 == 1);
        set.map(|bit| Self::from_repr(bit).unwrap_or(Self::Unknown)).collect()
    }
}

#[apply(json_struct!)]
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

#[apply(json_struct!)]
pub struct NvLinks {
    pub active: u32,
    pub inactive: u32,
    pub quote: Quote,
}

/// A process with a compute context. Those that only draw graphics are left out.
#[apply(json_struct!)]
pub struct Process {
    pub pid: Option<u32>,
    pub name: Option<String>,
    pub memory_mib: Option<u64>,
}
