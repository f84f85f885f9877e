//! A file for each routine: its description and, for LAPACK, how the GPU computes it.

macro_rules! params {
    ($($param:ident),*) => { &[$(Param::$param),*] };
}

mod gecon;
mod geev;
mod gels;
mod gelsd;
mod gemm;
mod geqrf;
mod gesdd;
mod gesv;
mod gesvd;
mod getrf;
mod getrs;
mod orgqr;
mod ormqr;
mod posv;
mod potrf;
mod potri;
mod potrs;
mod qrdc2;
mod qrls;
mod syevd;
mod syevr;
mod symm;
mod syrk;
mod trsm;

/// What every routine's file needs.
mod prelude {
    pub(super) use crate::gpu::{Gpu, Matrix, Result, Results, singular_unless};
    pub(super) use crate::{
        Call, Description, Extent, Job, Operand, Param, Scalar, Shape, Side, Speed, TestMatrix,
        Transpose, Triangle,
    };
}

use crate::gpu::{Gpu, Result, Results, Stop};
use crate::{Call, Description, Family};

pub(crate) const fn description(family: Family) -> &'static Description {
    match family {
        Family::Gemm => &gemm::GEMM,
        Family::Symm => &symm::SYMM,
        Family::Hemm => &symm::HEMM,
        Family::Syrk => &syrk::SYRK,
        Family::Herk => &syrk::HERK,
        Family::Syr2k => &syrk::SYR2K,
        Family::Her2k => &syrk::HER2K,
        Family::Trmm => &trsm::TRMM,
        Family::Trsm => &trsm::TRSM,
        Family::Getrf => &getrf::GETRF,
        Family::Getrs => &getrs::GETRS,
        Family::Gesv => &gesv::GESV,
        Family::Potrf => &potrf::POTRF,
        Family::Potri => &potri::POTRI,
        Family::Gecon => &gecon::GECON,
        Family::Potrs => &potrs::POTRS,
        Family::Posv => &posv::POSV,
        Family::Geqrf => &geqrf::GEQRF,
        Family::Orgqr => &orgqr::ORGQR,
        Family::Ormqr => &ormqr::ORMQR,
        Family::Gels => &gels::GELS,
        Family::Gelsd => &gelsd::GELSD,
        Family::Syevd => &syevd::SYEVD,
        Family::Syevr => &syevr::SYEVR,
        Family::Syev => &syevd::SYEV,
        Family::Gesdd => &gesdd::GESDD,
        Family::Gesvd => &gesvd::GESVD,
        Family::Geev => &geev::GEEV,
        Family::Qrdc2 => &qrdc2::QRDC2,
        Family::Qrls => &qrls::QRLS,
    }
}

/// Runs a LAPACK call whose inputs are on the GPU. It is no field of a description, so that the
/// linker leaves the algorithms out of the preloaded library.
pub fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    let compute = match call.routine.family {
        Family::Getrf => getrf::compute,
        Family::Getrs => getrs::compute,
        Family::Gesv => gesv::compute,
        Family::Potrf => potrf::compute,
        Family::Potri => potri::compute,
        Family::Gecon => gecon::compute,
        Family::Potrs => potrs::compute,
        Family::Posv => posv::compute,
        Family::Geqrf => geqrf::compute,
        Family::Orgqr => orgqr::compute,
        Family::Ormqr => ormqr::compute,
        Family::Gels => gels::compute,
        Family::Gelsd => gelsd::compute,
        Family::Syevd | Family::Syev => syevd::compute,
        Family::Syevr => syevr::compute,
        Family::Gesdd => gesdd::compute,
        Family::Gesvd => gesvd::compute,
        Family::Geev => geev::compute,
        Family::Qrdc2 => qrdc2::compute,
        Family::Qrls => qrls::compute,
        other => return Err(Stop::Failed(format!("{other:?} is not a LAPACK routine"))),
    };
    compute(gpu, call)
}
