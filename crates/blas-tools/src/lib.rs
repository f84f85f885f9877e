//! The work behind the `gpuwhy blas` commands: running a job with gpuwhy's BLAS preloaded, finding
//! the CPU's BLAS libraries, and timing them against the GPU.

mod bench;
mod calibrate;
mod job;
mod libraries;
mod operands;
mod preload;
mod timer;
mod timing_child;

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use gpuwhy_evidence::{Blas, BlasAction, Evidence};

pub use bench::Bench;
pub use calibrate::{Calibrator, outdated_libraries};
pub use job::PreloadedJob;
pub use libraries::{cpu_libraries, cublas_files};
pub use timing_child::{TIMER_COMMAND, serve_timer};

/// Replaces the file by a rename, since running jobs may be reading it or have it mapped.
pub fn write_atomically(file: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let folder = file.parent().unwrap_or(file);
    std::fs::create_dir_all(folder)?;
    let permissions = PermissionsExt::from_mode(mode);
    let mut new = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
    new.write_all(bytes)?;
    new.persist(file)?;
    Ok(())
}

/// Wraps what a `blas` command found as evidence.
pub fn evidence(action: BlasAction, blas: Blas) -> Evidence {
    let cpu_vectors = cpu_vectors().map(str::to_owned);
    Evidence { blas: Some(Blas { action, cpu_vectors, ..blas }), ..Evidence::default() }
}

/// The CPU's widest vector extension, so that a rule can tell if OpenBLAS chose older kernels.
fn cpu_vectors() -> Option<&'static str> {
    #[cfg(target_arch = "x86_64")]
    {
        use std::is_x86_feature_detected as has;
        if has!("avx512vl") && has!("avx512bw") && has!("avx512dq") {
            return Some("AVX-512");
        } else if has!("avx2") && has!("fma") {
            return Some("AVX2");
        }
    }
    None
}
