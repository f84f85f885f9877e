//! What rules and reports share about the tests of `probe`.

mod grades;
pub(crate) mod pairs;
mod routes;
mod skipped;
pub mod wording;

use gpuwhy_evidence::{Evidence, Gpu, ProbedGpu};

pub use grades::fill_grades;
pub use routes::route;
pub(crate) use skipped::skipped;

pub(crate) fn gpus(evidence: &Evidence) -> impl Iterator<Item = &ProbedGpu> {
    evidence.probe.iter().flat_map(|probe| &probe.gpus)
}

/// The same device as NVML describes it.
pub(crate) fn nvml_gpu<'a>(evidence: &'a Evidence, gpu: &ProbedGpu) -> Option<&'a Gpu> {
    evidence.gpus.iter().find(|known| gpu.address.is_some() && known.address == gpu.address)
}
