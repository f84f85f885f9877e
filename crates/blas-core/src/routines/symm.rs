//! The product with a symmetric or Hermitian matrix.

use super::prelude::*;

pub(super) const SYMM: Description = Description {
    name: "symm",
    params: params![Side, Uplo, M, N, Alpha, A, Lda, B, Ldb, Beta, C, Ldc],
    dimensions: |[m, n, _], side| [m, n, if side == Side::Left { m } else { n }],
    operands: |call| {
        let (a, other) = (call.triangle_of(call.k), Extent::full(call.m, call.n));
        Operand::list([Operand::input(a), Operand::input(other), super::gemm::result(call, other)])
    },
    shapes: &[Shape::Square, Shape::Thin, Shape::Tall],
    test_dimensions: |[m, n, k]| if m > k { [n, m, k] } else { [m, n, k] },
    ..Description::BLAS
};

pub(super) const HEMM: Description =
    Description { name: "hemm", scalars: &[Scalar::C, Scalar::Z], ..SYMM };
