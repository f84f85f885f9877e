//! Least squares of any rank, by the singular value decomposition.

use super::gels::{GELS, right_hand_sides};
use super::prelude::*;
use crate::algorithms::qr::Qr;
use crate::algorithms::svd::{self, Svd};

/// A singular value within this many epsilons of the cut-off could fall on either side of it.
const ROUNDING: f64 = 16.0;

pub(super) const GELSD: Description = Description {
    name: "gelsd",
    params: params![M, N, K, A, Lda, B, Ldb, C, Alpha, Count, Work, Lwork, Rwork, Iwork, Info],
    operands: |call @ &Call { m, n, .. }| {
        let a = Operand::input(Extent::full(m, n));
        Operand::list([a, right_hand_sides(call), Operand::real_output(m.min(n))])
    },
    enough_work: Description::LAPACK.enough_work,
    flops: |call| (GELS.flops)(call) + 8.0 * (call.m.min(call.n) as f64).powi(3),
    speed: svd::SPEED,
    test_matrix: TestMatrix::Random,
    compared: 2,
    ..GELS
};

pub(super) fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    let [a, b, values, ..] = gpu.operands;
    let qr = Qr::of_tall(gpu, a)?;
    let Svd { u, v } = Svd::of_triangle(&qr, values)?;
    let (values, epsilon) = (gpu.read(values)?, gpu.scalar.epsilon());
    let rcond = Some(call.alpha[0]).filter(|rcond| 0.0 < *rcond && *rcond < 1.0);
    let cut_off = rcond.unwrap_or(epsilon / 2.0) * values[0];
    let is_clear = |value: &f64| (value - cut_off).abs() > ROUNDING * epsilon * values[0];
    singular_unless(!call.alpha[0].is_nan() && values.iter().all(is_clear))?;
    let inverses: Vec<f64> = values.iter().filter(|s| **s > cut_off).map(|s| 1.0 / s).collect();
    let (count, order, is_wide) = (inverses.len(), values.len(), call.m < call.n);

    // R is U S V', and a wide matrix is R' Q'.
    let [left, right] = if is_wide { [v, u] } else { [u, v] }.map(|all| all.left(count));
    if !is_wide {
        qr.apply(gpu.adjoint(), b)?;
    }
    let projected = gpu.matrix(count, call.k)?;
    gpu.gemm([gpu.adjoint(), Transpose::No], left, b.top(order), 0.0, projected)?;
    gpu.scale(Side::Left, projected, gpu.vector(&inverses)?)?;
    gpu.gemm([Transpose::No; 2], right, projected, 0.0, b.top(order))?;
    if is_wide {
        gpu.clear(b.below(order))?;
        qr.apply(Transpose::No, b)?;
    }
    Ok(Results { count, ..Results::default() })
}
