//! Recognises a BLAS like netlib's or R's own, which is tens of times slower than the defaults assume.
//! Its first large call can take a minute, and should wait for the GPU.

use std::time::{Duration, Instant};

use gpuwhy_blas_core::loader::{self, Scope};
use gpuwhy_blas_core::{Family, Param, Routine, Scalar, fortran};
use once_cell::race::OnceBox;

/// It takes such a library about 5 ms, and any other too long for starting its threads to matter.
const ORDER: usize = 200;
/// One core with any vector instructions does more, in an optimised library.
const SLOW_FLOPS: f64 = 12e9;

/// The first dgemm that was timed, and its speed. A process seldom has two unknown libraries.
static TIMED: OnceBox<(usize, f64)> = OnceBox::new();

/// The speed of the dgemm that the library at that address uses, if it is that slow.
pub(crate) fn flops(address: usize) -> Option<f64> {
    let dgemm = Scope::of(&loader::object_at(address)?)?.find("dgemm_")?;
    let (timed, flops) = *TIMED.get_or_init(|| Box::new((dgemm, time(dgemm))));
    (timed == dgemm && flops < SLOW_FLOPS).then_some(flops)
}

fn time(dgemm: usize) -> f64 {
    let (input, mut output) = (vec![1.0f64; ORDER * ORDER], vec![0.0f64; ORDER * ORDER]);
    let (routine, order) = (Routine { family: Family::Gemm, scalar: Scalar::D }, ORDER);
    let words = fortran::plain_words(routine, |param| match param {
        Param::C => output.as_mut_ptr() as usize,
        Param::A | Param::B | Param::Alpha | Param::Beta => input.as_ptr() as usize,
        _ => &raw const order as usize,
    });
    let seconds = |_| {
        let started = Instant::now();
        // SAFETY: it is dgemm, and the matrices have that order.
        unsafe { fortran::call(dgemm, words, [0.0; 2]) };
        started.elapsed().max(Duration::from_nanos(1)).as_secs_f64()
    };
    2.0 * ORDER.pow(3) as f64 / (0..3).map(seconds).fold(f64::MAX, f64::min)
}
