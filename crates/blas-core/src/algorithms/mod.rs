//! The numerical methods that several routines share, or that cuSOLVER lacks.

pub(crate) mod norm_estimate;
pub(crate) mod qr;
pub(crate) mod svd;
