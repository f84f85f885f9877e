//! The rank-k and rank-2k updates of a symmetric or Hermitian matrix.

use super::prelude::*;

pub(super) const SYRK: Description = Description {
    name: "syrk",
    params: params![Uplo, TransA, N, K, Alpha, A, Lda, Beta, C, Ldc],
    dimensions: |[_, n, k], _| [n, n, k],
    operands: |call| Operand::list([factor(call), Operand::NONE, result(call)]),
    flops: |call| call.real_dimensions().iter().product(),
    shapes: &[Shape::Square, Shape::Flat, Shape::Deep],
    ..Description::BLAS
};

pub(super) const SYR2K: Description = Description {
    name: "syr2k",
    params: params![Uplo, TransA, N, K, Alpha, A, Lda, B, Ldb, Beta, C, Ldc],
    operands: |call| Operand::list([factor(call), factor(call), result(call)]),
    flops: Description::BLAS.flops,
    ..SYRK
};

pub(super) const HERK: Description =
    Description { name: "herk", scalars: &[Scalar::C, Scalar::Z], ..SYRK };
pub(super) const HER2K: Description = Description { name: "her2k", scalars: HERK.scalars, ..SYR2K };

fn factor(call: &Call) -> Operand {
    Operand::input(call.before_transpose(0, call.n, call.k))
}

fn result(call: &Call) -> Operand {
    super::gemm::result(call, call.triangle_of(call.n))
}
