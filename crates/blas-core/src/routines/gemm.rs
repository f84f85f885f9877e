//! The general matrix product.

use super::prelude::*;

pub(super) const GEMM: Description = Description {
    name: "gemm",
    params: params![TransA, TransB, M, N, K, Alpha, A, Lda, B, Ldb, Beta, C, Ldc],
    operands: |call| {
        let [m, n, k] = call.dimensions();
        let (a, b) = (call.before_transpose(0, m, k), call.before_transpose(1, k, n));
        Operand::list([Operand::input(a), Operand::input(b), result(call, Extent::full(m, n))])
    },
    shapes: &[Shape::Square, Shape::Flat, Shape::Thin, Shape::Deep, Shape::Tall],
    ..Description::BLAS
};

/// With beta = 0 it may hold anything, and must not be read.
pub(super) fn result(call: &Call, extent: Extent) -> Operand {
    if call.beta == Call::ZERO { Operand::output(extent) } else { Operand::in_place(extent) }
}
