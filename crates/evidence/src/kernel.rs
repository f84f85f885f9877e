use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{PciAddress, Quote};

/// One kind of error that the driver logged for one device.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Xid {
    pub code: u32,
    pub address: Option<PciAddress>,
    /// An NVSwitch's SXid, which has its own numbering.
    pub switch: bool,
    /// What the line itself says, where it does.
    pub fatal: Option<bool>,
    /// For Xid 154, the driver's number of the action that its last line names.
    pub recovery_action: Option<u32>,
    pub count: u64,
    /// Time since the latest one; known on a live machine only.
    pub age_seconds: Option<u64>,
    pub quote: Quote,
}

impl Xid {
    pub const RECOVERY_ACTION_CHANGED: u32 = 154;

    /// Of `GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)`.
    pub fn recovery_action_in(text: &str) -> Option<u32> {
        let mut numbers = text.split_once("changed")?.1.split("0x").skip(2);
        u32::from_str_radix(numbers.next()?.split(|c: char| !c.is_ascii_hexdigit()).next()?, 16)
            .ok()
    }
}

/// DMA that the IOMMU refused.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct IommuFault {
    pub address: Option<PciAddress>,
    pub kernel_driver: Option<String>,
    pub count: u64,
    pub quote: Quote,
}
