//! The QR factorisation.

use super::prelude::*;
use crate::algorithms::qr::{self, Qr};

pub(super) const GEQRF: Description = Description {
    name: "geqrf",
    params: params![M, N, A, Lda, B, Work, Lwork, Info],
    dimensions: |[m, n, _], _| [m, n, m.min(n)],
    operands: |&Call { m, n, k, .. }| {
        Operand::list([Operand::in_place(Extent::full(m, n)), Operand::output(Extent::full(k, 1))])
    },
    enough_work: |call| call.n,
    rescales: true,
    flops: qr::flops,
    speed: Speed { cpu_share: 0.5, max_cores: 6.0, gpu_share: 0.3, column_seconds: 5e-6 },
    shapes: &[Shape::Square, Shape::Tall],
    ..Description::LAPACK
};

pub(super) fn compute(gpu: &Gpu, _: &Call) -> Result<Results> {
    let [factors, tau, ..] = gpu.operands;
    Qr::with_tau(gpu, factors, tau)?;
    Ok(Results::default())
}
