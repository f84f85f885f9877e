//! The health of one GPU.

pub(crate) mod ecc_errors;
pub(crate) mod gpu_corrupts;
pub(crate) mod gpu_throttled;
pub(crate) mod gpu_underperforms;
pub(crate) mod probe_hung;
pub(crate) mod soft_lockup;
pub(crate) mod xid_error;
