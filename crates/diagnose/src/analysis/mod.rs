//! What several rules compute from the evidence.

pub mod assembler;
pub(crate) mod attributes;
pub(crate) mod build_advice;
pub mod code;
pub(crate) mod command;
pub mod environment;
pub(crate) mod image;
pub(crate) mod incompatibility;
pub(crate) mod jit_advice;
pub mod job;
pub(crate) mod known_bugs;
pub(crate) mod masked;
pub(crate) mod memory;
pub(crate) mod metrics;
pub mod probe;
pub(crate) mod recovery;
pub mod start_up;
pub(crate) mod statistics;
pub mod storage;
pub mod topology;
