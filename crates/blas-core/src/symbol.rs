//! The names under which programs call a routine.

use crate::Routine;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Convention {
    prefix: &'static str,
    suffix: &'static str,
}

/// OpenBLAS appends `64_` for 64-bit integers, and MKL and netlib `_64`.
const CONVENTIONS: [(&str, &str); 11] = [
    ("", "_"),
    ("", "_64_"),
    ("", "_64"),
    ("scipy_", "_"),
    ("scipy_", "_64_"),
    ("", ""),
    ("cblas_", ""),
    ("cblas_", "64_"),
    ("cblas_", "_64"),
    ("scipy_cblas_", ""),
    ("scipy_cblas_", "64_"),
];

impl Convention {
    /// `dgemm_`.
    pub const PLAIN: Self = Self { prefix: "", suffix: "_" };
    /// `dgemm`, which NVBLAS and MKL also have.
    pub const BARE: Self = Self { prefix: "", suffix: "" };

    pub fn is_cblas(self) -> bool {
        self.prefix.ends_with("cblas_")
    }

    pub fn has_64_bit_integers(self) -> bool {
        self.suffix.contains("64")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol {
    pub routine: Routine,
    pub convention: Convention,
}

impl Symbol {
    pub fn all() -> impl Iterator<Item = Self> {
        Routine::all().flat_map(Self::of)
    }

    /// Fortran's names come first.
    pub fn of(routine: Routine) -> impl Iterator<Item = Self> {
        let conventions = CONVENTIONS.iter().map(|&(prefix, suffix)| Convention { prefix, suffix });
        conventions
            .filter(move |convention| !(convention.is_cblas() && routine.family.is_lapack()))
            .map(move |convention| Self { routine, convention })
    }

    pub fn name(self) -> String {
        format!("{}{}{}", self.convention.prefix, self.routine, self.convention.suffix)
    }
}
