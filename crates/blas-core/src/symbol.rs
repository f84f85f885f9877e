//! The names under which programs call a routine.

use crate::Routine;

/// How a library decorates a routine's name (the `*`), which also says how arguments are passed.
/// For 64-bit integers, OpenBLAS appends `64_`, and MKL and netlib append `_64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Convention(&'static str);

const FORTRAN: [&str; 6] = ["*_", "*_64_", "*_64", "scipy_*_", "scipy_*_64_", "*"];
const CBLAS: [&str; 5] =
    ["cblas_*", "cblas_*64_", "cblas_*_64", "scipy_cblas_*", "scipy_cblas_*64_"];

impl Convention {
    pub const PLAIN: Self = Self("*_");
    /// NVBLAS and MKL also export the name without an underscore.
    pub const BARE: Self = Self("*");

    pub fn is_cblas(self) -> bool {
        self.0.contains("cblas_")
    }

    pub fn has_64_bit_integers(self) -> bool {
        self.0.contains("64")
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
        let cblas = CBLAS.into_iter().filter(move |_| !routine.family.is_lapack());
        FORTRAN
            .into_iter()
            .take(if routine.description().is_in_r { 1 } else { FORTRAN.len() })
            .chain(cblas)
            .map(move |name| Self { routine, convention: Convention(name) })
    }

    /// Whether NVBLAS has that name too.
    pub fn is_in_nvblas(self) -> bool {
        [Convention::PLAIN, Convention::BARE].contains(&self.convention)
            && !self.routine.family.is_lapack()
    }

    pub fn name(self) -> String {
        self.convention.0.replace('*', &self.routine.to_string())
    }
}
