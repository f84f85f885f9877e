//! Inverts a matrix from its Cholesky factor.

use super::prelude::*;

pub(super) const POTRI: Description = Description {
    name: "potri",
    flops: |call| 2.0 * (call.n as f64).powi(3) / 3.0,
    ..super::potrf::POTRF
};

pub(super) fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    let a = gpu.operands[0];
    singular_unless(!gpu.diagonal(a)?.contains(&0.0))?;
    gpu.solver("potri", &[&call.triangle, &a.rows, &a])?;
    Ok(Results::default())
}
