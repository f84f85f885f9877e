//! One BLAS or LAPACK call in column-major terms: its flags and sizes, but not its addresses.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Routine;

/// A call's matrices and vectors, as indices. In the BLAS, `C` is the result.
pub const A: usize = 0;
pub const B: usize = 1;
pub const C: usize = 2;
pub const OPERANDS: usize = 6;

/// The variants of `Side`, `Triangle` and `Transpose` have cuBLAS's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    Left,
    Right,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Triangle {
    Lower,
    Upper,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transpose {
    No,
    Yes,
    Conjugate,
}

/// Which eigenvectors or singular vectors are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Job {
    None,
    /// One for each value.
    Thin,
    /// The same, in place of the input.
    Overwrite,
    /// A whole orthogonal matrix.
    Full,
}

impl Job {
    pub fn of(letter: u8) -> Self {
        match letter {
            b'S' | b'V' => Self::Thin,
            b'O' => Self::Overwrite,
            b'A' => Self::Full,
            _ => Self::None,
        }
    }
}

/// Which eigenvalues are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Selection {
    All,
    /// Above the first bound, up to and including the second.
    Values(f64, f64),
    /// Counted from zero in ascending order, without the second.
    Indices(usize, usize),
}

/// The part of a matrix that a call uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub rows: usize,
    pub columns: usize,
    pub triangle: Option<Triangle>,
}

impl Extent {
    pub fn full(rows: usize, columns: usize) -> Self {
        Self { rows, columns, triangle: None }
    }

    pub fn elements(self) -> f64 {
        self.rows as f64 * self.columns as f64 * if self.triangle.is_some() { 0.5 } else { 1.0 }
    }

    /// Narrows `rows` to those that the triangle has in at least one of `columns`.
    pub fn clip(self, rows: Range<usize>, columns: Range<usize>) -> Range<usize> {
        match self.triangle {
            None => rows,
            Some(Triangle::Lower) => rows.start.max(columns.start).min(rows.end)..rows.end,
            Some(Triangle::Upper) => rows.start..rows.end.min(columns.end).max(rows.start),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub routine: Routine,
    pub side: Side,
    pub triangle: Triangle,
    pub transpose: [Transpose; 2],
    pub unit_diagonal: bool,
    pub jobs: [Job; 2],
    pub selection: Selection,
    pub m: usize,
    pub n: usize,
    /// The inner dimension; for a square A, its order; for least squares, the right-hand sides.
    pub k: usize,
    /// Real and imaginary parts. A LAPACK routine's norm or tolerance is its `alpha`.
    pub alpha: [f64; 2],
    pub beta: [f64; 2],
}

impl Call {
    pub const ONE: [f64; 2] = [1.0, 0.0];
    pub const ZERO: [f64; 2] = [0.0, 0.0];

    pub fn dimensions(&self) -> [usize; 3] {
        [self.m, self.n, self.k]
    }

    pub(crate) fn sorted_dimensions(&self) -> [usize; 3] {
        let mut dimensions = self.dimensions();
        dimensions.sort_unstable();
        dimensions
    }

    pub(crate) fn real_dimensions(&self) -> [f64; 3] {
        self.dimensions().map(|dimension| dimension as f64)
    }

    /// The order of a square matrix that is applied from `side`.
    pub fn order(&self) -> usize {
        if self.side == Side::Left { self.m } else { self.n }
    }

    /// The triangle that the call names, of a matrix of that order.
    pub(crate) fn triangle_of(&self, order: usize) -> Extent {
        Extent { triangle: Some(self.triangle), ..Extent::full(order, order) }
    }

    /// BLAS writes op(X) for X or its transpose. Given the sizes of op(X), returns those of X.
    pub(crate) fn before_transpose(&self, matrix: usize, rows: usize, columns: usize) -> Extent {
        match self.transpose[matrix] {
            Transpose::No => Extent::full(rows, columns),
            _ => Extent::full(columns, rows),
        }
    }
}
