//! The calling thread's floating-point environment, which the GPU neither obeys nor changes.

use std::cmp::Ordering;
use std::hint::black_box;

use gpuwhy_blas_core::Scalar;

/// Interval arithmetic sets another rounding mode.
pub(crate) fn rounds_to_nearest() -> bool {
    let [one, tiny] = black_box([1.0, f64::EPSILON / 8.0]);
    black_box(one + tiny) == 1.0 && black_box(one - tiny) == 1.0
}

/// The worst kind of number in some matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Worst {
    Finite,
    Infinite,
    Nan,
}

impl Worst {
    pub(crate) fn of(magnitude: u32, scalar: Scalar) -> Self {
        match magnitude.cmp(&scalar.magnitude(f64::INFINITY)) {
            Ordering::Less => Self::Finite,
            Ordering::Equal => Self::Infinite,
            Ordering::Greater => Self::Nan,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Ranges {
    pub(crate) inputs: Worst,
    pub(crate) outputs: Worst,
}

impl Ranges {
    pub(crate) fn is_finite(self) -> bool {
        self.outputs == Worst::Finite
    }
}

/// Raises the flags that the CPU would have, from which NumPy makes its warnings. An infinity or a
/// NaN that merely passes through raises none.
pub(crate) fn raise(Ranges { inputs, outputs }: Ranges) {
    if inputs == Worst::Finite && outputs != Worst::Finite {
        black_box(black_box(f64::MAX) * 2.0);
    }
    if inputs != Worst::Nan && outputs == Worst::Nan {
        black_box(black_box(f64::INFINITY) * 0.0);
    }
}
