//! Reads a call's arguments, by Fortran's or CBLAS's convention.

use std::ffi::c_void;

use gpuwhy_blas_core::protocol::Results;
use gpuwhy_blas_core::{A, B, C, Call, Family, Param, Routine, Side, Symbol, Transpose, Triangle};

use crate::entry::{self, Frame, WORDS};

const ABSENT: u8 = u8::MAX;
const ROW_MAJOR: u32 = 101;
const COLUMN_MAJOR: u32 = 102;

/// Where a symbol has each argument.
pub(crate) struct Layout {
    routine: Routine,
    is_cblas: bool,
    is_wide: bool,
    /// Among the words or, for CBLAS's real factors, among the floats.
    positions: [u8; Param::COUNT],
}

/// A matrix in the program's memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Place {
    pub address: usize,
    /// From one column to the next, in elements.
    pub stride: usize,
}

impl Layout {
    pub(crate) fn of(Symbol { routine, convention }: Symbol) -> Self {
        let is_cblas = convention.is_cblas();
        let mut positions = [ABSENT; Param::COUNT];
        let (mut words, mut floats) = (u8::from(is_cblas), 0);
        for &param in routine.family.params() {
            let is_factor = matches!(param, Param::Alpha | Param::Beta);
            let is_float = is_cblas && is_factor && routine.has_real(param);
            let next = if is_float { &mut floats } else { &mut words };
            positions[param as usize] = *next;
            *next += 1;
        }
        Self { routine, is_cblas, is_wide: convention.has_64_bit_integers(), positions }
    }

    /// A library may be built with 64-bit integers under the plain names. Sizes read the same
    /// either way, but pivots and `info` do not, so the routine is given an empty problem.
    ///
    /// # Safety
    /// `target` must be this layout's LAPACK routine.
    pub(crate) unsafe fn integer_bytes(&self, target: usize) -> Option<usize> {
        let (zero, one, mut unused, mut info) = (0i64, 1i64, 0i64, -1i64);
        let mut words = [1; WORDS];
        for (word, param) in words.iter_mut().zip(self.routine.family.params()) {
            *word = match param {
                Param::Uplo => c"U".as_ptr() as usize,
                Param::TransA => c"N".as_ptr() as usize,
                Param::Norm => c"O".as_ptr() as usize,
                Param::M | Param::N => &raw const zero as usize,
                Param::Lda | Param::Ldc => &raw const one as usize,
                Param::Alpha => &raw const zero as usize,
                Param::Info => &raw mut info as usize,
                _ => &raw mut unused as usize,
            };
        }
        // SAFETY: every argument is valid, and with no rows it writes only `info` and `unused`.
        unsafe { entry::call(target, words, [0.0; 2]) };
        match info {
            0 => Some(8),
            _ => (info as i32 == 0).then_some(4),
        }
    }
}

