//! The singular value decomposition, with a job for each side.

use super::prelude::*;
use crate::OPERANDS;
use crate::algorithms::qr::{self, Qr};
use crate::algorithms::svd::{self, Svd};

pub(super) const GESVD: Description = Description {
    name: "gesvd",
    params: params![JobA, JobB, M, N, A, Lda, B, C, Ldc, D, Ldd, Work, Lwork, Rwork, Info],
    jobs: [b"SAON", b"SAON"],
    operands,
    is_valid: |call| call.jobs != [Job::Overwrite; 2],
    enough_work: |&Call { m, n, k, routine, .. }| match routine.scalar.is_complex() {
        true => 2 * k + m.max(n),
        false => (3 * k + m.max(n)).max(5 * k),
    },
    flops,
    speed: svd::SPEED,
    test_matrix: TestMatrix::Random,
    compared: 1,
    ..super::geqrf::GEQRF
};

pub(super) fn operands(&Call { m, n, k, jobs, .. }: &Call) -> [Operand; OPERANDS] {
    let vectors = |job: Job, length: usize| match job {
        Job::Thin => Some(k),
        Job::Full => Some(length),
        Job::None | Job::Overwrite => None,
    };
    let written = match jobs {
        [Job::Overwrite, _] => Some(Extent::full(m, k)),
        [_, Job::Overwrite] => Some(Extent::full(k, n)),
        _ => None,
    };
    Operand::list([
        Operand { written, ..Operand::input(Extent::full(m, n)) },
        Operand::real_output(k),
        Operand::output(vectors(jobs[0], m).map(|count| Extent::full(m, count))),
        Operand::output(vectors(jobs[1], n).map(|count| Extent::full(count, n))),
    ])
}

pub(super) fn flops(call: &Call) -> f64 {
    let [m, n, k] = call.real_dimensions();
    let side = |job: Job, length: f64| match job {
        Job::None => 0.0,
        Job::Full => 2.0 * k * (length * length + k * k),
        _ => 2.0 * k * k * (length + k),
    };
    qr::flops(call) + 8.0 * k * k * k + side(call.jobs[0], m) + side(call.jobs[1], n)
}

pub(super) fn compute(gpu: &Gpu, call @ &Call { m, n, k, .. }: &Call) -> Result<Results> {
    let [a, values, u, vt, ..] = gpu.operands;
    let qr = Qr::of_tall(gpu, a)?;
    if call.jobs == [Job::None; 2] {
        return svd::values_of_triangle(&qr, values).map(|()| Results::default());
    }
    // A tall matrix is Q U S V', and a wide one is its adjoint.
    let triangle = Svd::of_triangle(&qr, values)?;
    let vectors = |is_long: bool, job: Job, length: usize| match is_long {
        true => qr.expand(triangle.u, if job == Job::Full { length } else { k }),
        false => Ok(triangle.v),
    };
    // Both are computed before either is stored, since A may still hold Q.
    let [left, right] = [(m >= n, call.jobs[0], m), (m < n, call.jobs[1], n)]
        .map(|(is_long, job, length)| (job != Job::None).then(|| vectors(is_long, job, length)));
    if let Some(left) = left.transpose()? {
        let target = if call.jobs[0] == Job::Overwrite { a.left(k) } else { u };
        gpu.copy(Transpose::No, left, target)?;
    }
    if let Some(right) = right.transpose()? {
        let target = if call.jobs[1] == Job::Overwrite { a.top(k) } else { vt };
        gpu.copy(gpu.adjoint(), right, target)?;
    }
    Ok(Results::default())
}
