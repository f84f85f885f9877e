//! Least squares, or the solution of least norm, for a matrix of full rank.

use super::geqrf::GEQRF;
use super::prelude::*;
use crate::algorithms::qr::{self, Qr};

pub(super) const GELS: Description = Description {
    name: "gels",
    params: params![TransA, M, N, K, A, Lda, B, Ldb, Work, Lwork, Info],
    has_one_transpose: true,
    dimensions: |given, _| given,
    volume: |[m, n, k]| [m, n, m.min(n).max(k)],
    operands: |call| {
        Operand::list([Operand::in_place(Extent::full(call.m, call.n)), right_hand_sides(call)])
    },
    enough_work: |&Call { m, n, k, .. }| m.min(n) + m.min(n).max(k),
    flops: |call| qr::flops(call) + 3.0 * call.real_dimensions().iter().product::<f64>(),
    test_dimensions: |[m, n, _]| [m, n, 1],
    compared: 1,
    ..GEQRF
};

/// They come back as the solutions. Any rows below those hold the residuals, rotated by Q.
pub(super) fn right_hand_sides(&Call { m, n, k, transpose, .. }: &Call) -> Operand {
    let read = Some(Extent::full(if transpose[0] == Transpose::No { m } else { n }, k));
    Operand { read, ..Operand::output(Extent::full(m.max(n), k)) }
}

pub(super) fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    let [a, b, ..] = gpu.operands;
    let qr = Qr::of_tall(gpu, a)?;
    let (r, is_wide) = (qr.square(), call.m < call.n);
    singular_unless(!gpu.diagonal(r)?.contains(&0.0))?;
    if is_wide == (call.transpose[0] == Transpose::No) {
        gpu.trsm(Triangle::Upper, gpu.adjoint(), false, r, b.top(r.rows))?;
        gpu.clear(b.below(r.rows))?;
        qr.apply(Transpose::No, b)?;
    } else {
        qr.apply(gpu.adjoint(), b)?;
        gpu.trsm(Triangle::Upper, Transpose::No, false, r, b.top(r.rows))?;
    }
    // LAPACK leaves an LQ factorisation in a wide matrix, which is the adjoint of this QR.
    if is_wide {
        gpu.copy(gpu.adjoint(), qr.factors, a)?;
    }
    Ok(Results::default())
}