pub(crate) struct Arguments<'a> {
    layout: &'a Layout,
    pub frame: Frame,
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
        let value = match (self.layout.is_cblas, self.layout.is_wide) {
            (true, true) => word as i64,
            (true, false) => (word as i32).into(),
            // SAFETY: Fortran passes an integer's address.
            (false, true) => unsafe { (word as *const i64).read_unaligned() },
            // SAFETY: the same.
            (false, false) => unsafe { (word as *const i32).read_unaligned() }.into(),
        };
        value.try_into().ok()
    }

    /// Its place among Fortran's `letters`, which CBLAS numbers from `first`.
    #[inline(always)]
    fn flag(&self, param: Param, letters: &[u8], first: u32) -> Option<usize> {
        let Some(word) = self.word(param) else { return Some(0) };
        if self.layout.is_cblas {
            return Some((word as u32).wrapping_sub(first) as usize)
                .filter(|at| *at < letters.len());
        }
        // SAFETY: Fortran passes a string's address.
        let letter = unsafe { *(word as *const u8) }.to_ascii_uppercase();
        letters.iter().position(|own| *own == letter)
    }

    #[inline(always)]
    fn is_row_major(&self) -> bool {
        self.layout.is_cblas && self.frame.word(0) as u32 == ROW_MAJOR
    }

    /// The call's volume without a look at the rest. For an invalid call it may be anything.
    #[inline(always)]
    pub(crate) fn volume(&self) -> u64 {
        let sizes = [Param::M, Param::N, Param::K].map(|param| self.size(param).unwrap_or(0));
        let is_left = self.flag(Param::Side, b"LR", 141) == Some(0);
        let side = if is_left { Side::Left } else { Side::Right };
        Call { side, ..Call::plain(self.layout.routine, [0; 3]) }.sized(sizes).volume()
    }

    /// The call without its factors. `None` if it is invalid, which the CPU's routine then reports.
    #[inline(always)]
    pub(crate) fn call(&self) -> Option<Call> {
        let routine @ Routine { family, scalar } = self.layout.routine;
        let turned = self.is_row_major();
        if self.layout.is_cblas && !turned && self.frame.word(0) as u32 != COLUMN_MAJOR {
            return None;
        }
        let transpose = |param| match self.flag(param, b"NTC", 111)? {
            0 => Some(Transpose::No),
            2 if scalar.is_complex() => Some(Transpose::Conjugate),
            _ => Some(Transpose::Yes),
        };
        let mut transpose = [transpose(Param::TransA)?, transpose(Param::TransB)?];
        if family == Family::Gecon && self.flag(Param::Norm, b"1OI", 0)? == 2 {
            transpose[A] = Transpose::Yes;
        }
        if family.is_rank_update() {
            let other = if family.is_hermitian() { Transpose::Conjugate } else { Transpose::Yes };
            if transpose[A] != Transpose::No && transpose[A] != other {
                return None;
            }
            if turned {
                transpose[A] = if transpose[A] == other { Transpose::No } else { other };
            }
        }
        let mut sizes = [self.size(Param::M)?, self.size(Param::N)?, self.size(Param::K)?];
        // A row-major matrix is its transpose in column-major order.
        if turned && !family.is_rank_update() {
            sizes.swap(0, 1);
        }
        if turned && family == Family::Gemm {
            transpose.swap(A, B);
        }
        let is_left = (self.flag(Param::Side, b"LR", 141)? == 0) != turned;
        let is_upper = (self.flag(Param::Uplo, b"UL", 121)? == 0) != turned;
        let call = Call {
            side: if is_left { Side::Left } else { Side::Right },
            triangle: if is_upper { Triangle::Upper } else { Triangle::Lower },
            transpose,
            unit_diagonal: self.flag(Param::Diag, b"NU", 131)? == 1,
            ..Call::plain(routine, [0; 3])
        };
        let call = call.sized(sizes);
        let extents = call.extents();
        let fits =
            |at: usize| extents[at].is_none_or(|own| self.place(at).stride >= own.rows.max(1));
        (fits(A) && fits(B) && fits(C)).then_some(call)
    }

    #[inline(always)]
    pub(crate) fn place(&self, matrix: usize) -> Place {
        let is_swapped = self.layout.routine.family == Family::Gemm && self.is_row_major();
        let (address, stride) = match matrix {
            C => (Param::C, Param::Ldc),
            _ if (matrix == A) != is_swapped => (Param::A, Param::Lda),
            _ => (Param::B, Param::Ldb),
        };
        Place { address: self.word(address).unwrap_or(0), stride: self.size(stride).unwrap_or(0) }
    }

    pub(crate) fn with_factors(&self, call: Call) -> Call {
        let mut alpha = self.factor(Param::Alpha).unwrap_or(Call::ONE);
        if call.routine.family == Family::Her2k && self.is_row_major() {
            alpha[1] = -alpha[1];
        }
        Call { alpha, beta: self.factor(Param::Beta).unwrap_or(Call::ZERO), ..call }
    }

    fn factor(&self, param: Param) -> Option<[f64; 2]> {
        let (word, routine) = (self.word(param)?, self.layout.routine);
        let (is_real, is_double) = (routine.has_real(param), routine.scalar.is_double());
        if self.layout.is_cblas && is_real {
            let bits = self.frame.float(self.layout.positions[param as usize].into());
            let value = if is_double { bits } else { f32::from_bits(bits.to_bits() as u32).into() };
            return Some([value, 0.0]);
        }
        // SAFETY: it is the address of one number of the routine's precision, or two if complex.
        let part = |at: usize| unsafe {
            match is_double {
                true => (word as *const f64).add(at).read_unaligned(),
                false => (word as *const f32).add(at).read_unaligned().into(),
            }
        };
        Some([part(0), if is_real { 0.0 } else { part(1) }])
    }

    /// Those that getrs is given. `None` if one is not a row of A.
    pub(crate) fn pivots(&self, call: &Call, integer_bytes: usize) -> Option<Vec<i64>> {
        let Some(first) = self.word(Param::Pivots).filter(|_| call.routine.family == Family::Getrs)
        else {
            return Some(Vec::new());
        };
        // SAFETY: getrs is given a pivot for each row, and the width is the library's own.
        let read = |row: usize| unsafe {
            match integer_bytes {
                8 => (first as *const i64).add(row).read_unaligned(),
                _ => (first as *const i32).add(row).read_unaligned().into(),
            }
        };
        (0..call.m).map(read).map(|row| (1..=call.m as i64).contains(&row).then_some(row)).collect()
    }

    /// Writes what a LAPACK routine returns beside its matrices.
    pub(crate) fn report_success(&self, call: &Call, results: &Results, integer_bytes: usize) {
        let Results { pivots, condition } = results;
        let write = |param: Param, values: &[i64]| {
            let Some(first) = self.word(param) else { return };
            for (at, value) in values.iter().enumerate() {
                let (from, to) = (&raw const *value as *const c_void, first + at * integer_bytes);
                // SAFETY: the routine has room for `k` pivots and one `info`, of the library's own
                // width. Both machines put the low half first.
                unsafe { libc::memcpy(to as *mut c_void, from, integer_bytes) };
            }
        };
        write(Param::Pivots, &pivots[..pivots.len().min(call.k)]);
        write(Param::Info, &[0]);
        // SAFETY: it is the address of one number of the routine's precision.
        self.word(Param::Condition).inspect(|&address| unsafe {
            match call.routine.scalar.is_double() {
                true => (address as *mut f64).write_unaligned(*condition),
                false => (address as *mut f32).write_unaligned(*condition as f32),
            }
        });
    }

    /// potri reports a zero there, and that is left to the CPU.
    pub(crate) fn has_zero_on_diagonal(&self, call: &Call) -> bool {
        let Place { address, stride } = self.place(C);
        // SAFETY: potri's matrix is real and of order n, and `call` has checked its stride.
        (0..call.n).map(|at| at * (stride + 1)).any(|at| unsafe {
            match call.routine.scalar.is_double() {
                true => (address as *const f64).add(at).read_unaligned() == 0.0,
                false => (address as *const f32).add(at).read_unaligned() == 0.0,
            }
        })
    }
}
