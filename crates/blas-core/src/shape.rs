//! The proportions at which each routine is measured.

use crate::{Call, Family, Routine};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Square,
    /// A short inner dimension: a low-rank update.
    Flat,
    /// A result with few columns, or few right-hand sides.
    Thin,
    /// A long inner dimension: the cross product of a table with many rows.
    Deep,
    /// A long result.
    Tall,
}

/// How much shorter the short dimension is, and how much longer the long one.
const SHORT: usize = 8;
const LONG: usize = 16;

impl Shape {
    pub const ALL: [Self; 5] = [Self::Square, Self::Flat, Self::Thin, Self::Deep, Self::Tall];

    pub fn name(self) -> &'static str {
        ["square", "flat", "thin", "deep", "tall"][self as usize]
    }

    pub fn all_of(family: Family) -> &'static [Self] {
        match family {
            Family::Gemm => &Self::ALL,
            Family::Getrf => &[Self::Square, Self::Tall],
            _ if family.is_rank_update() => &[Self::Square, Self::Flat, Self::Deep],
            _ if family.is_sided() => &[Self::Square, Self::Thin, Self::Tall],
            _ => &[Self::Square],
        }
    }

    /// A call of this shape with about the work of a square one of `size`.
    pub fn call(self, routine: Routine, size: usize) -> Call {
        let (wide, half) = (2 * size, size.div_ceil(2));
        let (short, long) = ((wide / SHORT).max(1), half * LONG);
        let dimensions = match self {
            Self::Square => [size; 3],
            Self::Flat => [wide, wide, short],
            Self::Thin => [wide, short, wide],
            Self::Deep => [half, half, long],
            Self::Tall if routine.family.is_sided() => [half, long, half],
            Self::Tall => [long, half, half],
        };
        Call::plain(routine, dimensions)
    }

    /// A call counts as square unless it is at least as skinny as one of the others. A CPU is no
    /// faster on skinnier matrices, so its time is not overestimated.
    pub fn of(call: &Call) -> Self {
        let (most, least, inner) = (call.m.max(call.n), call.m.min(call.n), call.k);
        let fits = |shape: &&Self| match shape {
            Self::Square => false,
            Self::Flat => inner <= least / SHORT,
            Self::Thin => least <= most.min(inner) / SHORT,
            Self::Deep => most <= inner / LONG,
            Self::Tall => least.max(inner) <= most / LONG,
        };
        *Self::all_of(call.routine.family).iter().find(fits).unwrap_or(&Self::Square)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_measured_call_has_the_shape_that_it_was_made_for() {
        for routine in Routine::all() {
            for shape in Shape::all_of(routine.family) {
                assert_eq!(Shape::of(&shape.call(routine, 192)), *shape, "{routine}");
            }
        }
    }
}
