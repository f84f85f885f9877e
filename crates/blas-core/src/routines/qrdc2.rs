//! The QR factorisation behind R's `qr`. R moves a column to the end if its norm falls under `tol`
//! times what it was. Where none comes near that, the result is an unpivoted QR in LINPACK's form.

use super::geqrf::GEQRF;
use super::prelude::*;
use crate::algorithms::qr::Qr;

/// R updates its norms instead of computing them, which leaves an error of about the square root of
/// epsilon. So a column must stay well above both that and `tol`.
const MARGIN: f64 = 10.0;
const SMALLEST_TOLERANCE: f64 = 1e-7;
/// Its square is still far from underflow.
const SMALLEST_NORM: f64 = 1e-120;

pub(super) const QRDC2: Description = Description {
    name: "qrdc2",
    scalars: &[Scalar::D],
    is_in_r: true,
    // R passes the pivots in as the identity, which they stay.
    params: params![A, Lda, M, N, Alpha, Count, B, Unused, Work],
    is_supported: |call| call.m >= call.n,
    // It works a column at a time, with the level-1 BLAS.
    speed: Speed { cpu_share: 0.25, max_cores: 0.3, ..GEQRF.speed },
    ..GEQRF
};

pub(super) fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    let [x, qraux, ..] = gpu.operands;
    let qr = Qr::with_tau(gpu, x, qraux)?;
    to_linpack(&qr, call.alpha[0])?;
    Ok(Results { count: call.n, ..Results::default() })
}

/// Rewrites the factors in place. It stops at a matrix that R might pivot.
pub(super) fn to_linpack(qr @ &Qr { gpu, factors, tau }: &Qr, tolerance: f64) -> Result<()> {
    let (r, order) = (qr.r()?, factors.columns);
    let products = gpu.matrix(order, order)?;
    gpu.gemm([Transpose::Yes, Transpose::No], r, r, 0.0, products)?;
    let (remaining, least) = (gpu.diagonal(r)?, MARGIN * tolerance.max(SMALLEST_TOLERANCE));
    let is_clear = |(squared, remaining): (&f64, &f64)| {
        squared.sqrt() > SMALLEST_NORM && remaining.abs() > least * squared.sqrt()
    };
    let is_full_rank = gpu.diagonal(products)?.iter().zip(&remaining).all(is_clear);
    singular_unless(is_full_rank && !tolerance.is_nan())?;

    // Neither reflects a square matrix's last column, and LINPACK leaves its norm in `qraux`.
    let mut qraux = gpu.read(tau)?;
    if factors.rows == order {
        qraux[order - 1] = remaining[order - 1].abs();
    }
    // LAPACK skips a column that is already zero below the diagonal, whereas LINPACK negates it.
    singular_unless(!qraux.contains(&0.0))?;
    gpu.write(tau, &qraux)?;
    // LINPACK's Householder vectors are LAPACK's times tau.
    gpu.scale(Side::Right, factors, tau)?;
    gpu.copy_upper(r, qr.square())
}
