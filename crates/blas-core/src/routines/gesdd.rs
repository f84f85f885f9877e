//! The singular value decomposition, with one job for both sides.

use super::gesvd::{self, GESVD};
use super::prelude::*;

pub(super) const GESDD: Description = Description {
    name: "gesdd",
    params: params![JobA, M, N, A, Lda, B, C, Ldc, D, Ldd, Work, Lwork, Rwork, Iwork, Info],
    operands: |call| gesvd::operands(&as_gesvd(call)),
    is_valid: |_| true,
    enough_work: |&Call { m, n, k, jobs, routine, .. }| {
        let longer = m.max(n);
        match (jobs[0], routine.scalar.is_complex()) {
            (Job::None, true) => 2 * k + longer,
            (Job::Overwrite, true) => 2 * k * k + 2 * k + longer,
            (_, true) => k * k + 2 * k + longer,
            (Job::None, false) => 3 * k + longer.max(7 * k),
            (Job::Overwrite, false) => 5 * k * k + 7 * k + longer,
            (_, false) => 4 * k * k + 6 * k + longer,
        }
    },
    flops: |call| gesvd::flops(&as_gesvd(call)),
    ..GESVD
};

/// Only the longer side's vectors overwrite A.
fn as_gesvd(call: &Call) -> Call {
    let jobs = match call.jobs[0] {
        Job::Overwrite if call.m >= call.n => [Job::Overwrite, Job::Thin],
        Job::Overwrite => [Job::Thin, Job::Overwrite],
        job => [job; 2],
    };
    Call { jobs, ..*call }
}

pub(super) fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    gesvd::compute(gpu, &as_gesvd(call))
}
