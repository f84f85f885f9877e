//! Multiplies by the Q of a QR factorisation.

use super::prelude::*;
use crate::algorithms::qr::Qr;

pub(super) const ORMQR: Description = Description {
    name: "ormqr",
    complex_name: Some("unmqr"),
    params: params![Side, TransA, M, N, K, A, Lda, B, C, Ldc, Work, Lwork, Info],
    has_one_transpose: true,
    operands: |call @ &Call { m, n, k, .. }| {
        let [a, tau] = [Extent::full(call.order(), k), Extent::full(k, 1)].map(Operand::input);
        Operand::list([a, tau, Operand::in_place(Extent::full(m, n))])
    },
    is_valid: |call| call.k <= call.order(),
    enough_work: |call| if call.side == Side::Left { call.n } else { call.m },
    flops: |call| {
        let [m, n, k] = call.real_dimensions();
        m * n * k * (4.0 - 2.0 * k / call.order().max(1) as f64)
    },
    shapes: &[Shape::Square, Shape::Flat, Shape::Thin, Shape::Tall],
    compared: 2,
    ..super::orgqr::ORGQR
};

pub(super) fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    let [factors, tau, c, ..] = gpu.operands;
    Qr { gpu, factors, tau }.apply_from(call.side, call.transpose[0], c)?;
    Ok(Results::default())
}
