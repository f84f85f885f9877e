//! Some or all eigenvalues of a symmetric or Hermitian matrix. The GPU finds all of them, since
//! nearly all of its time goes to the reduction that even one needs.

use super::prelude::*;
use super::syevd::{self, SYEVD};
use crate::Selection;

pub(super) const SYEVR: Description = Description {
    name: "syevr",
    complex_name: Some("heevr"),
    params: params![
        JobA, Range, Uplo, N, A, Lda, Low, High, First, Last, Unused, Count, B, C, Ldc, Support,
        Work, Lwork, Rwork, Lrwork, Iwork, Liwork, Info
    ],
    operands: |call @ &Call { n, .. }| {
        let count = match call.selection {
            Selection::Indices(start, end) => end.saturating_sub(start),
            _ => n,
        };
        let vectors = (call.jobs[0] != Job::None).then_some(Extent::full(n, count));
        let a = Operand::input(call.triangle_of(n));
        Operand::list([a, Operand::real_output(count), Operand::output(vectors)])
    },
    is_valid: |call| match call.selection {
        Selection::All => true,
        Selection::Values(low, high) => low < high,
        Selection::Indices(start, end) => {
            start < end.max(1) && end <= call.n && end >= call.n.min(1)
        }
    },
    enough_work: |call| call.n * if call.routine.scalar.is_complex() { 2 } else { 26 },
    flops: |call| match call.selection {
        Selection::All => syevd::flops(call, call.n),
        Selection::Values(..) => syevd::flops(call, 0),
        Selection::Indices(start, end) => syevd::flops(call, end - start),
    },
    ..SYEVD
};

pub(super) fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    let [a, values, vectors, ..] = gpu.operands;
    let all = gpu.real_vector(call.n)?;
    syevd::decompose(gpu, call, a, all)?;
    let all = gpu.read(all)?;
    let up_to = |bound: f64| all.iter().take_while(|value| **value <= bound).count();
    let chosen = match call.selection {
        Selection::All => 0..call.n,
        Selection::Values(low, high) => up_to(low)..up_to(high),
        Selection::Indices(start, end) => start..end,
    };
    let count = chosen.len();
    gpu.write(values.top(count), &all[chosen.clone()])?;
    if call.jobs[0] != Job::None {
        gpu.copy(Transpose::No, a.part(0..call.n, chosen), vectors.left(count))?;
    }
    Ok(Results { count, ..Results::default() })
}
