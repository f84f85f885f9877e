//! Calls a BLAS or LAPACK routine of any signature through its address.
#![allow(unsafe_code, reason = "the routines are foreign functions")]

use crate::{Param, Routine};

/// The longest argument list has 26 words, counting Fortran's hidden string lengths.
pub const MAX_WORDS: usize = 27;

/// `w` holds the integer and pointer arguments, and `floats` those passed in floating-point
/// registers.
///
/// # Safety
/// `function` must be a C or Fortran function for which the leading arguments are valid.
#[inline]
pub unsafe fn call(function: usize, w: [usize; MAX_WORDS], floats: [f64; 2]) {
    macro_rules! call_with {
        ($($at:literal)*) => {
            std::mem::transmute::<usize, unsafe extern "C-unwind" fn($(word!($at),)* f64, f64)>(
                function,
            )($(w[$at],)* floats[0], floats[1])
        };
    }
    macro_rules! word {
        ($at:literal) => {
            usize
        };
    }
    // SAFETY: on x86-64 and aarch64, a caller may pass more arguments than the function reads.
    unsafe { call_with!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26) }
}

/// The arguments of a call with the flags of `Call::plain`. `address` gives all the others.
pub fn plain_words(
    routine: Routine,
    mut address: impl FnMut(Param) -> usize,
) -> [usize; MAX_WORDS] {
    // The words after the arguments are the lengths of the flags.
    let (mut words, jobs) = ([1; MAX_WORDS], routine.description().jobs);
    for (word, param) in words.iter_mut().zip(routine.params()) {
        let letter: &'static [u8] = match param {
            Param::Side => b"L",
            Param::Uplo => b"U",
            Param::TransA | Param::TransB | Param::Diag => b"N",
            Param::Norm => b"O",
            Param::Range => b"A",
            Param::JobA => jobs[0],
            Param::JobB => jobs[1],
            _ => b"",
        };
        *word = if letter.is_empty() { address(param) } else { letter.as_ptr() as usize };
    }
    words
}

/// The width of a LAPACK's integers, which may be 64 bits even under the plain names. It runs the
/// routine on an empty problem, and sees how many bytes of `info` are cleared.
///
/// # Safety
/// `function` must be that LAPACK routine.
pub unsafe fn integer_bytes(routine: Routine, function: usize) -> Option<usize> {
    if routine.description().is_in_r {
        return Some(4);
    }
    let (zero, one, mut unused, mut info) = (0i64, 1i64, [0i64; 2], -1i64);
    // It is a workspace query, for a routine that has one.
    let query = -1i64;
    let words = plain_words(routine, |param| match param {
        Param::M | Param::N | Param::K | Param::Alpha => &raw const zero as usize,
        Param::Lwork | Param::Lrwork | Param::Liwork => &raw const query as usize,
        Param::Info => &raw mut info as usize,
        _ if matches!(param.operand(), Some((_, 1))) => &raw const one as usize,
        _ => &raw mut unused as usize,
    });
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
