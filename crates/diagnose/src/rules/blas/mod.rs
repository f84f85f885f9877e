//! BLAS on the GPU and on the CPU.

pub(crate) mod blas_calls_too_small;
pub(crate) mod blas_not_intercepted;
pub(crate) mod blas_unoptimized;
pub(crate) mod nvblas_misconfigured;
