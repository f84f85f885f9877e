//! Test matrices for timing a routine, and the Fortran call on them.
#![allow(unsafe_code, reason = "the routines are foreign functions")]

use std::time::Instant;

use gpuwhy_blas_core::{A, B, C, Call, Extent, Family, Param, Scalar, fortran};

/// The matrices repeat this many random values. It is a prime, so that no two columns are equal.
const PERIOD: usize = 65_537;
/// About how many of a result's values are compared.
const SAMPLE_SIZE: usize = 499;

/// They are in ordinary, pageable memory, as a program's are.
#[derive(Default)]
pub(crate) struct Operands {
    matrices: [Vec<u8>; 3],
    pivots: Vec<i64>,
    /// One period of the values.
    pattern: Vec<u8>,
}

impl Operands {
    pub(crate) fn bytes_needed(call: &Call) -> usize {
        let elements = call.extents().into_iter().flatten().map(|used| used.rows * used.columns);
        elements.sum::<usize>() * call.routine.scalar.bytes()
    }

    /// Small random values around a unit diagonal. Every routine accepts such a matrix, and
    /// repeating a routine in place on it produces no denormals, which would be slow.
    pub(crate) fn prepare(&mut self, call: &Call, pivot_bytes: usize) {
        let (scalar, scale, mut state) = (call.routine.scalar, 0.25 / call.k as f64, 2026u64);
        let random = |_| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            scale * (state as i64) as f64 / i64::MAX as f64
        };
        self.pattern = scalar.encode((0..PERIOD.min(Self::bytes_needed(call) / 4)).map(random));
        [A, B, C].into_iter().for_each(|matrix| self.fill(call, matrix));
        // gecon has no C, so its result is kept there for `sample` to find.
        if call.routine.family == Family::Gecon {
            self.matrices[C] = scalar.encode([0.0]);
        }
        // The identity permutation. With 32-bit integers, each word holds two pivots.
        let rows = 1..=call.m as i64;
        self.pivots = match pivot_bytes {
            8 => rows.collect(),
            _ => rows.map(|row| (2 * row - 1) | (2 * row) << 32).collect(),
        };
    }

    /// Restores the inputs that a call has overwritten.
    pub(crate) fn reset(&mut self, call: &Call) {
        let replaced = [A, C].into_iter().filter(|i| call.reads(*i) && call.writes(*i));
        replaced.for_each(|matrix| self.fill(call, matrix));
    }

    fn fill(&mut self, call: &Call, matrix: usize) {
        let Some(Extent { rows, columns, .. }) = call.extents()[matrix] else { return };
        let (values, routine) = (&mut self.matrices[matrix], call.routine);
        values.resize(rows * columns * routine.scalar.bytes(), 0);
        for piece in values.chunks_mut(self.pattern.len()) {
            piece.copy_from_slice(&self.pattern[..piece.len()]);
        }
        // For an LU, move the ones off the diagonal, so that it has rows to exchange.
        let is_pivoted = matches!(routine.family, Family::Getrf | Family::Gesv);
        let step = [7919, 7907].into_iter().find(|prime| is_pivoted && rows % prime != 0);
        let one = routine.scalar.encode([1.0]);
        for column in 0..rows.min(columns) {
            let at = (column * rows + column * step.unwrap_or(1) % rows) * routine.scalar.bytes();
            values[at..at + one.len()].copy_from_slice(&one);
        }
    }

    /// Some of the result's values, to compare with another library's.
    pub(crate) fn sample(&self, scalar: Scalar) -> Vec<f64> {
        let numbers = self.matrices[C].chunks(if scalar.is_double() { 8 } else { 4 });
        let step = (numbers.len() / SAMPLE_SIZE) | 1;
        let values = numbers.step_by(step).flat_map(|bytes| scalar.decode(bytes));
        // They are sent as JSON, which has no NaN.
        values.map(|value| if value.is_finite() { value } else { f64::MAX }).collect()
    }

    /// Makes the call `times` times, and returns the mean time in seconds.
    ///
    /// # Safety
    /// `function` must be the Fortran routine of the call that was last prepared.
    pub(crate) unsafe fn time(&mut self, function: usize, call: &Call, times: u32) -> f64 {
        let (extents, mut info) = (call.extents(), 0i64);
        // A routine with 32-bit integers reads the low halves.
        let sizes = call.dimensions();
        let strides = extents.map(|extent| extent.map_or(1, |used| used.rows));
        let (one, zero) = ([call.routine.scalar.encode([1.0]), vec![0; 8]].concat(), [0.0f64; 2]);
        let mut workspaces = [(); 2].map(|()| vec![0u64; 4 * call.n]);
        let (mut words, mut work) = ([1; fortran::MAX_WORDS], workspaces.iter_mut());
        for (word, param) in words.iter_mut().zip(call.routine.family.params()) {
            *word = match param {
                Param::Side => c"L".as_ptr() as usize,
                Param::Uplo => c"U".as_ptr() as usize,
                Param::TransA | Param::TransB | Param::Diag => c"N".as_ptr() as usize,
                Param::Norm => c"O".as_ptr() as usize,
                Param::M => &raw const sizes[0] as usize,
                Param::N => &raw const sizes[1] as usize,
                Param::K => &raw const sizes[2] as usize,
                Param::Alpha => one.as_ptr() as usize,
                Param::Beta => zero.as_ptr() as usize,
                Param::A => self.matrices[A].as_mut_ptr() as usize,
                Param::B => self.matrices[B].as_mut_ptr() as usize,
                Param::C | Param::Condition => self.matrices[C].as_mut_ptr() as usize,
                Param::Lda => &raw const strides[A] as usize,
                Param::Ldb => &raw const strides[B] as usize,
                Param::Ldc => &raw const strides[C] as usize,
                Param::Pivots => self.pivots.as_mut_ptr() as usize,
                Param::Work => work.next().map_or(0, |space| space.as_mut_ptr() as usize),
                Param::Info => &raw mut info as usize,
            };
        }
        let started = Instant::now();
        for _ in 0..times {
            // SAFETY: the caller's promise. The words after its arguments are string lengths.
            unsafe { fortran::call(function, words, [0.0; 2]) };
        }
        started.elapsed().as_secs_f64() / f64::from(times)
    }
}
