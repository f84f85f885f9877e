//! The peak rates of multiprocessors, NVLink and PCIe.

use gpuwhy_evidence::{Arch, table};

fn row(arch: Arch) -> Option<[&'static str; 3]> {
    let mut rows = table::rows::<3>(include_str!("../../data/rates.tsv"));
    rows.find(|[number, ..]| table::required::<Arch>(number).number == arch.number)
}

pub(crate) fn fp32_lanes(arch: Arch) -> Option<f64> {
    table::optional(row(arch)?[1])
}

pub(crate) fn nvlink_gb_per_second(arch: Arch) -> Option<f64> {
    table::optional(row(arch)?[2])
}

/// One way, before the packets' overhead.
pub(crate) fn pcie_gb_per_second(generation: u32, lanes: u32) -> Option<f64> {
    const PER_LANE: [f64; 7] = [0.25, 0.5, 0.985, 1.969, 3.938, 7.56, 15.1];
    Some(PER_LANE.get(generation.checked_sub(1)? as usize)? * f64::from(lanes))
}
