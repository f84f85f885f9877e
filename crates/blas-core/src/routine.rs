//! The one table of routines. Exported names, argument parsing and cuBLAS's calls derive from it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// LAPACK's come last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scalar {
    S,
    D,
    C,
    Z,
}

/// `C` is always the result, with `M` rows and `N` columns, whatever the routine's manual calls it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

impl Param {
    pub const COUNT: usize = Self::Info as usize + 1;
}

type Row = (Family, &'static str, &'static [Scalar], &'static [Param]);

/// In the order of `Family`, each with its arguments in Fortran's order.
const TABLE: [Row; 15] = {
    use Param::*;
    const ALL: &[Scalar] = &[Scalar::S, Scalar::D, Scalar::C, Scalar::Z];
    const REAL: &[Scalar] = &[Scalar::S, Scalar::D];
    const COMPLEX: &[Scalar] = &[Scalar::C, Scalar::Z];
    const GENERAL: &[Param] = &[TransA, TransB, M, N, K, Alpha, A, Lda, B, Ldb, Beta, C, Ldc];
    const SYMMETRIC: &[Param] = &[Side, Uplo, M, N, Alpha, A, Lda, B, Ldb, Beta, C, Ldc];
    const RANK_K: &[Param] = &[Uplo, TransA, N, K, Alpha, A, Lda, Beta, C, Ldc];
    const RANK_2K: &[Param] = &[Uplo, TransA, N, K, Alpha, A, Lda, B, Ldb, Beta, C, Ldc];
    const TRIANGULAR: &[Param] = &[Side, Uplo, TransA, Diag, M, N, Alpha, A, Lda, C, Ldc];
    const CHOLESKY: &[Param] = &[Uplo, N, C, Ldc, Info];
    [
        (Family::Gemm, "gemm", ALL, GENERAL),
        (Family::Symm, "symm", ALL, SYMMETRIC),
        (Family::Hemm, "hemm", COMPLEX, SYMMETRIC),
        (Family::Syrk, "syrk", ALL, RANK_K),
        (Family::Herk, "herk", COMPLEX, RANK_K),
        (Family::Syr2k, "syr2k", ALL, RANK_2K),
        (Family::Her2k, "her2k", COMPLEX, RANK_2K),
        (Family::Trmm, "trmm", ALL, TRIANGULAR),
        (Family::Trsm, "trsm", ALL, TRIANGULAR),
        (Family::Getrf, "getrf", REAL, &[M, N, C, Ldc, Pivots, Info]),
        (Family::Getrs, "getrs", REAL, &[TransA, M, N, A, Lda, Pivots, C, Ldc, Info]),
        (Family::Gesv, "gesv", REAL, &[M, N, A, Lda, Pivots, C, Ldc, Info]),
        (Family::Potrf, "potrf", REAL, CHOLESKY),
        (Family::Potri, "potri", REAL, CHOLESKY),
        (Family::Gecon, "gecon", REAL, &[Norm, N, A, Lda, Alpha, Condition, Work, Work, Info]),
    ]
};

pub const ROUTINES: usize = 42;

impl Family {
    pub fn name(self) -> &'static str {
        TABLE[self as usize].1
    }

    pub fn params(self) -> &'static [Param] {
        TABLE[self as usize].3
    }

    pub fn is_lapack(self) -> bool {
        self as usize >= Self::Getrf as usize
    }

    pub fn is_hermitian(self) -> bool {
        matches!(self, Self::Hemm | Self::Herk | Self::Her2k)
    }

    /// Its result is one triangle of a sum of outer products.
    pub fn is_rank_update(self) -> bool {
        matches!(self, Self::Syrk | Self::Herk | Self::Syr2k | Self::Her2k)
    }

    /// A square A is applied to the result's rows or columns.
    pub fn is_sided(self) -> bool {
        matches!(self, Self::Symm | Self::Hemm | Self::Trmm | Self::Trsm | Self::Getrs | Self::Gesv)
    }

    /// Each element of its result depends on other elements that the result replaces.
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routine {
    pub family: Family,
    pub scalar: Scalar,
}

impl Routine {
    pub fn all() -> impl Iterator<Item = Self> {
        TABLE.iter().flat_map(|&(family, _, scalars, _)| {
            scalars.iter().map(move |&scalar| Self { family, scalar })
        })
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|routine| routine.to_string().eq_ignore_ascii_case(name))
    }

    /// Its place in `all`.
    pub fn index(self) -> usize {
        Self::all().take_while(|routine| *routine != self).count()
    }

    /// Whether `Alpha` or `Beta` has no imaginary part.
    pub fn has_real(self, factor: Param) -> bool {
        !self.scalar.is_complex()
            || self.family == Family::Herk
            || self.family == Family::Her2k && factor == Param::Beta
    }
}

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.scalar.letter(), self.family.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_has_nvblass_thirty_routines_and_twelve_of_lapack() {
        assert!(TABLE.iter().enumerate().all(|(place, row)| row.0 as usize == place));
        assert_eq!(Routine::all().count(), ROUTINES);
        assert_eq!(Routine::all().filter(|routine| !routine.family.is_lapack()).count(), 30);
        assert_eq!(Routine::named("DGEMM").map(Routine::index), Some(1));
        assert_eq!(Routine::named("dhemm"), None);
    }
}
