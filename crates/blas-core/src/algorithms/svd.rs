//! The singular value decomposition of a QR factorisation's triangle.
//!
//! cuSOLVER's gesvdp, by the polar decomposition, is several times faster than its gesvd, but it
//! perturbs a matrix that is near singular, and loses the small singular values. So it gets only
//! well-conditioned matrices, and its result is checked.

use super::qr::Qr;
use crate::gpu::{Gpu, Matrix, Result, Stop};
use crate::{Outcome, Side, Speed, Transpose, Triangle};

pub(crate) const SPEED: Speed =
    Speed { cpu_share: 0.5, max_cores: 5.0, gpu_share: 0.15, column_seconds: 40e-6 };

/// The vectors, as columns.
pub(crate) struct Svd {
    pub(crate) u: Matrix,
    pub(crate) v: Matrix,
}

impl Svd {
    /// Writes the singular values to `values`, in descending order.
    pub(crate) fn of_triangle(qr: &Qr, values: Matrix) -> Result<Self> {
        let (gpu, r) = (qr.gpu, qr.r()?);
        let svd = Self { u: gpu.matrix(r.rows, r.rows)?, v: gpu.matrix(r.rows, r.rows)? };
        let scratch = gpu.identity(r.rows, r.rows)?;
        gpu.trsm(Triangle::Upper, Transpose::No, false, r, scratch)?;
        // About the ratio of a typical singular value to the smallest. It is NaN if R is singular.
        let condition = gpu.norm(r)? / (r.rows as f64).sqrt() * gpu.norm(scratch)?;
        let keeps_half_the_digits = condition < 1.0 / gpu.scalar.epsilon().sqrt();
        if !keeps_half_the_digits || !svd.try_polar(gpu, r, values, scratch)? {
            svd.by_gesvd(gpu, r, values, scratch)?;
        }
        Ok(svd)
    }

    /// gesvd spends a third of its time on each side's vectors, so it finds only V. The columns of
    /// R V are those of U times the falling singular values, so U is the Q of their QR factorisation,
    /// up to signs. That is backward stable, and completes U where singular values are zero.
    fn by_gesvd(&self, gpu: &Gpu, r: Matrix, values: Matrix, scratch: Matrix) -> Result<()> {
        let Self { u, v } = *self;
        gpu.copy(Transpose::No, r, u)?;
        gesvd(gpu, u, values, Some(scratch))?;
        gpu.copy(gpu.adjoint(), scratch, v)?;
        gpu.gemm([Transpose::No; 2], r, v, 0.0, u)?;
        let qr = Qr::of_tall(gpu, u)?;
        let signs: Vec<f64> = gpu.diagonal(u)?.into_iter().map(f64::signum).collect();
        qr.form_q()?;
        gpu.scale(Side::Right, u, gpu.vector(&signs)?)
    }

    /// Returns whether the result is as accurate as gesvd's. If not, `r` is as it was.
    fn try_polar(&self, gpu: &Gpu, r: Matrix, values: Matrix, scratch: Matrix) -> Result<bool> {
        let (order, Self { u, v }) = (r.rows, self);
        gpu.copy(Transpose::No, r, scratch)?;
        match gpu.gesvdp(&[&1, &1, &order, &order, &scratch, &values.as_vector(), u, v]) {
            Ok(0.0) => {}
            Ok(_) | Err(Stop::Declined(Outcome::Singular | Outcome::NoRoom, _)) => {
                return Ok(false);
            }
            Err(other) => return Err(other),
        }
        let residual = gpu.matrix(order, order)?;
        gpu.copy(Transpose::No, r, residual)?;
        gpu.copy(Transpose::No, *u, scratch)?;
        gpu.scale(Side::Right, scratch, gpu.vector(&gpu.read(values)?)?)?;
        gpu.gemm([Transpose::No, gpu.adjoint()], scratch, *v, -1.0, residual)?;
        // gesvd leaves about 6 epsilons at order 8, 45 at 1000 and 75 at 3000.
        let epsilons = 10.0 + 1.5 * (order as f64).sqrt();
        Ok(gpu.norm(residual)? <= epsilons * gpu.scalar.epsilon() * gpu.norm(r)?)
    }
}

pub(crate) fn values_of_triangle(qr: &Qr, values: Matrix) -> Result<()> {
    gesvd(qr.gpu, qr.r()?, values, None)
}

/// It destroys `r`.
fn gesvd(gpu: &Gpu, r: Matrix, values: Matrix, vt: Option<Matrix>) -> Result<()> {
    let [left, right] = [b'N', if vt.is_some() { b'S' } else { b'N' }].map(usize::from);
    let vt = vt.unwrap_or(r);
    gpu.solver("Xgesvd", &[&left, &right, &r.rows, &r.rows, &r, &values.as_vector(), &r, &vt])
}
