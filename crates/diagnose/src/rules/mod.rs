//! One file for each finding: how it is detected, what it says, and its manual page.

pub(crate) mod blas;
pub(crate) mod compare;
pub(crate) mod driver;
pub(crate) mod fleet;
pub(crate) mod hardware;
pub(crate) mod interconnect;
pub(crate) mod jit;
pub(crate) mod job;
pub(crate) mod libraries;
pub(crate) mod memory;
pub(crate) mod ranks;

use crate::rule::Rule;

/// Deeper causes first. Of two findings that are equally grave and equally sure, the earlier leads.
pub static RULES: &[&Rule] = &[
    &driver::driver_library_mismatch::RULE,
    &driver::stub_library::RULE,
    &driver::driver_not_loaded::RULE,
    &driver::forward_compat_unsupported::RULE,
    &driver::driver_known_bug::RULE,
    &driver::driver_too_old::RULE,
    &interconnect::fabric_manager_not_ready::RULE,
    &interconnect::iommu_translates_p2p::RULE,
    &interconnect::acs_redirects_p2p::RULE,
    &hardware::xid_error::RULE,
    &hardware::ecc_errors::RULE,
    &hardware::probe_hung::RULE,
    &driver::compute_mode_exclusive::RULE,
    &memory::address_space_limited::RULE,
    &driver::uvm_unavailable::RULE,
    &driver::gpu_not_visible::RULE,
    &jit::ptx_too_new::RULE,
    &jit::no_kernel_image::RULE,
    &jit::toolkit_lacks_arch::RULE,
    &jit::jit_forced::RULE,
    &jit::jit_required::RULE,
    &libraries::library_conflict::RULE,
    &libraries::library_missing::RULE,
    &libraries::library_known_bug::RULE,
    &memory::shm_too_small::RULE,
    &job::gpu_shared::RULE,
    &memory::out_of_memory::RULE,
    &libraries::library_init_failed::RULE,
    &interconnect::p2p_corrupts::RULE,
    &hardware::gpu_corrupts::RULE,
    &hardware::gpu_throttled::RULE,
    &interconnect::pcie_link_degraded::RULE,
    &interconnect::p2p_slow::RULE,
    &interconnect::p2p_unavailable::RULE,
    &interconnect::nccl_socket_fallback::RULE,
    &hardware::soft_lockup::RULE,
    &hardware::gpu_underperforms::RULE,
    &jit::jit_cache_disabled::RULE,
    &jit::jit_cache_too_small::RULE,
    &jit::jit_cache_unwritable::RULE,
    &jit::jit_cache_ephemeral::RULE,
    &jit::jit_cache_on_network::RULE,
    &jit::jit_cache_stale::RULE,
    &job::slow_start::RULE,
    &jit::compile_cache_ephemeral::RULE,
    &blas::nvblas_misconfigured::RULE,
    &blas::blas_not_intercepted::RULE,
    &blas::blas_unoptimized::RULE,
    &blas::blas_calls_too_small::RULE,
    &job::slow_setting::RULE,
    &ranks::gpu_imbalance::RULE,
    &ranks::communication_bound::RULE,
    &job::io_bound::RULE,
    &job::cpu_bound::RULE,
    &job::transfer_bound::RULE,
    &job::launch_bound::RULE,
    &job::gpu_idle::RULE,
    &driver::persistence_off::RULE,
    &compare::slower::RULE,
    &compare::more_memory::RULE,
    &compare::output_differs::RULE,
    &fleet::odd_node::RULE,
    &fleet::node_unreachable::RULE,
];

/// What nearly every rule uses.
mod prelude {
    pub(crate) use gpuwhy_evidence::{
        Api, Arch, Evidence, FindingId, Gpu, MessageKind, PciKind, Quote, ToolkitRole, Version,
    };

    pub(crate) use crate::analysis::incompatibility::{self, Trouble};
    pub(crate) use crate::analysis::{environment, probe, topology};
    pub(crate) use crate::finding::Confidence::{self, Certain, Likely, Possible};
    pub(crate) use crate::finding::Severity::{self, Error, Note, Warning};
    pub(crate) use crate::finding::{Account, Draft, Reference};
    pub(crate) use crate::knowledge::sources;
    pub(crate) use crate::rule::{Example, Rule};
    pub(crate) use crate::words;
}
