//! What rules and reports share about the tests of `probe`.

mod gaps;
mod grades;
pub(crate) mod pairs;
mod routes;
pub mod wording;

use gpuwhy_evidence::{Evidence, Gpu, ProbedGpu};

pub(crate) use gaps::skipped;
pub use grades::give_grades;
pub use routes::route;

pub(crate) fn gpus(evidence: &Evidence) -> impl Iterator<Item = &ProbedGpu> {
    evidence.probe.iter().flat_map(|probe| &probe.gpus)
}

/// NVML's account of the same device.
pub(crate) fn described<'a>(evidence: &'a Evidence, gpu: &ProbedGpu) -> Option<&'a Gpu> {
    evidence.gpus.iter().find(|known| gpu.address.is_some() && known.address == gpu.address)
}
