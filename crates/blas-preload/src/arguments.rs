//! Reads a call's arguments, by Fortran's or CBLAS's convention.

use gpuwhy_blas_core::gpu::Results;
use gpuwhy_blas_core::{
    A, B, Call, Extent, Family, Job, OPERANDS, Param, Routine, Selection, Side, Symbol, Transpose,
    Triangle, fortran,
};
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
const RANGE: Flag = (Param::Range, b"AVI", 0);
/// Each workspace's length, and the workspace.
const WORKSPACES: [[Param; 2]; 3] =
    [[Param::Lwork, Param::Work], [Param::Lrwork, Param::Rwork], [Param::Liwork, Param::Iwork]];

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
        for param in routine.params() {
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
        self.layout.routine.volume(sizes, side)
    }

    /// Such a call computes nothing, and the CPU's routine answers it.
    #[inline(always)]
    pub(crate) fn is_workspace_query(&self) -> bool {
        let is_query = |[length, _]: [Param; 2]| self.size(length).is_none();
        self.word(Param::Lwork).is_some() && WORKSPACES.into_iter().any(is_query)
    }

    /// The call without alpha and beta. `None` if it is invalid, for the CPU's routine to report.
    #[inline(always)]
    pub(crate) fn call(&self) -> Option<Call> {
        let routine @ Routine { family, scalar } = self.layout.routine;
        let is_row_major = self.is_row_major();
        if self.layout.is_cblas && !is_row_major && self.frame.word(0) as u32 != COLUMN_MAJOR {
            return None;
        }
        let description = routine.description();
        let transpose = |flag| match self.flag(flag)? {
            0 => Some(Transpose::No),
            index if description.has_one_transpose && (index == 2) != scalar.is_complex() => None,
            2 if scalar.is_complex() => Some(Transpose::Conjugate),
            _ => Some(Transpose::Yes),
        };
        let mut transpose = [transpose(TRANS_A)?, transpose(TRANS_B)?];
        // The infinity norm of a matrix is the 1-norm of its transpose.
        if self.flag(NORM)? == 2 {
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
        let job =
            |param, letters: &'static [u8]| Some(Job::of(letters[self.flag((param, letters, 0))?]));
        let call = Call {
            jobs: [job(Param::JobA, description.jobs[0])?, job(Param::JobB, description.jobs[1])?],
            selection: self.selection()?,
            side: if is_left { Side::Left } else { Side::Right },
            triangle: if is_upper { Triangle::Upper } else { Triangle::Lower },
            transpose,
            unit_diagonal: self.flag(DIAG)? == 1,
            ..Call::plain(routine, [0; 3])
        };
        let call = call.sized(sizes);
        let fits = |(index, extent): (usize, Option<Extent>)| {
            self.stride(index)
                .is_none_or(|stride| stride >= extent.map_or(1, |used| used.rows.max(1)))
        };
        (call.extents().into_iter().enumerate().all(fits) && (description.is_valid)(&call))
            .then_some(call)
    }

    /// The bounds are read only where LAPACK reads them.
    #[inline(always)]
    fn selection(&self) -> Option<Selection> {
        Some(match self.flag(RANGE)? {
            0 => Selection::All,
            1 => Selection::Values(self.scalar(Param::Low)?[0], self.scalar(Param::High)?[0]),
            _ => Selection::Indices(
                self.size(Param::First)?.checked_sub(1)?,
                self.size(Param::Last)?,
            ),
        })
    }

    #[inline(always)]
    fn params_of(&self, operand: usize) -> [Param; 2] {
        // Row-major C = AB is column-major C' = B'A'.
        let is_swapped = self.layout.routine.family == Family::Gemm && self.is_row_major();
        Param::OPERANDS[if is_swapped && operand <= B { B - operand } else { operand }]
    }

    /// `None` if the operand has no leading dimension, and zero if that is negative.
    #[inline(always)]
    fn stride(&self, operand: usize) -> Option<usize> {
        let [_, stride] = self.params_of(operand);
        self.word(stride).map(|_| self.size(stride).unwrap_or(0))
    }

    /// Zero if the routine has no such operand.
    pub(crate) fn address(&self, operand: usize) -> usize {
        self.word(self.params_of(operand)[0]).unwrap_or(0)
    }

    pub(crate) fn matrices(&self, call: &Call) -> [Matrix; OPERANDS] {
        let rows = call.extents().map(|extent| extent.map_or(1, |used| used.rows));
        let stride = |index| self.stride(index).unwrap_or(rows[index]);
        std::array::from_fn(|index| Matrix { address: self.address(index), stride: stride(index) })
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

    /// Whether the workspaces are long enough for the CPU's routine, which must otherwise report
    /// them. Its answer to the query also leaves their best lengths in them, as a real call would.
    ///
    /// # Safety
    /// `target` must be the routine that this call was meant for.
    pub(crate) unsafe fn query_workspace(
        &self,
        call: &Call,
        target: usize,
        integer_bytes: usize,
    ) -> bool {
        let is_wide = integer_bytes == 8;
        let present = |[length, array]: [Param; 2]| {
            // SAFETY: Fortran passes an integer's address.
            Some((
                length,
                unsafe { read_integer(self.word(length)?, 0, is_wide) },
                self.word(array)?,
            ))
        };
        let workspaces: Vec<_> = WORKSPACES.into_iter().filter_map(present).collect();
        if workspaces.is_empty() || workspaces.iter().any(|(_, given, _)| *given < 1) {
            return workspaces.is_empty();
        }
        let (mut words, query) = (self.frame.words(), -1i64);
        words[usize::from(self.layout.positions[Param::Lwork as usize])] =
            &raw const query as usize;
        // SAFETY: the caller's promise. A query writes only `info`, and each workspace's first element.
        unsafe { fortran::call(target, words, [0.0; 2]) };
        // SAFETY: each workspace has at least one element, and `info` is an integer.
        let is_enough = |&(length, given, array): &(Param, i64, usize)| unsafe {
            let asked = match length {
                Param::Liwork => read_integer(array, 0, is_wide) as f64,
                _ => read_float(array, 0, call.routine.scalar.is_double()),
            };
            let enough = (call.routine.description().enough_work)(call);
            given as f64 >= asked || length == Param::Lwork && given as usize >= enough
        };
        workspaces.iter().all(is_enough)
    }

    /// Writes a successful LAPACK call's outputs other than its operands.
    pub(crate) fn write_results(&self, call: &Call, results: &Results, integer_bytes: usize) {
        let write = |param: Param, bytes: Vec<u8>| {
            let Some(address) = self.word(param) else { return };
            // SAFETY: the caller has room for `k` pivots, two bounds for each eigenvector, and one
            // of each of the others, in the library's integer width or the routine's precision.
            unsafe { std::ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()) };
        };
        let narrow = |integers: &[i64]| -> Vec<u8> {
            integers
                .iter()
                .flat_map(|it| it.to_le_bytes().into_iter().take(integer_bytes))
                .collect()
        };
        write(Param::Pivots, narrow(&results.pivots[..results.pivots.len().min(call.k)]));
        write(Param::Count, narrow(&[results.count as i64]));
        write(Param::Info, narrow(&[0]));
        write(Param::Condition, call.routine.scalar.encode([results.condition]));
        let finds_all = [Selection::All, Selection::Indices(0, call.n)].contains(&call.selection);
        if self.word(Param::Support).is_some() && finds_all && call.jobs[0] != Job::None {
            write(Param::Support, narrow(&[1, call.n as i64].repeat(call.n)));
        }
    }
}

/// # Safety
/// `array` must have an element of that width at `index`.
#[inline(always)]
pub(crate) unsafe fn read_integer(array: usize, index: usize, is_64_bit: bool) -> i64 {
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
        Some((call, [A, B, gpuwhy_blas_core::C].map(|matrix| arguments.address(matrix))))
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
