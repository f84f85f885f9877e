//! Jobs on several GPUs.

pub(crate) mod communication_bound;
pub(crate) mod gpu_imbalance;
