//! Where a call ran.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

/// That a call ran on the GPU, or why it did not. docs/blas.md explains each reason.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Outcome {
    Gpu,
    TooSmall,
    StartUp,
    NoGpu,
    NoCusolver,
    NoRoom,
    Failed,
    Forked,
    Disabled,
    Invalid,
    Singular,
    Precision,
    Unsupported,
    Busy,
}
