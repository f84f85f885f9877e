//! The LU factorisation.

use super::prelude::*;

pub(super) const GETRF: Description = Description {
    name: "getrf",
    params: params![M, N, A, Lda, Pivots, Info],
    dimensions: |[m, n, _], _| [m, n, m.min(n)],
    operands: |call| Operand::list([Operand::in_place(Extent::full(call.m, call.n))]),
    flops: |call| {
        let [m, n, k] = call.real_dimensions();
        k * k * (m.max(n) - k / 3.0)
    },
    speed: Speed { column_seconds: 7e-6, ..Description::LAPACK.speed },
    shapes: &[Shape::Square, Shape::Tall],
    test_matrix: TestMatrix::Permuted,
    ..Description::LAPACK
};

pub(super) fn compute(gpu: &Gpu, _: &Call) -> Result<Results> {
    Ok(Results { pivots: gpu.getrf(gpu.operands[0])?, ..Results::default() })
}
