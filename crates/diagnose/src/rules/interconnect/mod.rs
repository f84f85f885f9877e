//! The links between GPUs, and to the host.

pub(crate) mod acs_redirects_p2p;
pub(crate) mod fabric_manager_not_ready;
pub(crate) mod iommu_translates_p2p;
pub(crate) mod nccl_socket_fallback;
pub(crate) mod p2p_corrupts;
pub(crate) mod p2p_slow;
pub(crate) mod p2p_unavailable;
pub(crate) mod pcie_link_degraded;
