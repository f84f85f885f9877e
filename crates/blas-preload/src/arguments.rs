//! Reads a call's arguments, by Fortran's or CBLAS's convention.

use gpuwhy_blas_core::protocol::Results;
use gpuwhy_blas_core::{A, B, C, Call, Family, Param, Routine, Side, Symbol, Transpose, Triangle};
use strum::EnumCount;

use crate::entry::Frame;

const ABSENT: u8 = u8::MAX;
/// The values of CBLAS's first argument.
const ROW_MAJOR: u32 = 101;
const COLUMN_MAJOR: u32 = 102;

/// A flag argument, with its values in Fortran and the number of the first of them in CBLAS.
type Flag = (Param, &'static [u8], u32);
const TRANS_A: Flag = (Param::TransA, b"NTC", 111);
const TRANS_B: Flag = (Param::TransB, b"NTC", 111);
const UPLO: Flag = (Param::Uplo, b"UL", 121);
const DIAG: Flag = (Param::Diag, b"NU", 131);
const SIDE: Flag = (Param::Side, b"LR", 141);
const NORM: Flag = (Param::Norm, b"1OI", 0);

/// Where each argument is, in a call to one symbol.
pub(crate) struct Layout {
    routine: Routine,
    is_cblas: bool,
    is_64_bit: bool,
    /// An index into the frame's words or, for CBLAS's real alpha and beta, into its floats.
    positions: [u8; Param::COUNT],
}

/// A matrix in the program's memory.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub(crate) address: usize,
    /// The leading dimension, in elements.
    pub(crate) stride: usize,
}

impl Layout {
    pub(crate) fn of(Symbol { routine, convention }: Symbol) -> Self {
        let is_cblas = convention.is_cblas();
        let mut positions = [ABSENT; Param::COUNT];
        let (mut words, mut floats) = (u8::from(is_cblas), 0);
        for &param in routine.family.params() {
            let is_scalar = matches!(param, Param::Alpha | Param::Beta);
            let is_float = is_cblas && is_scalar && routine.takes_real(param);
            let next = if is_float { &mut floats } else { &mut words };
            positions[param as usize] = *next;
            *next += 1;
        }
        Self { routine, is_cblas, is_64_bit: convention.has_64_bit_integers(), positions }
    }
}

pub(crate) struct Arguments<'a> {
    layout: &'a Layout,
    pub(crate) frame: Frame,
}

impl<'a> Arguments<'a> {
    /// # Safety
    /// The frame must be of a call to the layout's symbol, with the pointers that it requires.
    pub(crate) unsafe fn new(layout: &'a Layout, frame: Frame) -> Self {
        Self { layout, frame }
    }

    #[inline(always)]
    fn word(&self, param: Param) -> Option<usize> {
        let position = self.layout.positions[param as usize];
        (position != ABSENT).then(|| self.frame.word(position.into()))
    }

    /// Zero if the routine has none, and `None` if it is negative.
    #[inline(always)]
    fn size(&self, param: Param) -> Option<usize> {
        let Some(word) = self.word(param) else { return Some(0) };
        let value = match (self.layout.is_cblas, self.layout.is_64_bit) {
            (true, true) => word as i64,
            (true, false) => (word as i32).into(),
            // SAFETY: Fortran passes an integer's address.
            (false, is_64_bit) => unsafe { read_integer(word, 0, is_64_bit) },
        };
        value.try_into().ok()
    }

    /// The index of the flag's value: zero if the routine has no such flag, and `None` if invalid.
    #[inline(always)]
    fn flag(&self, (param, letters, first): Flag) -> Option<usize> {
        let Some(word) = self.word(param) else { return Some(0) };
        if self.layout.is_cblas {
            let index = (word as u32).wrapping_sub(first) as usize;
            return (index < letters.len()).then_some(index);
        }
        // SAFETY: Fortran passes a string's address.
        let letter = unsafe { *(word as *const u8) }.to_ascii_uppercase();
        letters.iter().position(|known| *known == letter)
    }

    #[inline(always)]
    fn is_row_major(&self) -> bool {
        self.layout.is_cblas && self.frame.word(0) as u32 == ROW_MAJOR
    }

    /// `Call::volume`, without validating the call. For an invalid one it may be anything.
    #[inline(always)]
    pub(crate) fn volume(&self) -> u64 {
        let sizes = [Param::M, Param::N, Param::K].map(|param| self.size(param).unwrap_or(0));
        let is_left = self.flag(SIDE) == Some(0);
        let side = if is_left { Side::Left } else { Side::Right };
        Call { side, ..Call::plain(self.layout.routine, [0; 3]) }.sized(sizes).volume()
    }

