//! Estimates a condition number from LU factors. cuSOLVER lacks it. R's and SciPy's `solve` call
//! it, and on the CPU it takes longer than the solve does on the GPU.

use super::prelude::*;
use crate::algorithms::norm_estimate::estimate_norm;

/// Below this many epsilons programs treat the matrix as singular, so the CPU's result is used.
const NEARLY_SINGULAR: f64 = 100.0;

pub(super) const GECON: Description = Description {
    name: "gecon",
    scalars: &[Scalar::S, Scalar::D],
    params: params![Norm, N, A, Lda, Alpha, Condition, Work, Iwork, Info],
    operands: |call| Operand::list([Operand::input(Extent::full(call.n, call.n))]),
    // About five solves with both triangles.
    flops: |call| 10.0 * (call.n as f64).powi(2),
    // Those wait for memory.
    speed: Speed { max_cores: 0.1, column_seconds: 1.5e-6, ..Description::LAPACK.speed },
    ..super::potrf::POTRF
};

pub(super) fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    let (factors, column) = (gpu.operands[0], gpu.matrix(call.n, 1)?);
    let inverse_norm = estimate_norm(call.n, |vector, is_transposed| {
        let (transpose, triangles) = match is_transposed != (call.transpose[0] == Transpose::Yes) {
            true => (Transpose::Yes, [Triangle::Upper, Triangle::Lower]),
            false => (Transpose::No, [Triangle::Lower, Triangle::Upper]),
        };
        gpu.write(column, vector)?;
        for triangle in triangles {
            gpu.trsm(triangle, transpose, triangle == Triangle::Lower, factors, column)?;
        }
        // The CPU's routine scales the vector to avoid overflow.
        let solution = gpu.read(column)?;
        singular_unless(solution.iter().all(|value| value.is_finite())).map(|()| solution)
    })?;
    let condition = 1.0 / inverse_norm / call.alpha[0];
    singular_unless(condition.is_finite() && condition > NEARLY_SINGULAR * gpu.scalar.epsilon())?;
    Ok(Results { condition, ..Results::default() })
}
