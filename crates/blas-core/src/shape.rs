//! The matrix proportions at which each routine is calibrated.

use strum::{Display, EnumString, VariantArray};

use crate::{Call, Family, Routine};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "lowercase")]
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
    pub fn all_of(family: Family) -> &'static [Self] {
        match family {
            Family::Gemm => Self::VARIANTS,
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
        let (longer, shorter, inner) = (call.m.max(call.n), call.m.min(call.n), call.k);
        let fits = |shape: &&Self| match shape {
            Self::Square => false,
            Self::Flat => inner <= shorter / SHORT,
            Self::Thin => shorter <= longer.min(inner) / SHORT,
            Self::Deep => longer <= inner / LONG,
            Self::Tall => shorter.max(inner) <= longer / LONG,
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
