//! What the preloaded BLAS library, its GPU process and the executable share.
//! docs/blas-engine.md describes how they work together.

pub mod board;
pub mod calibration;
mod call;
pub mod cost;
pub mod courtesy;
pub mod loader;
pub mod nvblas;
pub mod protocol;
pub mod record;
mod routine;
pub mod settings;
mod shape;
mod symbol;

pub use call::{A, B, C, Call, Extent, Side, Transpose, Triangle};
pub use routine::{Family, Param, ROUTINES, Routine, Scalar};
pub use shape::Shape;
pub use symbol::{Convention, Symbol};

pub const LIBRARY_FILE: &str = "libgpuwhy_blas.so";
/// In an installation, from the library's folder.
pub const INSTALLED_SERVER: &str = "../libexec/gpuwhy";
const INSTALLED_CALIBRATIONS: &str = "../share/gpuwhy/blas";

/// FNV-1a. It names stored files, so it must never change.
pub fn fingerprint(bytes: &[u8]) -> String {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", bytes.iter().fold(0xcbf2_9ce4_8422_2325, step))
}
