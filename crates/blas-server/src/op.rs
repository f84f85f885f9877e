//! A call on submatrices, and the block identities by which `tiling` and `schedule` split it.

use std::ops::Range;

use gpuwhy_blas_core::queue::Block;
use gpuwhy_blas_core::{A, B, C, Call, Family, Side, Transpose, Triangle};

pub(crate) type Span = Range<usize>;

/// Where a submatrix starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub(crate) matrix: usize,
    pub(crate) row: usize,
    pub(crate) column: usize,
}

impl View {
    pub(crate) fn at(self, row: usize, column: usize) -> Self {
        Self { row: self.row + row, column: self.column + column, ..self }
    }

    /// As `at`, for a position in op(X), the matrix after `transpose`.
    fn transposed_at(self, transpose: Transpose, row: usize, column: usize) -> Self {
        if transpose == Transpose::No { self.at(row, column) } else { self.at(column, row) }
    }

    pub(crate) fn block(self, rows: &Span, columns: &Span) -> Block {
        let shift = |span: &Span, by: usize| span.start + by..span.end + by;
        let (rows, columns) = (shift(rows, self.row), shift(columns, self.column));
        Block { matrix: self.matrix, rows, columns }
    }
}

/// `views` is indexed by role: what the call takes as its A, B and C. A view may lie in another of
/// the original matrices, as when a trsm is split into gemms that read its result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Op {
    pub(crate) call: Call,
    pub(crate) views: [View; 3],
}

/// `whole` in pieces of `width`.
pub(crate) fn spans(whole: Span, width: usize) -> impl Iterator<Item = Span> {
    let end = whole.end;
    whole.step_by(width).map(move |start| start..end.min(start.saturating_add(width)))
}

impl Op {
    pub(crate) fn whole(call: Call) -> Self {
        Self { call, views: [A, B, C].map(|matrix| View { matrix, row: 0, column: 0 }) }
    }

    pub(crate) fn block(&self, role: usize) -> Option<Block> {
        let extent = self.call.extents()[role]?;
        Some(self.views[role].block(&(0..extent.rows), &(0..extent.columns)))
    }

    /// Where a block of this op lies in the program's matrices. LAPACK's calls are never split, so
    /// their further operands need no view.
    pub(crate) fn in_program(&self, block: &Block) -> Block {
        let view = self.views.get(block.matrix);
        view.map_or(block.clone(), |view| view.block(&block.rows, &block.columns))
    }

    fn with_family(mut self, family: Family) -> Self {
        self.call.routine.family = family;
        self
    }

    pub(crate) fn scaled(self, alpha: [f64; 2], beta: [f64; 2]) -> Self {
        Self { call: Call { alpha, beta, ..self.call }, ..self }
    }

    /// With beta = 1, to add to a partial result.
    pub(crate) fn adding(self) -> Self {
        self.scaled(self.call.alpha, Call::ONE)
    }

    fn resized(self, dimensions: [&Span; 3], views: [View; 3]) -> Self {
        Self { call: self.call.sized(dimensions.map(Span::len)), views }
    }

    /// A gemm with the same type, alpha and beta.
    fn product(self, transpose: [Transpose; 2], dimensions: [&Span; 3], views: [View; 3]) -> Self {
        let gemm = Self { call: Call { transpose, ..self.call }, ..self }.with_family(Family::Gemm);
        gemm.resized(dimensions, views)
    }

    /// What turns the stored triangle into the other one.
    fn mirror(&self) -> Transpose {
        if self.call.routine.family.is_hermitian() { Transpose::Conjugate } else { Transpose::Yes }
    }

    /// Whether the block is on the diagonal or in the stored triangle.
    pub(crate) fn is_stored(&self, rows: &Span, columns: &Span) -> bool {
        rows == columns || (rows.start < columns.start) == (self.call.triangle == Triangle::Upper)
    }

    /// For a gemm or a rank update: what `inner` contributes to one block of the result. A block of
    /// a rank update is on the diagonal or wholly in the stored triangle.
    pub(crate) fn part(self, rows: &Span, columns: &Span, inner: &Span) -> Vec<Self> {
        let this = if inner.start == 0 { self } else { self.adding() };
        let ([a, b, c], [trans, trans_b]) = (self.views, self.call.transpose);
        let (dimensions, c) = ([rows, columns, inner], c.at(rows.start, columns.start));
        let panel = |of: View, span: &Span| of.transposed_at(trans, span.start, inner.start);
        let family = self.call.routine.family;
        if family == Family::Gemm {
            let b = b.transposed_at(trans_b, inner.start, columns.start);
            return vec![this.resized(dimensions, [panel(a, rows), b, c])];
        }
        if rows == columns {
            return vec![this.resized(dimensions, [panel(a, rows), panel(b, rows), c])];
        }
        let transpose = [trans, if trans == Transpose::No { self.mirror() } else { Transpose::No }];
        let outer = |op: Self, left, right| {
            op.product(transpose, dimensions, [panel(left, rows), panel(right, columns), c])
        };
        let [real, imaginary] = self.call.alpha;
        let second = |alpha| outer(this.scaled(alpha, Call::ONE), b, a);
        match family {
            Family::Syr2k => vec![outer(this, a, b), second([real, imaginary])],
            Family::Her2k => vec![outer(this, a, b), second([real, -imaginary])],
            _ => vec![outer(this, a, a)],
        }
    }

    /// How many independent columns (or rows, if A is on the right) a sided routine's result has.
    pub(crate) fn vectors(&self) -> usize {
        if self.call.side == Side::Left { self.call.n } else { self.call.m }
    }

    /// For a sided routine: the call that applies one block of A to a `panel` of those vectors,
    /// from their `source` range to their `target` range. `None` if a triangular A is zero there.
    pub(crate) fn sided_part(self, target: &Span, source: &Span, panel: &Span) -> Option<Self> {
        let [a, b, c] = self.views;
        let is_left = self.call.side == Side::Left;
        let in_order = |along, across| if is_left { (along, across) } else { (across, along) };
        let inside = |of: View, along| {
            let (rows, columns): (&Span, &Span) = in_order(along, panel);
            of.at(rows.start, columns.start)
        };
        let (m, n) = in_order(target, panel);
        if target == source {
            let views = [a.at(target.start, target.start), inside(b, source), inside(c, target)];
            return Some(self.resized([m, n, source], views));
        }
        let (rows, columns) = in_order(target, source);
        let (is_stored, trans_a) = (self.is_stored(rows, columns), self.call.transpose[A]);
        let (trans, other) = match self.call.routine.family.works_in_place() {
            true if is_stored != (trans_a == Transpose::No) => return None,
            true => (trans_a, c),
            false if is_stored => (Transpose::No, b),
            false => (self.mirror(), b),
        };
        let (a, other) = (a.transposed_at(trans, rows.start, columns.start), inside(other, source));
        let (sizes, result) = ([m, n, source], inside(c, target));
        Some(match is_left {
            true => self.product([trans, Transpose::No], sizes, [a, other, result]),
            false => self.product([Transpose::No, trans], sizes, [other, a, result]),
        })
    }
}
