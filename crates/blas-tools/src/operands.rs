//! Matrices to time a routine on, and the call itself.
#![allow(unsafe_code, reason = "the routines are Fortran's")]

use gpuwhy_blas_core::{A, B, C, Call, Extent, Family, Param, Routine};

/// A prime, so that no two columns are the same.
const PERIOD: usize = 65_537;
const SAMPLED: usize = 499;

/// In ordinary memory, as a program has them.
#[derive(Default)]
pub(crate) struct Operands {
    matrices: [Vec<u8>; 3],
    pivots: Vec<i64>,
    /// One period of the values.
    pattern: Vec<u8>,
}

fn encode(value: f64, routine: Routine) -> Vec<u8> {
    match routine.scalar.is_double() {
        true => value.to_ne_bytes().into(),
        false => (value as f32).to_ne_bytes().into(),
    }
}

fn bytes_of(extent: Option<Extent>, routine: Routine) -> usize {
    extent.map_or(0, |own| own.rows * own.columns * routine.scalar.bytes())
}

impl Operands {
    pub(crate) fn bytes_needed(call: &Call) -> usize {
        call.extents().map(|extent| bytes_of(extent, call.routine)).iter().sum()
    }

    /// Small random values around a unit diagonal: every routine accepts that, and repeating one in
    /// place leads to no denormals.
    pub(crate) fn prepare(&mut self, call: &Call, pivot_bytes: usize) {
        let (scale, mut state) = (0.25 / call.k as f64, 2026u64);
        self.pattern.clear();
        let needed = Self::bytes_needed(call) / 4;
        for _ in 0..PERIOD.min(needed) {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let value = scale * (state as i64) as f64 / i64::MAX as f64;
            match call.routine.scalar.is_double() {
                true => self.pattern.extend(value.to_ne_bytes()),
                false => self.pattern.extend((value as f32).to_ne_bytes()),
            }
        }
        [A, B, C].into_iter().for_each(|matrix| self.fill(call, matrix));
        if call.routine.family == Family::Gecon {
            self.matrices[C] = encode(0.0, call.routine);
        }
        let rows = 1..=call.m as i64;
        self.pivots = match pivot_bytes {
            8 => rows.collect(),
            _ => rows.map(|row| (2 * row - 1) | (2 * row) << 32).collect(),
        };
    }

    /// Puts back the inputs that a call has replaced.
    pub(crate) fn reset(&mut self, call: &Call) {
        let replaced = [A, C].into_iter().filter(|at| call.reads(*at) && call.writes(*at));
        replaced.for_each(|matrix| self.fill(call, matrix));
    }

    fn fill(&mut self, call: &Call, matrix: usize) {
        let Some(extent @ Extent { rows, columns, .. }) = call.extents()[matrix] else { return };
        let (values, routine) = (&mut self.matrices[matrix], call.routine);
        values.resize(bytes_of(Some(extent), routine), 0);
        for piece in values.chunks_mut(self.pattern.len()) {
            piece.copy_from_slice(&self.pattern[..piece.len()]);
        }
        // An LU's large elements lie off the diagonal, so that it has rows to exchange.
        let is_pivoted = matches!(routine.family, Family::Getrf | Family::Gesv);
        let step = [7919, 7907].into_iter().find(|prime| is_pivoted && rows % prime != 0);
        let one = encode(1.0, routine);
        for column in 0..rows.min(columns) {
            let at = (column * rows + column * step.unwrap_or(1) % rows) * routine.scalar.bytes();
            values[at..at + one.len()].copy_from_slice(&one);
        }
    }

    /// Some of the result's values, to compare with another library's.
    pub(crate) fn sample(&self, routine: Routine) -> Vec<f64> {
        let result = &self.matrices[C];
        let width = if routine.scalar.is_double() { 8 } else { 4 };
        let step = (result.len() / width / SAMPLED) | 1;
        let decode = |bytes: &[u8]| match bytes.try_into() {
            Ok(double) => f64::from_ne_bytes(double),
            Err(_) => bytes.try_into().map_or(0.0, f32::from_ne_bytes).into(),
        };
        // JSON has no NaN.
        let finite = |value: f64| if value.is_finite() { value } else { f64::MAX };
        result.chunks(width).step_by(step).map(decode).map(finite).collect()
    }

    /// Makes the call `times` times, and returns the seconds that each took.
    ///
    /// # Safety
    /// `function` must be the Fortran routine of the call that was last prepared.
    pub(crate) unsafe fn time(&mut self, function: usize, call: &Call, times: u32) -> f64 {
        type W = usize;
        type Fortran = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W);
        let (extents, mut info) = (call.extents(), 0i64);
        // A routine with 32-bit integers reads the low halves.
        let sizes = call.dimensions();
        let strides = extents.map(|extent| extent.map_or(1, |own| own.rows));
        let (one, zero) = ([encode(1.0, call.routine), vec![0; 8]].concat(), [0.0f64; 2]);
        let mut rooms = [(); 2].map(|()| vec![0u64; 4 * call.n]);
        let (mut w, mut work) = ([1; 15], rooms.iter_mut());
        for (word, param) in w.iter_mut().zip(call.routine.family.params()) {
            *word = match param {
                Param::Side => c"L".as_ptr() as W,
                Param::Uplo => c"U".as_ptr() as W,
                Param::TransA | Param::TransB | Param::Diag => c"N".as_ptr() as W,
                Param::Norm => c"O".as_ptr() as W,
                Param::M => &raw const sizes[0] as W,
                Param::N => &raw const sizes[1] as W,
                Param::K => &raw const sizes[2] as W,
                Param::Alpha => one.as_ptr() as W,
                Param::Beta => zero.as_ptr() as W,
                Param::A => self.matrices[A].as_mut_ptr() as W,
                Param::B => self.matrices[B].as_mut_ptr() as W,
                Param::C | Param::Condition => self.matrices[C].as_mut_ptr() as W,
                Param::Lda => &raw const strides[A] as W,
                Param::Ldb => &raw const strides[B] as W,
                Param::Ldc => &raw const strides[C] as W,
                Param::Pivots => self.pivots.as_mut_ptr() as W,
                Param::Work => work.next().map_or(0, |room| room.as_mut_ptr() as W),
                Param::Info => &raw mut info as W,
            };
        }
        let started = std::time::Instant::now();
        for _ in 0..times {
            // SAFETY: the caller's promise. The words after its arguments are string lengths.
            unsafe {
                std::mem::transmute::<W, Fortran>(function)(
                    w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11],
                    w[12], w[13], w[14],
                );
            }
        }
        started.elapsed().as_secs_f64() / f64::from(times)
    }

    /// # Safety
    /// `function` must be that getrf.
    pub(crate) unsafe fn pivot_bytes(function: usize, getrf: Routine) -> usize {
        let (mut own, call) = (Self::default(), Call::plain(getrf, [1; 3]));
        own.prepare(&call, 8);
        own.pivots = vec![-1];
        // SAFETY: the caller's promise.
        unsafe { own.time(function, &call, 1) };
        if own.pivots == [1] { 8 } else { 4 }
    }
}
