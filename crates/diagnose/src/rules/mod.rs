//! One file for each finding: how it is detected, what it says, and its manual page.

mod acs_redirects_p2p;
mod address_space_limited;
mod blas_calls_too_small;
mod blas_not_intercepted;
mod blas_unoptimized;
mod communication_bound;
mod compile_cache_ephemeral;
mod compute_mode_exclusive;
mod cpu_bound;
pub(crate) mod driver_known_bug;
mod driver_library_mismatch;
mod driver_not_loaded;
mod driver_too_old;
mod ecc_errors;
mod fabric_manager_not_ready;
mod forward_compat_unsupported;
mod gpu_corrupts;
mod gpu_idle;
mod gpu_imbalance;
mod gpu_not_visible;
mod gpu_shared;
mod gpu_throttled;
mod gpu_underperforms;
mod io_bound;
mod iommu_translates_p2p;
mod jit_cache_disabled;
mod jit_cache_ephemeral;
mod jit_cache_on_network;
mod jit_cache_stale;
mod jit_cache_too_small;
mod jit_cache_unwritable;
mod jit_forced;
mod jit_required;
mod launch_bound;
mod library_conflict;
mod library_init_failed;
pub(crate) mod library_known_bug;
mod library_missing;
pub(crate) mod more_memory;
mod nccl_socket_fallback;
mod no_kernel_image;
pub(crate) mod node_unreachable;
mod nvblas_misconfigured;
pub(crate) mod odd_node;
mod out_of_memory;
pub(crate) mod output_differs;
mod p2p_corrupts;
mod p2p_slow;
mod p2p_unavailable;
mod pcie_link_degraded;
mod persistence_off;
mod probe_hung;
mod ptx_too_new;
mod shm_too_small;
mod slow_setting;
mod slow_start;
pub(crate) mod slower;
mod soft_lockup;
mod stub_library;
mod toolkit_lacks_arch;
mod transfer_bound;
mod uvm_unavailable;
mod xid_error;

use crate::rule::Rule;

/// Deeper causes first. Of two findings that are equally grave and equally sure, the earlier leads.
pub static RULES: &[&Rule] = &[
    &driver_library_mismatch::RULE,
    &stub_library::RULE,
    &driver_not_loaded::RULE,
    &forward_compat_unsupported::RULE,
    &driver_known_bug::RULE,
    &driver_too_old::RULE,
    &fabric_manager_not_ready::RULE,
    &iommu_translates_p2p::RULE,
    &acs_redirects_p2p::RULE,
    &xid_error::RULE,
    &ecc_errors::RULE,
    &probe_hung::RULE,
    &compute_mode_exclusive::RULE,
    &address_space_limited::RULE,
    &uvm_unavailable::RULE,
    &gpu_not_visible::RULE,
    &ptx_too_new::RULE,
    &no_kernel_image::RULE,
    &toolkit_lacks_arch::RULE,
    &jit_forced::RULE,
    &jit_required::RULE,
    &library_conflict::RULE,
    &library_missing::RULE,
    &library_known_bug::RULE,
    &shm_too_small::RULE,
    &gpu_shared::RULE,
    &out_of_memory::RULE,
    &library_init_failed::RULE,
    &p2p_corrupts::RULE,
    &gpu_corrupts::RULE,
    &gpu_throttled::RULE,
    &pcie_link_degraded::RULE,
    &p2p_slow::RULE,
    &p2p_unavailable::RULE,
    &nccl_socket_fallback::RULE,
    &soft_lockup::RULE,
    &gpu_underperforms::RULE,
    &jit_cache_disabled::RULE,
    &jit_cache_too_small::RULE,
    &jit_cache_unwritable::RULE,
    &jit_cache_ephemeral::RULE,
    &jit_cache_on_network::RULE,
    &jit_cache_stale::RULE,
    &slow_start::RULE,
    &compile_cache_ephemeral::RULE,
    &nvblas_misconfigured::RULE,
    &blas_not_intercepted::RULE,
    &blas_unoptimized::RULE,
    &blas_calls_too_small::RULE,
    &slow_setting::RULE,
    &gpu_imbalance::RULE,
    &communication_bound::RULE,
    &io_bound::RULE,
    &cpu_bound::RULE,
    &transfer_bound::RULE,
    &launch_bound::RULE,
    &gpu_idle::RULE,
    &persistence_off::RULE,
    &slower::RULE,
    &more_memory::RULE,
    &output_differs::RULE,
    &odd_node::RULE,
    &node_unreachable::RULE,
];

/// What nearly every rule uses.
mod prelude {
    pub(super) use gpuwhy_evidence::{
        Api, Arch, Evidence, Gpu, PciKind, Quote, Sign, ToolkitRole, Version,
    };

    pub(super) use crate::finding::Confidence::{self, Certain, Likely, Possible};
    pub(super) use crate::finding::Severity::{self, Error, Note, Warning};
    pub(super) use crate::finding::{Account, Draft, Reference};
    pub(super) use crate::knowledge::sources;
    pub(super) use crate::rule::{Example, Rule};
    pub(super) use crate::shortfall::{self, Trouble};
    pub(super) use crate::{probe, stack, topology, words};
}
