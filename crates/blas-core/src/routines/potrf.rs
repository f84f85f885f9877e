//! The Cholesky factorisation.

use super::prelude::*;

pub(super) const POTRF: Description = Description {
    name: "potrf",
    params: params![Uplo, N, A, Lda, Info],
    dimensions: |[_, n, _], _| [n; 3],
    operands: |call| Operand::list([Operand::in_place(call.triangle_of(call.n))]),
    flops: |call| (call.n as f64).powi(3) / 3.0,
    ..Description::LAPACK
};

pub(super) fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    let a = gpu.operands[0];
    gpu.make_diagonal_real(a)?;
    gpu.solver("Xpotrf", &[&call.triangle, &a.rows, &a])?;
    Ok(Results::default())
}
