//! Solves a general system.

use super::prelude::*;

pub(super) const GESV: Description = Description {
    name: "gesv",
    params: params![M, N, A, Lda, Pivots, B, Ldb, Info],
    volume: |[m, n, _]| [m, m, m.max(n)],
    operands: |&Call { m, n, .. }| {
        Operand::list([Extent::full(m, m), Extent::full(m, n)].map(Operand::in_place))
    },
    flops: |call| {
        let [m, n, _] = call.real_dimensions();
        2.0 * m * m * (n + m / 3.0)
    },
    speed: super::getrf::GETRF.speed,
    test_matrix: TestMatrix::Permuted,
    ..super::getrs::GETRS
};

pub(super) fn compute(gpu: &Gpu, _: &Call) -> Result<Results> {
    let [a, b, ..] = gpu.operands;
    let pivots = gpu.getrf(a)?;
    gpu.getrs(Transpose::No, a, &pivots, b)?;
    Ok(Results { pivots, ..Results::default() })
}
