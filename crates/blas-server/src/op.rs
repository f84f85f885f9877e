//! A call on parts of matrices, and the identities that split it into smaller ones.

use std::ops::Range;

use gpuwhy_blas_core::board::Block;
use gpuwhy_blas_core::{A, B, C, Call, Family, Routine, Side, Transpose, Triangle};

pub(crate) type Span = Range<usize>;

/// Where a submatrix starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub matrix: usize,
    pub row: usize,
    pub column: usize,
}

impl View {
    pub(crate) fn at(self, row: usize, column: usize) -> Self {
        Self { row: self.row + row, column: self.column + column, ..self }
    }

    /// The same, counted in the matrix as `transpose` shows it.
    fn turned_at(self, transpose: Transpose, row: usize, column: usize) -> Self {
        if transpose == Transpose::No { self.at(row, column) } else { self.at(column, row) }
    }

    pub(crate) fn block(self, rows: &Span, columns: &Span) -> Block {
        let shift = |span: &Span, by: usize| span.start + by..span.end + by;
        let (rows, columns) = (shift(rows, self.row), shift(columns, self.column));
        Block { matrix: self.matrix, rows, columns }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Op {
    pub call: Call,
    pub views: [View; 3],
}

/// `0..length` in pieces of `width`.
pub(crate) fn spans(length: usize, width: usize) -> impl Iterator<Item = Span> {
    spans_of(0..length, width)
}

pub(crate) fn spans_of(whole: Span, width: usize) -> impl Iterator<Item = Span> {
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

    pub(crate) fn as_family(self, family: Family) -> Self {
        Self {
            call: Call { routine: Routine { family, ..self.call.routine }, ..self.call },
            ..self
        }
    }

    pub(crate) fn scaled(self, alpha: [f64; 2], beta: [f64; 2]) -> Self {
        Self { call: Call { alpha, beta, ..self.call }, ..self }
    }

    /// It adds to what an earlier piece has left in the result.
    pub(crate) fn adding(self) -> Self {
        self.scaled(self.call.alpha, Call::ONE)
    }

    fn resized(self, dimensions: [&Span; 3], views: [View; 3]) -> Self {
        Self { call: self.call.sized(dimensions.map(Span::len)), views }
    }

    /// The gemm of the same type and factors, for other views.
    fn product(self, transpose: [Transpose; 2], dimensions: [&Span; 3], views: [View; 3]) -> Self {
        let gemm = Self { call: Call { transpose, ..self.call }, ..self }.as_family(Family::Gemm);
        gemm.resized(dimensions, views)
    }

    fn mirror(&self) -> Transpose {
        if self.call.routine.family.is_hermitian() { Transpose::Conjugate } else { Transpose::Yes }
    }

    pub(crate) fn is_stored(&self, rows: &Span, columns: &Span) -> bool {
        rows == columns || (rows.start < columns.start) == (self.call.triangle == Triangle::Upper)
    }

    /// For a gemm or a rank update: what `inner` contributes to one block of the result. A block of
    /// a rank update is on the diagonal or wholly in the stored triangle.
    pub(crate) fn part(self, rows: &Span, columns: &Span, inner: &Span) -> Vec<Self> {
        let this = if inner.start == 0 { self } else { self.adding() };
        let ([a, b, c], [turn, turn_b]) = (self.views, self.call.transpose);
        let (dimensions, c) = ([rows, columns, inner], c.at(rows.start, columns.start));
        let panel = |of: View, span: &Span| of.turned_at(turn, span.start, inner.start);
        let family = self.call.routine.family;
        if family == Family::Gemm {
            let b = b.turned_at(turn_b, inner.start, columns.start);
            return vec![this.resized(dimensions, [panel(a, rows), b, c])];
        }
        if rows == columns {
            return vec![this.resized(dimensions, [panel(a, rows), panel(b, rows), c])];
        }
        let transpose = [turn, if turn == Transpose::No { self.mirror() } else { Transpose::No }];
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

    /// For a sided routine: the number of columns, or rows, that A treats each by itself.
    pub(crate) fn breadth(&self) -> usize {
        if self.call.side == Side::Left { self.call.n } else { self.call.m }
    }

    /// For a sided routine: what the `source` part of `panel` contributes to its `target` part.
    /// `None` where a triangular A has zeros.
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
        let (turn, other) =
            match (self.call.routine.family.works_in_place(), self.call.transpose[A]) {
                (true, Transpose::No) if !self.is_stored(rows, columns) => return None,
                (true, Transpose::Yes | Transpose::Conjugate) if self.is_stored(rows, columns) => {
                    return None;
                }
                (true, turn) => (turn, c),
                (false, _) if self.is_stored(rows, columns) => (Transpose::No, b),
                (false, _) => (self.mirror(), b),
            };
        let (a, other) = (a.turned_at(turn, rows.start, columns.start), inside(other, source));
        Some(match is_left {
            true => {
                self.product([turn, Transpose::No], [m, n, source], [a, other, inside(c, target)])
            }
            false => {
                self.product([Transpose::No, turn], [m, n, source], [other, a, inside(c, target)])
            }
        })
    }
}
