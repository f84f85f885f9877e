//! The driver, and whether a program can reach the GPU through it.

pub(crate) mod compute_mode_exclusive;
pub(crate) mod driver_known_bug;
pub(crate) mod driver_library_mismatch;
pub(crate) mod driver_not_loaded;
pub(crate) mod driver_too_old;
pub(crate) mod forward_compat_unsupported;
pub(crate) mod gpu_not_visible;
pub(crate) mod persistence_off;
pub(crate) mod stub_library;
pub(crate) mod uvm_unavailable;
