//! The eigenvalues and right eigenvectors of a general matrix.

use super::prelude::*;

pub(super) const GEEV: Description = Description {
    name: "geev",
    complex_name: None,
    params: params![JobA, JobB, N, A, Lda, B, C, D, Ldd, E, Lde, Work, Lwork, Rwork, Info],
    // The imaginary parts of the eigenvalues.
    real_params: params![C],
    jobs: [b"NV", b"VN"],
    operands: |&Call { n, jobs, routine, .. }| {
        let (square, values) = (Extent::full(n, n), Extent::full(n, 1));
        let [left, right] = jobs.map(|job| Operand::output((job != Job::None).then_some(square)));
        let imaginary = Operand::output((!routine.scalar.is_complex()).then_some(values));
        Operand::list([Operand::input(square), Operand::output(values), imaginary, left, right])
    },
    // cuSOLVER has no left eigenvectors.
    is_supported: |call| call.jobs[0] == Job::None,
    enough_work: |call| call.n * if call.routine.scalar.is_complex() { 2 } else { 4 },
    flops: |call| (call.n as f64).powi(3) * if call.jobs[1] == Job::None { 15.0 } else { 25.0 },
    speed: Speed { cpu_share: 0.5, max_cores: 2.0, gpu_share: 0.1, column_seconds: 250e-6 },
    ..super::syevd::SYEVD
};

pub(super) fn compute(gpu: &Gpu, &Call { n, jobs, .. }: &Call) -> Result<Results> {
    let [a, values, imaginary, _, right, ..] = gpu.operands;
    // For a real matrix, the imaginary parts follow the real ones.
    let (parts, unused) = (gpu.matrix(n, 2)?, Matrix { stride: n, ..gpu.matrix(1, 1)? });
    let right = if jobs[1] == Job::None { unused } else { right };
    gpu.solver("Xgeev", &[&Job::None, &jobs[1], &n, &a, &parts.as_vector(), &unused, &right])?;
    gpu.copy(Transpose::No, parts.left(1), values)?;
    if !gpu.scalar.is_complex() {
        gpu.copy(Transpose::No, parts.part(0..n, 1..2), imaginary)?;
    }
    Ok(Results::default())
}
