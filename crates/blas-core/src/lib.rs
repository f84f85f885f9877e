//! What the preloaded BLAS library, its GPU process and the executable share.
//! docs/blas-engine.md describes how they work together.
//!
//! This crate is linked into the preloaded library, so it must stay small and load on glibc 2.17.

mod algorithms;
pub mod backoff;
pub mod calibration;
mod call;
pub mod cost;
pub mod cublas;
mod derived;
mod description;
pub mod fortran;
pub mod gpu;
pub mod history;
pub mod loader;
pub mod nvblas;
mod outcome;
pub mod protocol;
pub mod queue;
pub mod record;
mod routine;
mod routines;
mod scalar;
pub mod settings;
mod shape;
mod symbol;

pub use call::{A, B, C, Call, Extent, Job, OPERANDS, Selection, Side, Transpose, Triangle};
pub use derived::ROUTINES;
pub use description::{Description, Operand, Param, Shape, Speed, TestMatrix};
pub use outcome::Outcome;
pub use routine::{Family, Routine};
pub use routines::compute;
pub use scalar::Scalar;
pub use symbol::{Convention, Symbol};

pub const LIBRARY_FILE: &str = "libgpuwhy_blas.so";
/// Where `blas install` puts the executable, relative to the library's folder.
pub const INSTALLED_SERVER: &str = "../libexec/gpuwhy";

/// FNV-1a. It names stored files, so it must never change.
pub fn fingerprint(bytes: &[u8]) -> String {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", bytes.iter().fold(0xcbf2_9ce4_8422_2325, step))
}
