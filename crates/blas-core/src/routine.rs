//! The routines that can be offloaded, and their arguments. The exported names, the argument
//! parser and the calls to cuBLAS all derive from this file.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, VariantArray};

/// A routine without its type letter. The level-3 BLAS come first, and LAPACK from `Getrf` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Family {
    Gemm,
    Symm,
    Hemm,
    Syrk,
    Herk,
    Syr2k,
    Her2k,
    Trmm,
    Trsm,
    Getrf,
    Getrs,
    Gesv,
    Potrf,
    Potri,
    Gecon,
}

/// The type letter: single, double, complex or double complex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, VariantArray)]
pub enum Scalar {
    S,
    D,
    C,
    Z,
}

/// An argument. `C` is always the result, with `M` rows and `N` columns, whatever BLAS calls it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount)]
pub enum Param {
    Side,
    Uplo,
    TransA,
    TransB,
    Diag,
    M,
    N,
    K,
    Alpha,
    Beta,
    A,
    Lda,
    B,
    Ldb,
    C,
    Ldc,
    Pivots,
    /// gecon's choice of norm, its result and its workspaces. The matrix's norm is its `Alpha`.
    Norm,
    Condition,
    Work,
    Info,
}

pub const ROUTINES: usize = 42;

impl Family {
    /// In Fortran's order.
    pub fn params(self) -> &'static [Param] {
        use Param::*;
        match self {
            Self::Gemm => &[TransA, TransB, M, N, K, Alpha, A, Lda, B, Ldb, Beta, C, Ldc],
            Self::Symm | Self::Hemm => &[Side, Uplo, M, N, Alpha, A, Lda, B, Ldb, Beta, C, Ldc],
            Self::Syrk | Self::Herk => &[Uplo, TransA, N, K, Alpha, A, Lda, Beta, C, Ldc],
            Self::Syr2k | Self::Her2k => &[Uplo, TransA, N, K, Alpha, A, Lda, B, Ldb, Beta, C, Ldc],
            Self::Trmm | Self::Trsm => &[Side, Uplo, TransA, Diag, M, N, Alpha, A, Lda, C, Ldc],
            Self::Getrf => &[M, N, C, Ldc, Pivots, Info],
            Self::Getrs => &[TransA, M, N, A, Lda, Pivots, C, Ldc, Info],
            Self::Gesv => &[M, N, A, Lda, Pivots, C, Ldc, Info],
            Self::Potrf | Self::Potri => &[Uplo, N, C, Ldc, Info],
            Self::Gecon => &[Norm, N, A, Lda, Alpha, Condition, Work, Work, Info],
        }
    }

    /// Hermitian routines exist only for complex types, and LAPACK is offloaded only for real ones.
    fn supports(self, scalar: Scalar) -> bool {
        if scalar.is_complex() { !self.is_lapack() } else { !self.is_hermitian() }
    }

    pub fn is_lapack(self) -> bool {
        self as usize >= Self::Getrf as usize
    }

    pub fn is_hermitian(self) -> bool {
        matches!(self, Self::Hemm | Self::Herk | Self::Her2k)
    }

    /// Whether the result is one triangle of a sum of outer products.
    pub fn is_rank_update(self) -> bool {
        matches!(self, Self::Syrk | Self::Herk | Self::Syr2k | Self::Her2k)
    }

    /// A square A, or its inverse, is applied to a matrix from the left or the right.
    pub fn is_sided(self) -> bool {
        matches!(self, Self::Symm | Self::Hemm | Self::Trmm | Self::Trsm | Self::Getrs | Self::Gesv)
    }

    /// Whether it overwrites an input that it still needs, so that a failed call cannot be rerun.
    pub fn works_in_place(self) -> bool {
        self.is_lapack() || matches!(self, Self::Trmm | Self::Trsm)
    }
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routine {
    pub family: Family,
    pub scalar: Scalar,
}

impl Routine {
    pub fn all() -> impl Iterator<Item = Self> {
        Family::VARIANTS.iter().flat_map(|&family| {
            let scalars = Scalar::VARIANTS.iter().filter(move |scalar| family.supports(**scalar));
            scalars.map(move |&scalar| Self { family, scalar })
        })
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|routine| routine.to_string().eq_ignore_ascii_case(name))
    }

    /// Its position in `all`.
    pub fn index(self) -> usize {
        Self::all().take_while(|routine| *routine != self).count()
    }

    /// Whether `param`, which is `Alpha` or `Beta`, is passed as a real number.
    pub fn takes_real(self, param: Param) -> bool {
        !self.scalar.is_complex()
            || self.family == Family::Herk
            || self.family == Family::Her2k && param == Param::Beta
    }
}

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.scalar.letter(), self.family)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn there_are_thirty_level_3_routines_and_twelve_of_lapack() {
        assert_eq!(Routine::all().count(), ROUTINES);
        assert_eq!(Routine::all().filter(|routine| !routine.family.is_lapack()).count(), 30);
        assert_eq!(Routine::named("DGEMM").map(Routine::index), Some(1));
        assert_eq!(Routine::named("dhemm"), None);
    }
}
