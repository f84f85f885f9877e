//! All eigenvalues of a symmetric or Hermitian matrix, with the vectors in its place.

use super::prelude::*;

pub(super) const SYEVD: Description = Description {
    name: "syevd",
    complex_name: Some("heevd"),
    params: params![JobA, Uplo, N, A, Lda, B, Work, Lwork, Rwork, Lrwork, Iwork, Liwork, Info],
    jobs: [b"VN", b"N"],
    dimensions: |[_, n, _], _| [n; 3],
    operands: |call @ &Call { n, .. }| {
        let written = (call.jobs[0] != Job::None).then_some(Extent::full(n, n));
        let a = Operand { written, ..Operand::input(call.triangle_of(n)) };
        Operand::list([a, Operand::real_output(n)])
    },
    enough_work: |&Call { n, jobs, routine, .. }| match (jobs[0], routine.scalar.is_complex()) {
        (Job::None, _) => 2 * n + 1,
        (_, true) => n * n + 2 * n,
        (_, false) => 2 * n * n + 6 * n + 1,
    },
    rescales: true,
    flops: |call| flops(call, call.n),
    speed: Speed { cpu_share: 0.5, max_cores: 6.0, gpu_share: 0.3, column_seconds: 12e-6 },
    test_matrix: TestMatrix::Random,
    compared: 1,
    ..Description::LAPACK
};

pub(super) const SYEV: Description = Description {
    name: "syev",
    complex_name: Some("heev"),
    params: params![JobA, Uplo, N, A, Lda, B, Work, Lwork, Rwork, Info],
    enough_work: |call| (3 - usize::from(call.routine.scalar.is_complex())) * call.n.max(1) - 1,
    ..SYEVD
};

/// The reduction to a tridiagonal matrix, and then the vectors if they are wanted.
pub(super) fn flops(call: &Call, vectors: usize) -> f64 {
    let (n, vectors) = (call.n as f64, if call.jobs[0] == Job::None { 0 } else { vectors });
    n * n * (4.0 * n + 3.0 * vectors as f64)
}

pub(super) fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    let [a, values, ..] = gpu.operands;
    decompose(gpu, call, a, values).map(|()| Results::default())
}

pub(super) fn decompose(gpu: &Gpu, call: &Call, a: Matrix, values: Matrix) -> Result<()> {
    gpu.make_diagonal_real(a)?;
    gpu.solver("Xsyevd", &[&call.jobs[0], &call.triangle, &a.rows, &a, &values.as_vector()])
}
