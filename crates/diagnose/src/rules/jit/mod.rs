//! GPU code that is missing for this GPU, or is compiled at run time.

pub(crate) mod compile_cache_ephemeral;
pub(crate) mod jit_cache_disabled;
pub(crate) mod jit_cache_ephemeral;
pub(crate) mod jit_cache_on_network;
pub(crate) mod jit_cache_stale;
pub(crate) mod jit_cache_too_small;
pub(crate) mod jit_cache_unwritable;
pub(crate) mod jit_forced;
pub(crate) mod jit_required;
pub(crate) mod no_kernel_image;
pub(crate) mod ptx_too_new;
pub(crate) mod toolkit_lacks_arch;
