//! The names of the routines that can be offloaded. Each is described in `routines`.

use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::Scalar;

/// A routine without its type letter. The level-3 BLAS come first, and LAPACK from `Getrf` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, VariantArray)]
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
    Potrs,
    Posv,
    Geqrf,
    Orgqr,
    Ormqr,
    Gels,
    Gelsd,
    Syevd,
    Syevr,
    Syev,
    Gesdd,
    Gesvd,
    Geev,
    Qrdc2,
    Qrls,
}

impl Family {
    /// R's two routines count as LAPACK.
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
        matches!(self, Self::Symm | Self::Hemm | Self::Trmm | Self::Trsm)
    }

    /// Whether it overwrites an input that it still needs, so that a failed call cannot be rerun.
    pub fn works_in_place(self) -> bool {
        self.is_lapack() || matches!(self, Self::Trmm | Self::Trsm)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routine {
    pub family: Family,
    pub scalar: Scalar,
}
