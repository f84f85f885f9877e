//! Memory that runs out.

pub(crate) mod address_space_limited;
pub(crate) mod out_of_memory;
pub(crate) mod shm_too_small;
