//! The four types of number that BLAS and LAPACK compute with.

use serde::{Deserialize, Serialize};
use strum::VariantArray;

/// The type letter: single, double, complex or double complex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, VariantArray)]
pub enum Scalar {
    S,
    D,
    C,
    Z,
}

impl Scalar {
    pub fn letter(self) -> char {
        ['s', 'd', 'c', 'z'][self as usize]
    }

    pub fn bytes(self) -> usize {
        [4, 8, 8, 16][self as usize]
    }

    pub fn is_complex(self) -> bool {
        matches!(self, Self::C | Self::Z)
    }

    pub fn is_double(self) -> bool {
        matches!(self, Self::D | Self::Z)
    }

    /// Real numbers as bytes, in this type's precision.
    pub fn encode(self, values: impl IntoIterator<Item = f64>) -> Vec<u8> {
        match self.is_double() {
            true => values.into_iter().flat_map(f64::to_ne_bytes).collect(),
            false => values.into_iter().flat_map(|value| (value as f32).to_ne_bytes()).collect(),
        }
    }

    pub fn decode(self, bytes: &[u8]) -> Vec<f64> {
        match self.is_double() {
            true => bytes.as_chunks().0.iter().map(|b| f64::from_ne_bytes(*b)).collect(),
            false => bytes.as_chunks().0.iter().map(|b| f32::from_ne_bytes(*b).into()).collect(),
        }
    }

    /// The type of the real and imaginary parts.
    pub fn real(self) -> Self {
        if self.is_double() { Self::D } else { Self::S }
    }

    /// Real numbers as elements of this type.
    pub fn elements(self, values: impl IntoIterator<Item = f64>) -> Vec<u8> {
        let parts = 1 + usize::from(self.is_complex());
        self.encode(values.into_iter().flat_map(|value| [value, 0.0].into_iter().take(parts)))
    }

    pub fn epsilon(self) -> f64 {
        if self.is_double() { f64::EPSILON } else { f32::EPSILON.into() }
    }

    /// A number's upper 32 bits without the sign. They order numbers by size, then infinity, then
    /// NaN, so one integer maximum says all that matters about a matrix's range.
    pub fn magnitude(self, value: f64) -> u32 {
        match self.is_double() {
            true => (value.abs().to_bits() >> 32) as u32,
            false => (value.abs() as f32).to_bits(),
        }
    }
}
