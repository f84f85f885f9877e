//! What the algorithms need of cuBLAS.

use super::argument::{Argument, Matrix};
use super::{Gpu, Result};
use crate::cublas::{Factor, MAX_ELEMENTS};
use crate::{Outcome, Scalar, Side, Transpose, Triangle};

/// The words for a function with 32-bit sizes.
pub(super) fn narrow_words(arguments: &[&dyn Argument]) -> Result<Vec<usize>> {
    if arguments.iter().any(|argument| argument.elements() > MAX_ELEMENTS) {
        return Err(Outcome::NoRoom.into());
    }
    Ok(arguments.iter().flat_map(|argument| argument.words(false)).collect())
}

impl Argument for Factor {
    fn words(&self, _: bool) -> Vec<usize> {
        vec![self.address()]
    }
}

impl Gpu<'_> {
    fn blas(&self, scalar: Scalar, name: &str, arguments: &[&dyn Argument]) -> Result<()> {
        let function = format!("cublas{}{name}", scalar.letter().to_ascii_uppercase());
        self.backend.call(&function, &narrow_words(arguments)?)
    }

    fn factor(&self, value: f64) -> Factor {
        Factor::new(self.scalar, [value, 0.0])
    }

    /// Writes `factor` times op(`from`) to `to`. With a factor of zero, `from` is not read.
    fn geam(&self, factor: f64, transpose: Transpose, from: Matrix, to: Matrix) -> Result<()> {
        if to.rows == 0 || to.columns == 0 {
            return Ok(());
        }
        let (alpha, beta, plain) = (self.factor(factor), self.factor(0.0), Transpose::No);
        let (m, n) = (to.rows, to.columns);
        self.blas(
            self.scalar,
            "geam",
            &[&transpose, &plain, &m, &n, &alpha, &from, &beta, &to, &to],
        )
    }

    pub(crate) fn copy(&self, transpose: Transpose, from: Matrix, to: Matrix) -> Result<()> {
        self.geam(1.0, transpose, from, to)
    }

    pub(crate) fn clear(&self, matrix: Matrix) -> Result<()> {
        self.geam(0.0, Transpose::No, matrix, matrix)
    }

    /// Leaves what is below the diagonal of `to` as it is.
    pub(crate) fn copy_upper(&self, from: Matrix, to: Matrix) -> Result<()> {
        let (upper, order) = (Triangle::Upper, from.rows);
        let packed = self.matrix(order * (order + 1) / 2, 1)?;
        self.blas(self.scalar, "trttp", &[&upper, &order, &from, &packed.as_vector()])?;
        self.blas(self.scalar, "tpttr", &[&upper, &order, &packed.as_vector(), &to])?;
        self.backend.release(packed.address);
        Ok(())
    }

    /// Between two rows, whose elements are a stride apart.
    fn copy_row(&self, from: Matrix, to: Matrix) -> Result<()> {
        self.blas(to.scalar, "copy_v2", &[&to.columns, &from, &to])
    }

    pub(crate) fn identity(&self, rows: usize, columns: usize) -> Result<Matrix> {
        let matrix = self.matrix(rows, columns)?;
        self.clear(matrix)?;
        let diagonal = diagonal_of(matrix);
        let ones = self.vector(&vec![1.0; diagonal.columns])?;
        self.copy_row(as_row(ones), diagonal).map(|()| matrix)
    }

    /// The real parts of its elements. A triangular factor's have no others.
    pub(crate) fn diagonal(&self, matrix: Matrix) -> Result<Vec<f64>> {
        let vector = self.matrix(diagonal_of(matrix).columns, 1)?;
        self.copy_row(diagonal_of(matrix), as_row(vector))?;
        let parts = 1 + usize::from(self.scalar.is_complex());
        Ok(self.read(vector)?.into_iter().step_by(parts).collect())
    }

    /// LAPACK ignores the imaginary parts on a Hermitian matrix's diagonal.
    pub(crate) fn make_diagonal_real(&self, matrix: Matrix) -> Result<()> {
        if !self.scalar.is_complex() {
            return Ok(());
        }
        let (diagonal, scalar) = (diagonal_of(matrix), self.scalar.real());
        let (address, stride) = (diagonal.address + scalar.bytes(), 2 * diagonal.stride);
        let zeros = self.vector(&vec![0.0; diagonal.columns])?;
        self.copy_row(as_row(zeros), Matrix { address, stride, scalar, ..diagonal })
    }

    /// `c` becomes op(`a`) op(`b`) plus `beta` times `c`.
    pub(crate) fn gemm(
        &self,
        [of_a, of_b]: [Transpose; 2],
        a: Matrix,
        b: Matrix,
        beta: f64,
        c: Matrix,
    ) -> Result<()> {
        let (m, n, k) = (c.rows, c.columns, if of_a == Transpose::No { a.columns } else { a.rows });
        let (alpha, beta) = (self.factor(1.0), self.factor(beta));
        self.blas(self.scalar, "gemm_v2", &[&of_a, &of_b, &m, &n, &k, &alpha, &a, &b, &beta, &c])
    }

    /// Multiplies `b` from the left by the inverse of op(`a`).
    pub(crate) fn trsm(
        &self,
        triangle: Triangle,
        transpose: Transpose,
        unit_diagonal: bool,
        a: Matrix,
        b: Matrix,
    ) -> Result<()> {
        let (side, unit) = (Side::Left, usize::from(unit_diagonal));
        let (m, n, one) = (b.rows, b.columns, self.factor(1.0));
        self.blas(
            self.scalar,
            "trsm_v2",
            &[&side, &triangle, &transpose, &unit, &m, &n, &one, &a, &b],
        )
    }

    /// Multiplies by a diagonal matrix: the rows from the left, or the columns from the right.
    pub(crate) fn scale(&self, side: Side, matrix: Matrix, diagonal: Matrix) -> Result<()> {
        let (m, n) = (matrix.rows, matrix.columns);
        self.blas(self.scalar, "dgmm", &[&side, &m, &n, &matrix, &as_row(diagonal), &matrix])
    }

    /// The Frobenius norm of a matrix without padding.
    pub(crate) fn norm(&self, matrix: Matrix) -> Result<f64> {
        let all = as_row(Matrix { rows: matrix.rows * matrix.columns, ..matrix });
        let name = ["nrm2_v2", "nrm2_v2", "cnrm2_v2", "znrm2_v2"][self.scalar as usize];
        let mut norm = 0u64;
        self.blas(self.scalar.real(), name, &[&all.columns, &all, &(&raw mut norm as usize)])?;
        Ok(self.scalar.decode(&norm.to_ne_bytes())[0])
    }
}

fn as_row(vector: Matrix) -> Matrix {
    Matrix { rows: 1, columns: vector.rows, stride: 1, ..vector }
}

fn diagonal_of(matrix: Matrix) -> Matrix {
    Matrix {
        rows: 1,
        columns: matrix.rows.min(matrix.columns),
        stride: matrix.stride + 1,
        ..matrix
    }
}
