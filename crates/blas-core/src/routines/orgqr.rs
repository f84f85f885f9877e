//! Forms Q from the Householder vectors of a QR factorisation.

use super::geqrf::GEQRF;
use super::prelude::*;
use crate::algorithms::qr::Qr;

pub(super) const ORGQR: Description = Description {
    name: "orgqr",
    complex_name: Some("ungqr"),
    params: params![M, N, K, A, Lda, B, Work, Lwork, Info],
    operands: |&Call { m, n, k, .. }| {
        let a = Operand { read: Some(Extent::full(m, k)), ..Operand::output(Extent::full(m, n)) };
        Operand::list([a, Operand::input(Extent::full(k, 1))])
    },
    is_valid: |call| call.k <= call.n && call.n <= call.m,
    enough_work: |call| call.n,
    flops: |call| {
        let [m, n, k] = call.real_dimensions();
        k * (4.0 * m * n - 2.0 * (m + n) * k + 4.0 / 3.0 * k * k)
    },
    speed: Speed { max_cores: 12.0, gpu_share: 0.5, column_seconds: 2e-6, ..GEQRF.speed },
    shapes: &[Shape::Square, Shape::Flat, Shape::Tall],
    test_matrix: TestMatrix::Reflectors,
    ..Description::LAPACK
};

pub(super) fn compute(gpu: &Gpu, &Call { m, n, k, .. }: &Call) -> Result<Results> {
    let [factors, tau, ..] = gpu.operands;
    gpu.clear(factors.part(0..m, k..n))?;
    Qr { gpu, factors, tau }.form_q()?;
    Ok(Results::default())
}
