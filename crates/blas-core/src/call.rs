//! One BLAS or LAPACK call in column-major terms: its flags and sizes, but not its addresses.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Family, Routine};

/// A call's matrices, as indices. `C` is the result.
pub const A: usize = 0;
pub const B: usize = 1;
pub const C: usize = 2;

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

/// The part of a matrix that a call uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub rows: usize,
    pub columns: usize,
    pub triangle: Option<Triangle>,
}

impl Extent {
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
    pub m: usize,
    pub n: usize,
    /// The inner dimension; for a square A, its order.
    pub k: usize,
    /// Real and imaginary parts.
    pub alpha: [f64; 2],
    pub beta: [f64; 2],
}

impl Call {
    pub const ONE: [f64; 2] = [1.0, 0.0];
    pub const ZERO: [f64; 2] = [0.0, 0.0];

    /// A call with the most common flags: left, upper, not transposed, alpha 1 and beta 0.
    #[inline]
    pub fn plain(routine: Routine, dimensions: [usize; 3]) -> Self {
        let call = Self {
            routine,
            side: Side::Left,
            triangle: Triangle::Upper,
            transpose: [Transpose::No; 2],
            unit_diagonal: false,
            m: 0,
            n: 0,
            k: 0,
            alpha: Self::ONE,
            beta: Self::ZERO,
        };
        call.sized(dimensions)
    }

    /// Sets m, n and k. Those that the routine has no argument for are derived from the others.
    #[inline]
    pub fn sized(self, [m, n, k]: [usize; 3]) -> Self {
        let (m, k) = match self.routine.family {
            Family::Gemm => (m, k),
            Family::Getrf => (m, m.min(n)),
            Family::Potrf | Family::Potri | Family::Gecon => (n, n),
            family if family.is_rank_update() => (n, k),
            _ => (m, if self.side == Side::Left { m } else { n }),
        };
        Self { m, n, k, ..self }
    }

    pub fn dimensions(&self) -> [usize; 3] {
        [self.m, self.n, self.k]
    }

    /// For A, B and C; `None` for a matrix that the routine does not have.
    #[inline]
    pub fn extents(&self) -> [Option<Extent>; 3] {
        let Self { m, n, k, .. } = *self;
        let full = |rows, columns| Some(Extent { rows, columns, triangle: None });
        let triangle =
            |order| Some(Extent { rows: order, columns: order, triangle: Some(self.triangle) });
        // BLAS writes op(X) for X or its transpose. The sizes given are those of op(X).
        let op = |which: usize, rows, columns| match self.transpose[which] {
            Transpose::No => full(rows, columns),
            _ => full(columns, rows),
        };
        match self.routine.family {
            Family::Gemm => [op(A, m, k), op(B, k, n), full(m, n)],
            Family::Symm | Family::Hemm => [triangle(k), full(m, n), full(m, n)],
            Family::Syrk | Family::Herk => [op(A, n, k), None, triangle(n)],
            Family::Syr2k | Family::Her2k => [op(A, n, k), op(A, n, k), triangle(n)],
            Family::Trmm | Family::Trsm => [triangle(k), None, full(m, n)],
            Family::Getrs | Family::Gesv => [full(m, m), None, full(m, n)],
            Family::Gecon => [full(n, n), None, None],
            Family::Getrf => [None, None, full(m, n)],
            Family::Potrf | Family::Potri => [None, None, triangle(n)],
        }
    }

    pub fn reads(&self, matrix: usize) -> bool {
        matrix != C || self.routine.family.works_in_place() || self.beta != Self::ZERO
    }

    pub fn writes(&self, matrix: usize) -> bool {
        matrix == C || matrix == A && self.routine.family == Family::Gesv
    }

    /// m × n × k: a measure of the work that is cheap enough to compute for every call.
    #[inline]
    pub fn volume(&self) -> u64 {
        let n = if self.routine.family == Family::Gesv { self.n.max(self.m) } else { self.n };
        (self.m as u64).saturating_mul(n as u64).saturating_mul(self.k as u64)
    }

    pub fn flops(&self) -> f64 {
        let [m, n, k] = self.dimensions().map(|dimension| dimension as f64);
        let real = match self.routine.family {
            Family::Syrk | Family::Herk | Family::Trmm | Family::Trsm => m * n * k,
            Family::Getrf => k * k * (m.max(n) - k / 3.0),
            Family::Gesv => 2.0 * m * m * (n + m / 3.0),
            // About five solves with both triangles.
            Family::Gecon => 10.0 * n * n,
            Family::Potrf => n * n * n / 3.0,
            Family::Potri => 2.0 * n * n * n / 3.0,
            _ if self.routine.family.is_rank_update() => 2.0 * n * n * k,
            _ => 2.0 * m * n * k,
        };
        if self.routine.scalar.is_complex() { 4.0 * real } else { real }
    }

    /// Uploaded plus downloaded.
    pub fn bytes_moved(&self) -> f64 {
        self.bytes(|matrix| self.reads(matrix)) + self.bytes(|matrix| self.writes(matrix))
    }

    pub fn bytes(&self, is_counted: impl Fn(usize) -> bool) -> f64 {
        let counted =
            [A, B, C].into_iter().filter(|i| is_counted(*i)).flat_map(|i| self.extents()[i]);
        let elements = |Extent { rows, columns, triangle }| {
            rows as f64 * columns as f64 * if triangle.is_some() { 0.5 } else { 1.0 }
        };
        counted.map(elements).sum::<f64>() * self.routine.scalar.bytes() as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_result_is_uploaded_only_if_the_call_reads_it() {
        let call = |name| Call::plain(Routine::named(name).unwrap(), [2, 3, 5]);
        assert_eq!(call("dgemm").bytes_moved(), 8.0 * (10.0 + 15.0 + 6.0));
        assert_eq!(Call { beta: Call::ONE, ..call("dgemm") }.bytes_moved(), 8.0 * 37.0);
        assert_eq!(call("strsm").bytes_moved(), 4.0 * (2.0 + 6.0 + 6.0));
    }
}