    /// The call without alpha and beta. `None` if it is invalid, for the CPU's routine to report.
    #[inline(always)]
    pub(crate) fn call(&self) -> Option<Call> {
        let routine @ Routine { family, scalar } = self.layout.routine;
        let is_row_major = self.is_row_major();
        if self.layout.is_cblas && !is_row_major && self.frame.word(0) as u32 != COLUMN_MAJOR {
            return None;
        }
        let transpose = |flag| match self.flag(flag)? {
            0 => Some(Transpose::No),
            2 if scalar.is_complex() => Some(Transpose::Conjugate),
            _ => Some(Transpose::Yes),
        };
        let mut transpose = [transpose(TRANS_A)?, transpose(TRANS_B)?];
        // The infinity norm of a matrix is the 1-norm of its transpose.
        if family == Family::Gecon && self.flag(NORM)? == 2 {
            transpose[A] = Transpose::Yes;
        }
        if family.is_rank_update() {
            let other = if family.is_hermitian() { Transpose::Conjugate } else { Transpose::Yes };
            if transpose[A] != Transpose::No && transpose[A] != other {
                return None;
            }
            if is_row_major {
                transpose[A] = if transpose[A] == other { Transpose::No } else { other };
            }
        }
        let mut sizes = [self.size(Param::M)?, self.size(Param::N)?, self.size(Param::K)?];
        // A row-major matrix is its transpose in column-major order.
        if is_row_major && !family.is_rank_update() {
            sizes.swap(0, 1);
        }
        if is_row_major && family == Family::Gemm {
            transpose.swap(A, B);
        }
        let is_left = (self.flag(SIDE)? == 0) != is_row_major;
        let is_upper = (self.flag(UPLO)? == 0) != is_row_major;
        let call = Call {
            side: if is_left { Side::Left } else { Side::Right },
            triangle: if is_upper { Triangle::Upper } else { Triangle::Lower },
            transpose,
            unit_diagonal: self.flag(DIAG)? == 1,
            ..Call::plain(routine, [0; 3])
        };
        let call = call.sized(sizes);
        let extents = call.extents();
        let fits =
            |i: usize| extents[i].is_none_or(|used| self.matrix(i).stride >= used.rows.max(1));
        (fits(A) && fits(B) && fits(C)).then_some(call)
    }

    #[inline(always)]
    pub(crate) fn matrix(&self, matrix: usize) -> Matrix {
        // Row-major C = AB is column-major C' = B'A'.
        let is_swapped = self.layout.routine.family == Family::Gemm && self.is_row_major();
        let (address, stride) = match matrix {
            C => (Param::C, Param::Ldc),
            _ if (matrix == A) != is_swapped => (Param::A, Param::Lda),
            _ => (Param::B, Param::Ldb),
        };
        Matrix { address: self.word(address).unwrap_or(0), stride: self.size(stride).unwrap_or(0) }
    }

    /// Adds alpha and beta, which small calls do not need.
    pub(crate) fn with_scalars(&self, call: Call) -> Call {
        let mut alpha = self.scalar(Param::Alpha).unwrap_or(Call::ONE);
        if call.routine.family == Family::Her2k && self.is_row_major() {
            alpha[1] = -alpha[1];
        }
        Call { alpha, beta: self.scalar(Param::Beta).unwrap_or(Call::ZERO), ..call }
    }

    fn scalar(&self, param: Param) -> Option<[f64; 2]> {
        let (word, routine) = (self.word(param)?, self.layout.routine);
        let (is_real, is_double) = (routine.takes_real(param), routine.scalar.is_double());
        if self.layout.is_cblas && is_real {
            let bits = self.frame.float(self.layout.positions[param as usize].into());
            let value = if is_double { bits } else { f32::from_bits(bits.to_bits() as u32).into() };
            return Some([value, 0.0]);
        }
        // SAFETY: it is the address of one number of the routine's precision, or two if complex.
        let part = |index| unsafe { read_float(word, index, is_double) };
        Some([part(0), if is_real { 0.0 } else { part(1) }])
    }

    /// The pivots given to getrs, and none for other routines. `None` if one is not a row of A.
    pub(crate) fn pivots(&self, call: &Call, integer_bytes: usize) -> Option<Vec<i64>> {
        let count = if call.routine.family == Family::Getrs { call.m } else { 0 };
        let first = self.word(Param::Pivots).unwrap_or(0);
        // SAFETY: getrs is given a pivot for each row, in the library's integer width.
        let pivots = (0..count).map(|row| unsafe { read_integer(first, row, integer_bytes == 8) });
        pivots.map(|pivot| (1..=call.m as i64).contains(&pivot).then_some(pivot)).collect()
    }

