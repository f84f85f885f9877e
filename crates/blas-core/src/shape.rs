//! The calls at which each routine is calibrated, and which of them a call resembles.

use crate::{Call, Routine, Shape};

/// How much shorter the short dimension is, and how much longer the long one.
const SHORT: usize = 8;
const LONG: usize = 16;

impl Shape {
    /// A call of this shape with about the work of a square one of `size`.
    pub fn call(self, routine: Routine, size: usize) -> Call {
        let (wide, half) = (2 * size, size.div_ceil(2));
        let (short, long) = ((wide / SHORT).max(1), half * LONG);
        let dimensions = match self {
            Self::Square => [size; 3],
            Self::Flat => [wide, wide, short],
            Self::Thin => [wide, short, wide],
            Self::Deep => [half, half, long],
            Self::Tall => [long, half, half],
        };
        Call::plain(routine, (routine.description().test_dimensions)(dimensions))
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
        *call.routine.description().shapes.iter().find(fits).unwrap_or(&Self::Square)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_measured_call_has_the_shape_that_it_was_made_for() {
        for routine in Routine::all() {
            for shape in routine.description().shapes {
                assert_eq!(Shape::of(&shape.call(routine, 192)), *shape, "{routine}");
            }
        }
    }
}
