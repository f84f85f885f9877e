//! The least squares behind R's `lm` and `glm`.

use super::gels::GELS;
use super::prelude::*;
use super::qrdc2::{QRDC2, to_linpack};
use crate::algorithms::qr::Qr;

pub(super) const QRLS: Description = Description {
    name: "qrls",
    params: params![A, M, N, B, K, Alpha, C, D, E, Count, Unused, F, Work],
    dimensions: GELS.dimensions,
    volume: GELS.volume,
    operands: |&Call { m, n, k, .. }| {
        let (x, y) = (Extent::full(m, n), Extent::full(m, k));
        let [b, residuals, effects, qraux] =
            [Extent::full(n, k), y, y, Extent::full(n, 1)].map(Operand::output);
        [Operand::in_place(x), Operand::input(y), b, residuals, effects, qraux]
    },
    flops: GELS.flops,
    test_dimensions: GELS.test_dimensions,
    ..QRDC2
};

pub(super) fn compute(gpu: &Gpu, call @ &Call { n, .. }: &Call) -> Result<Results> {
    let [x, y, coefficients, residuals, effects, qraux] = gpu.operands;
    let qr = Qr::with_tau(gpu, x, qraux)?;
    gpu.copy(Transpose::No, y, effects)?;
    qr.apply(Transpose::Yes, effects)?;
    gpu.copy(Transpose::No, effects.top(n), coefficients)?;
    gpu.trsm(Triangle::Upper, Transpose::No, false, qr.square(), coefficients)?;
    gpu.copy(Transpose::No, effects, residuals)?;
    gpu.clear(residuals.top(n))?;
    qr.apply(Transpose::No, residuals)?;
    to_linpack(&qr, call.alpha[0])?;
    Ok(Results { count: n, ..Results::default() })
}
