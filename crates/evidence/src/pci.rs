//! PCI devices and their addresses.

use std::fmt;
use std::str::FromStr;

use crate::json::{apply, json_enum, json_string, json_struct};
use crate::{Fact, Link, Quote};

/// A device's place on the PCI bus, as in `0000:3b:00.0`.
#[apply(json_string!)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl PciAddress {
    /// A GPU is always function 0 of its slot.
    pub fn of_slot((domain, bus, device): (u32, u32, u32)) -> Self {
        Self { domain, bus: bus as u8, device: device as u8, function: 0 }
    }
}

impl FromStr for PciAddress {
    type Err = &'static str;

    /// Reads lspci's `3b:00.0`, nvidia-smi's `00000000:3B:00.0` and an Xid's `0000:3b:00`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let hex = |digits: &str, lengths: std::ops::RangeInclusive<usize>| {
            let valid = lengths.contains(&digits.len()) && !digits.starts_with('+');
            u32::from_str_radix(digits, 16).ok().filter(|_| valid)
        };
        let parse = || {
            let (slot, function) = text.split_once('.').unwrap_or((text, "0"));
            let mut parts = slot.rsplitn(3, ':');
            let device = hex(parts.next()?, 2..=2).filter(|device| *device < 32)?;
            let bus = hex(parts.next()?, 2..=2)?;
            let domain = parts.next().map_or(Some(0), |domain| hex(domain, 4..=8))?;
            let function = hex(function, 1..=1).filter(|function| *function < 8)?;
            Some(Self { domain, bus: bus as u8, device: device as u8, function: function as u8 })
        };
        parse().ok_or("not a PCI address")
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

#[apply(json_enum!)]
#[derive(Default)]
pub enum PciKind {
    NvidiaGpu,
    NvSwitch,
    /// A network adapter that can reach GPU memory directly.
    RdmaAdapter,
    Bridge,
    Other,
    /// Only a fragment of its listing was seen.
    #[default]
    #[serde(other)]
    Unknown,
}

#[apply(json_struct!)]
pub struct PciDevice {
    /// Absent if only a line of its listing was seen, as after grep.
    pub address: Option<PciAddress>,
    pub kind: PciKind,
    pub name: Option<String>,
    /// For a bridge, the bus directly below it.
    pub secondary_bus: Option<u8>,
    /// The ACS control register; 0 when the device has no such capability.
    pub acs_control: Option<Fact<u16>>,
    pub link: Option<Link>,
    pub kernel_driver: Option<String>,
    /// The kernel's name for its IOMMU domain: `identity`, `DMA` or `DMA-FQ`.
    pub iommu_domain: Option<String>,
    pub quote: Quote,
}

impl Link {
    /// The PCIe generation that signals at a rate in GT/s.
    pub fn generation_of(rate: f64) -> Option<u32> {
        let rates = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0];
        rates.iter().position(|known| *known == rate).map(|index| index as u32 + 1)
    }
}
