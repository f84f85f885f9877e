//! Solves a system from its Cholesky factor.

use super::prelude::*;

pub(super) const POTRS: Description = Description {
    name: "potrs",
    params: params![Uplo, M, N, A, Lda, B, Ldb, Info],
    operands: |call| {
        let (a, b) = (call.triangle_of(call.m), Extent::full(call.m, call.n));
        Operand::list([Operand::input(a), Operand::in_place(b)])
    },
    ..super::getrs::GETRS
};

pub(super) fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    let [a, b, ..] = gpu.operands;
    let steps = match call.triangle {
        Triangle::Upper => [gpu.adjoint(), Transpose::No],
        Triangle::Lower => [Transpose::No, gpu.adjoint()],
    };
    for transpose in steps {
        gpu.trsm(call.triangle, transpose, false, a, b)?;
    }
    Ok(Results::default())
}
