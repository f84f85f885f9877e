//! Where a job loses time.

pub(crate) mod cpu_bound;
pub(crate) mod gpu_idle;
pub(crate) mod gpu_shared;
pub(crate) mod io_bound;
pub(crate) mod launch_bound;
pub(crate) mod slow_setting;
pub(crate) mod slow_start;
pub(crate) mod transfer_bound;
