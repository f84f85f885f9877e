//! A QR factorisation in LAPACK's form: R on and above the diagonal, and Q as the Householder
//! vectors below it.

use crate::gpu::{Gpu, Matrix, Result};
use crate::{Call, Side, Transpose};

pub(crate) fn flops(call: &Call) -> f64 {
    let (longer, shorter) = (call.m.max(call.n) as f64, call.m.min(call.n) as f64);
    2.0 * shorter * shorter * (longer - shorter / 3.0)
}

pub(crate) struct Qr<'a> {
    pub(crate) gpu: &'a Gpu<'a>,
    pub(crate) factors: Matrix,
    pub(crate) tau: Matrix,
}

impl<'a> Qr<'a> {
    /// Factorises in place.
    pub(crate) fn with_tau(gpu: &'a Gpu, factors: Matrix, tau: Matrix) -> Result<Self> {
        gpu.solver("Xgeqrf", &[&factors.rows, &factors.columns, &factors, &tau.as_vector()])?;
        Ok(Self { gpu, factors, tau })
    }

    /// Factorises a tall matrix in place, or a copy of a wide one's adjoint.
    pub(crate) fn of_tall(gpu: &'a Gpu, a: Matrix) -> Result<Self> {
        let mut tall = a;
        if a.rows < a.columns {
            tall = gpu.matrix(a.columns, a.rows)?;
            gpu.copy(gpu.adjoint(), a, tall)?;
        }
        Self::with_tau(gpu, tall, gpu.matrix(tall.columns, 1)?)
    }

    /// The part of the factors whose upper triangle is R.
    pub(crate) fn square(&self) -> Matrix {
        self.factors.top(self.factors.columns)
    }

    /// A copy of R, with zeros below the diagonal.
    pub(crate) fn r(&self) -> Result<Matrix> {
        let r = self.gpu.matrix(self.factors.columns, self.factors.columns)?;
        self.gpu.clear(r)?;
        self.gpu.copy_upper(self.square(), r).map(|()| r)
    }

    /// Multiplies `c` by Q or its adjoint from the left.
    pub(crate) fn apply(&self, transpose: Transpose, c: Matrix) -> Result<()> {
        self.apply_from(Side::Left, transpose, c)
    }

    pub(crate) fn apply_from(&self, side: Side, transpose: Transpose, c: Matrix) -> Result<()> {
        let Self { gpu, factors, tau } = self;
        let name = if gpu.scalar.is_complex() { "unmqr" } else { "ormqr" };
        let (count, tau) = (tau.rows, tau.as_vector());
        gpu.solver(name, &[&side, &transpose, &c.rows, &c.columns, &count, factors, &tau, &c])
    }

    /// Replaces the factors by as many columns of Q as they have.
    pub(crate) fn form_q(&self) -> Result<()> {
        let Self { gpu, factors, tau } = self;
        let name = if gpu.scalar.is_complex() { "ungqr" } else { "orgqr" };
        gpu.solver(name, &[&factors.rows, &factors.columns, &tau.rows, factors, &tau.as_vector()])
    }

    /// Q times the square matrix `u`, which the identity extends to that many columns.
    pub(crate) fn expand(&self, u: Matrix, columns: usize) -> Result<Matrix> {
        let product = self.gpu.identity(self.factors.rows, columns)?;
        self.gpu.copy(Transpose::No, u, product.part(0..u.rows, 0..u.rows))?;
        self.apply(Transpose::No, product).map(|()| product)
    }
}
