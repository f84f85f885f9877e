//! One call, in column-major terms and without its addresses.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Family, Routine};

/// A call's matrices, as indices. `C` is the result.
pub const A: usize = 0;
pub const B: usize = 1;
pub const C: usize = 2;

/// These three are numbered as cuBLAS numbers them.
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
    pub fn elements(self) -> f64 {
        let share = if self.triangle.is_some() { 0.5 } else { 1.0 };
        self.rows as f64 * self.columns as f64 * share
    }

    /// Those of `rows` that are used in one of `columns`.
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

    /// With the commonest flags.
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

    /// The dimensions that a routine does not take follow from those that it does.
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

    #[inline]
    pub fn extents(&self) -> [Option<Extent>; 3] {
        let Self { m, n, k, .. } = *self;
        let full = |rows, columns| Some(Extent { rows, columns, triangle: None });
        let half =
            |order| Some(Extent { rows: order, columns: order, triangle: Some(self.triangle) });
        let turned = |which: usize, rows, columns| match self.transpose[which] {
            Transpose::No => full(rows, columns),
            _ => full(columns, rows),
        };
        match self.routine.family {
            Family::Gemm => [turned(A, m, k), turned(B, k, n), full(m, n)],
            Family::Symm | Family::Hemm => [half(k), full(m, n), full(m, n)],
            Family::Syrk | Family::Herk => [turned(A, n, k), None, half(n)],
            Family::Syr2k | Family::Her2k => [turned(A, n, k), turned(A, n, k), half(n)],
            Family::Trmm | Family::Trsm => [half(k), None, full(m, n)],
            Family::Getrs | Family::Gesv => [full(m, m), None, full(m, n)],
            Family::Gecon => [full(n, n), None, None],
            Family::Getrf => [None, None, full(m, n)],
            Family::Potrf | Family::Potri => [None, None, half(n)],
        }
    }

    pub fn reads(&self, matrix: usize) -> bool {
        matrix != C || self.routine.family.works_in_place() || self.beta != Self::ZERO
    }

    pub fn writes(&self, matrix: usize) -> bool {
        matrix == C || matrix == A && self.routine.family == Family::Gesv
    }

    /// A quick measure of its work: the cube of a square problem's size.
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
            // About five solutions with both triangles.
            Family::Gecon => 10.0 * n * n,
            Family::Potrf => n * n * n / 3.0,
            Family::Potri => 2.0 * n * n * n / 3.0,
            _ if self.routine.family.is_rank_update() => 2.0 * n * n * k,
            _ => 2.0 * m * n * k,
        };
        if self.routine.scalar.is_complex() { 4.0 * real } else { real }
    }

    /// What crosses the link, both ways together.
    pub fn bytes_moved(&self) -> f64 {
        self.bytes(|matrix| self.reads(matrix)) + self.bytes(|matrix| self.writes(matrix))
    }

    pub fn bytes(&self, is_counted: impl Fn(usize) -> bool) -> f64 {
        let counted = self.extents().into_iter().enumerate().filter(|(at, _)| is_counted(*at));
        let elements: f64 = counted.filter_map(|(_, extent)| extent).map(Extent::elements).sum();
        elements * self.routine.scalar.bytes() as f64
    }
}
