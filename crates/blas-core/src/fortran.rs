//! Calls a BLAS or LAPACK routine of any signature through its address.
#![allow(unsafe_code, reason = "the routines are foreign functions")]

use crate::{Param, Routine};

/// The longest argument list has 15 words, counting Fortran's hidden string lengths.
pub const MAX_WORDS: usize = 16;

/// `w` holds the integer and pointer arguments, and `floats` those passed in floating-point
/// registers.
///
/// # Safety
/// `function` must be a C or Fortran function for which the leading arguments are valid.
#[inline]
pub unsafe fn call(function: usize, w: [usize; MAX_WORDS], floats: [f64; 2]) {
    type W = usize;
    type Any =
        unsafe extern "C-unwind" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, f64, f64);
    // SAFETY: on x86-64 and aarch64, a caller may pass more arguments than the function reads.
    unsafe {
        std::mem::transmute::<usize, Any>(function)(
            w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13],
            w[14], w[15], floats[0], floats[1],
        )
    }
}

/// The width of a LAPACK's integers, which may be 64 bits even under the plain names. It runs the
/// routine on an empty problem, and sees how many bytes of `info` are cleared.
///
/// # Safety
/// `function` must be that LAPACK routine.
pub unsafe fn integer_bytes(routine: Routine, function: usize) -> Option<usize> {
    let (zero, one, mut unused, mut info) = (0i64, 1i64, 0i64, -1i64);
    let mut words = [1; MAX_WORDS];
    for (word, param) in words.iter_mut().zip(routine.family.params()) {
        *word = match param {
            Param::Uplo => c"U".as_ptr() as usize,
            Param::TransA => c"N".as_ptr() as usize,
            Param::Norm => c"O".as_ptr() as usize,
            Param::M | Param::N | Param::Alpha => &raw const zero as usize,
            Param::Lda | Param::Ldc => &raw const one as usize,
            Param::Info => &raw mut info as usize,
            _ => &raw mut unused as usize,
        };
    }
    // SAFETY: every argument is valid, and with no rows it writes only `info` and `unused`.
    unsafe { call(function, words, [0.0; 2]) };
    if info == 0 { Some(8) } else { (info as i32 == 0).then_some(4) }
}

#[cfg(test)]
mod tests {
    use super::*;

    extern "C" fn potrf<Integer: Default>(
        _: usize,
        _: usize,
        _: usize,
        _: usize,
        info: &mut Integer,
    ) {
        *info = Integer::default();
    }

    #[test]
    fn the_integer_width_is_detected_from_info() {
        let dpotrf = Routine::named("dpotrf").unwrap();
        // SAFETY: each function has potrf's signature.
        let width = |function: *const ()| unsafe { integer_bytes(dpotrf, function as usize) };
        assert_eq!(width(potrf::<i32> as _), Some(4));
        assert_eq!(width(potrf::<i64> as _), Some(8));
        assert_eq!(width(potrf::<()> as _), None);
    }
}