    /// Writes a successful LAPACK call's outputs other than matrices: pivots, `info` and `rcond`.
    pub(crate) fn write_results(&self, call: &Call, results: &Results, integer_bytes: usize) {
        let write = |param: Param, bytes: Vec<u8>| {
            let Some(address) = self.word(param) else { return };
            // SAFETY: the caller has room for `k` pivots and one `info`, in the library's integer
            // width, and for one `rcond` in the routine's precision.
            unsafe { std::ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()) };
        };
        let narrow = |pivot: &i64| pivot.to_le_bytes().into_iter().take(integer_bytes);
        write(Param::Pivots, results.pivots.iter().take(call.k).flat_map(narrow).collect());
        write(Param::Info, vec![0; integer_bytes]);
        write(Param::Condition, call.routine.scalar.encode([results.condition]));
    }

    /// For potri, which reports such a matrix as singular. That is left to the CPU's routine.
    pub(crate) fn has_zero_on_diagonal(&self, call: &Call) -> bool {
        let Matrix { address, stride } = self.matrix(C);
        let is_double = call.routine.scalar.is_double();
        // SAFETY: potri's matrix is real and of order n, and `call` has checked its stride.
        (0..call.n).any(|i| unsafe { read_float(address, i * (stride + 1), is_double) } == 0.0)
    }
}

/// # Safety
/// `array` must have an element of that width at `index`.
#[inline(always)]
unsafe fn read_integer(array: usize, index: usize, is_64_bit: bool) -> i64 {
    // SAFETY: the caller's promise.
    unsafe {
        match is_64_bit {
            true => (array as *const i64).add(index).read_unaligned(),
            false => (array as *const i32).add(index).read_unaligned().into(),
        }
    }
}

/// # Safety
/// `array` must have an element of that precision at `index`.
unsafe fn read_float(array: usize, index: usize, is_double: bool) -> f64 {
    // SAFETY: the caller's promise.
    let bits = unsafe { read_integer(array, index, is_double) };
    if is_double { f64::from_bits(bits as u64) } else { f32::from_bits(bits as u32).into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(name: &str, words: &[usize], floats: [f64; 2]) -> Option<(Call, [usize; 3])> {
        let layout = Layout::of(Symbol::all().find(|symbol| symbol.name() == name).unwrap());
        // SAFETY: each test passes valid addresses for all that is read.
        let arguments = unsafe { Arguments::new(&layout, Frame::for_test(words, floats)) };
        let call = arguments.with_scalars(arguments.call()?);
        assert_eq!(arguments.volume(), call.volume());
        Some((call, [A, B, C].map(|matrix| arguments.matrix(matrix).address)))
    }

    #[test]
    fn a_row_major_product_becomes_the_transposed_column_major_one() {
        let words = [101, 112, 111, 2, 3, 5, 0xa, 2, 0xb, 3, 0xc, 3];
        let (call, matrices) = parse("cblas_dgemm", &words, [0.5, 2.0]).unwrap();
        assert_eq!((call.dimensions(), matrices), ([3, 2, 5], [0xb, 0xa, 0xc]));
        assert_eq!(call.transpose, [Transpose::No, Transpose::Yes]);
        assert_eq!((call.alpha, call.beta), ([0.5, 0.0], [2.0, 0.0]));
    }

    #[test]
    fn a_fortran_call_is_read_through_pointers_and_an_invalid_one_is_rejected() {
        let strsm = |flags: &[u8; 4], sizes: [i32; 4]| {
            let alpha = -1.5f32;
            let [side, uplo, trans, diag] = flags.each_ref().map(|flag| &raw const *flag as usize);
            let [m, n, lda, ldb] = sizes.each_ref().map(|size| &raw const *size as usize);
            let words = [side, uplo, trans, diag, m, n, &raw const alpha as _, 0xa, lda, 0xb, ldb];
            parse("strsm_", &words, [0.0; 2]).map(|(call, _)| call)
        };
        let call = strsm(b"rlCu", [2, 3, 3, 2]).unwrap();
        assert_eq!((call.side, call.triangle), (Side::Right, Triangle::Lower));
        assert_eq!((call.transpose[A], call.unit_diagonal), (Transpose::Yes, true));
        assert_eq!((call.dimensions(), call.alpha), ([2, 3, 3], [-1.5, 0.0]));
        assert_eq!(strsm(b"XLNN", [2, 3, 3, 2]), None);
        assert_eq!(strsm(b"RLNN", [-2, 3, 3, 2]), None);
        assert_eq!(strsm(b"RLNN", [2, 3, 2, 2]), None);
    }
}
