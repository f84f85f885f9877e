//! Solves a system from its LU factors.

use super::prelude::*;
use super::symm::SYMM;

pub(super) const GETRS: Description = Description {
    name: "getrs",
    params: params![TransA, M, N, A, Lda, Pivots, B, Ldb, Info],
    dimensions: SYMM.dimensions,
    operands: |&Call { m, n, .. }| {
        Operand::list([Operand::input(Extent::full(m, m)), Operand::in_place(Extent::full(m, n))])
    },
    // It is two calls of trsm, at which a CPU is near its peak.
    speed: Speed { cpu_share: 1.0, ..Description::LAPACK.speed },
    shapes: SYMM.shapes,
    test_dimensions: SYMM.test_dimensions,
    compared: 1,
    ..Description::LAPACK
};

pub(super) fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    let [a, b, ..] = gpu.operands;
    gpu.getrs(call.transpose[0], a, gpu.pivots, b)?;
    Ok(Results::default())
}
