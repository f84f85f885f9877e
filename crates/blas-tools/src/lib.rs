//! Watches a job's BLAS calls, and times the CPU's library against the GPU.

mod bench;
mod calibrate;
mod libraries;
mod operands;
mod preload;
mod stopwatch;
mod timer;
mod watch;

use gpuwhy_evidence::{Blas, BlasAction, Evidence};

pub use bench::{Bench, bench};
pub use calibrate::{Calibrator, outdated_libraries};
pub use libraries::{cpu_libraries, cublas_files};
use preload::Preload;
pub use stopwatch::{STOPWATCH_COMMAND, serve_stopwatch};
pub use watch::Watch;

/// Evidence of a `blas` command, for it to fill.
pub fn evidence(action: BlasAction, blas: Blas) -> Evidence {
    let cpu_vectors = cpu_vectors().map(str::to_owned);
    Evidence { blas: Some(Blas { action, cpu_vectors, ..blas }), ..Evidence::default() }
}

/// As OpenBLAS's SkylakeX and Haswell kernels need them.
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
