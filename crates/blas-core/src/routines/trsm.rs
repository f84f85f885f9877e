//! The product with a triangular matrix or its inverse. What the BLAS calls B is the result, C.

use super::prelude::*;
use super::symm::SYMM;

pub(super) const TRSM: Description = Description {
    name: "trsm",
    params: params![Side, Uplo, TransA, Diag, M, N, Alpha, A, Lda, C, Ldc],
    operands: |call| {
        let (a, c) = (call.triangle_of(call.k), Extent::full(call.m, call.n));
        Operand::list([Operand::input(a), Operand::NONE, Operand::in_place(c)])
    },
    flops: |call| call.real_dimensions().iter().product(),
    speed: Speed { gpu_share: 0.4, ..SYMM.speed },
    ..SYMM
};

pub(super) const TRMM: Description = Description { name: "trmm", ..TRSM };
