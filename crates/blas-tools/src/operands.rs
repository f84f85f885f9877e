//! Test matrices for timing a routine, and the Fortran call on them.
#![allow(unsafe_code, reason = "the routines are foreign functions")]

use std::time::Instant;

use gpuwhy_blas_core::{A, B, Call, Extent, OPERANDS, Operand, Param, TestMatrix, fortran};
use itertools::Itertools;

/// The matrices repeat this many random values. It is a prime, so that no two columns are equal.
const PERIOD: usize = 65_537;
/// About how many of a result's values are compared.
const SAMPLE_SIZE: usize = 499;
/// Of the smallest singular value that least squares keeps to the largest.
const CUT_OFF: f64 = 1e-2;

/// They are in ordinary, pageable memory, as a program's are.
#[derive(Default)]
pub(crate) struct Operands {
    arrays: [Vec<u8>; OPERANDS],
    /// Of the routine's type, real, and integer.
    workspaces: [Vec<u128>; 3],
    pivots: Vec<i64>,
    condition: u64,
    /// One period of the values.
    pattern: Vec<u8>,
}

/// A length that is ample for any of the call's workspaces. Only what is used of it takes memory.
fn workspace_length(call: &Call) -> usize {
    let (shorter, longer) = (call.m.min(call.n), call.m.max(call.n));
    let length = match call.routine.description().test_matrix {
        _ if !call.routine.family.is_lapack() => 0,
        TestMatrix::Random => shorter * (5 * shorter + 2 * longer) + 200 * longer + 8192,
        _ => 200 * longer + 8192,
    };
    length.min(i32::MAX as usize)
}

impl Operands {
    pub(crate) fn bytes_needed(call: &Call) -> usize {
        let elements = call.extents().into_iter().flatten().map(|used| used.rows * used.columns);
        (elements.sum::<usize>() + workspace_length(call)) * call.routine.scalar.bytes()
    }

    /// Mostly small random values around a unit diagonal. Every routine accepts such a matrix, and
    /// repeating a routine in place on it produces no denormals, which would be slow.
    pub(crate) fn prepare(&mut self, call: &Call, pivot_bytes: usize) {
        let (scalar, kind) = (call.routine.scalar, call.routine.description().test_matrix);
        let order = call.extents()[A].map_or(1, |a| a.rows.min(a.columns)).max(call.k);
        let scale = if kind == TestMatrix::Random { 1.0 } else { 0.25 / order as f64 };
        let mut state = 2026u64;
        let random = |_| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            scale * (state as i64) as f64 / i64::MAX as f64
        };
        self.pattern = scalar.encode((0..PERIOD.min(Self::bytes_needed(call) / 4)).map(random));
        (0..OPERANDS).for_each(|operand| self.fill(call, operand));
        if kind == TestMatrix::Reflectors {
            self.arrays[B] = scalar.elements(self.householder_factors(call));
        }
        let length = (workspace_length(call) * scalar.bytes()).div_ceil(size_of::<u128>());
        if self.workspaces[0].len() < length {
            self.workspaces = [(); 3].map(|()| vec![0; length]);
        }
        // The identity permutation. With 32-bit integers, each word holds two pivots.
        let rows = 1..=call.m as i64;
        self.pivots = match pivot_bytes {
            8 => rows.collect(),
            _ => rows.map(|row| (2 * row - 1) | (2 * row) << 32).collect(),
        };
    }

    /// The tau that makes each column of A, from its diagonal down, an orthogonal reflection.
    fn householder_factors(&self, call: &Call) -> Vec<f64> {
        let (scalar, rows) = (call.routine.scalar, call.extents()[A].map_or(1, |a| a.rows));
        let factor = |(index, column): (usize, &[u8])| {
            let below = scalar.decode(&column[(index + 1) * scalar.bytes()..]);
            2.0 / (1.0 + below.iter().map(|value| value * value).sum::<f64>())
        };
        self.arrays[A].chunks(rows * scalar.bytes()).take(call.k).enumerate().map(factor).collect()
    }

    /// Restores the inputs that a call has overwritten or destroyed.
    pub(crate) fn reset(&mut self, call: &Call) {
        let destroys = call.routine.description().test_matrix == TestMatrix::Random;
        let is_lost = |operand: &Operand| {
            operand.overwritten().is_some() || destroys && operand.read.is_some()
        };
        for (index, _) in call.operands().iter().enumerate().filter(|(_, it)| is_lost(it)) {
            self.fill(call, index);
        }
    }

    fn fill(&mut self, call: &Call, operand: usize) {
        let Extent { rows, columns, .. } = call.extents()[operand].unwrap_or(Extent::full(1, 1));
        let (values, element) = (&mut self.arrays[operand], call.element_bytes(operand));
        values.resize(rows * columns * element, 0);
        for piece in values.chunks_mut(self.pattern.len()) {
            piece.copy_from_slice(&self.pattern[..piece.len()]);
        }
        let is_permuted = call.routine.description().test_matrix == TestMatrix::Permuted;
        let step = [7919, 7907].into_iter().find(|prime| is_permuted && rows % prime != 0);
        let one = call.operands()[operand].scalar(call.routine.scalar).elements([1.0]);
        for column in 0..rows.min(columns) {
            let at = (column * rows + column * step.unwrap_or(1) % rows) * element;
            values[at..at + one.len()].copy_from_slice(&one);
        }
    }

    /// Some of the result's values, to compare with another library's.
    pub(crate) fn sample(&self, call: &Call) -> Vec<f64> {
        let (scalar, description) = (call.routine.scalar, call.routine.description());
        let result = &self.arrays[description.compared];
        let mut values: Vec<f64> = match description.test_matrix {
            _ if description.params.contains(&Param::Condition) => {
                scalar.decode(&self.condition.to_ne_bytes())
            }
            TestMatrix::Random => {
                scalar.decode(result).into_iter().sorted_by(f64::total_cmp).collect()
            }
            _ => {
                let numbers = result.chunks(scalar.real().bytes());
                let step = (numbers.len() / SAMPLE_SIZE) | 1;
                numbers.step_by(step).flat_map(|bytes| scalar.decode(bytes)).collect()
            }
        };
        // They are sent as JSON, which has no NaN.
        values.iter_mut().filter(|value| !value.is_finite()).for_each(|value| *value = f64::MAX);
        values
    }

    /// Makes the call `times` times, and returns the mean time in seconds.
    ///
    /// # Safety
    /// `function` must be the Fortran routine of the call that was last prepared.
    pub(crate) unsafe fn time(&mut self, function: usize, call: &Call, times: u32) -> f64 {
        // A routine with 32-bit integers reads the low halves.
        let (sizes, length, scalar) =
            (call.dimensions(), workspace_length(call), call.routine.scalar);
        let strides = call.extents().map(|extent| extent.map_or(1, |used| used.rows));
        let is_cut_off = call.routine.description().test_matrix == TestMatrix::Random;
        let alpha = scalar.encode([if is_cut_off { CUT_OFF } else { 1.0 }, 0.0]);
        // For beta and the bounds, and for the outputs that nobody reads.
        let (zero, mut ignored) = (0u128, vec![0i64; 2 * call.n + 2]);
        self.condition = 0;
        let words = fortran::plain_words(call.routine, |param| match (param, param.operand()) {
            (_, Some((index, 0))) => self.arrays[index].as_mut_ptr() as usize,
            (_, Some((index, _))) => &raw const strides[index] as usize,
            (Param::M, _) => &raw const sizes[0] as usize,
            (Param::N, _) => &raw const sizes[1] as usize,
            (Param::K, _) => &raw const sizes[2] as usize,
            (Param::Alpha, _) => alpha.as_ptr() as usize,
            (Param::Pivots, _) => self.pivots.as_mut_ptr() as usize,
            (Param::Condition, _) => &raw mut self.condition as usize,
            (Param::Work, _) => self.workspaces[0].as_mut_ptr() as usize,
            (Param::Rwork, _) => self.workspaces[1].as_mut_ptr() as usize,
            (Param::Iwork, _) => self.workspaces[2].as_mut_ptr() as usize,
            (Param::Lwork | Param::Lrwork | Param::Liwork, _) => &raw const length as usize,
            (Param::Info, _) => ignored.as_mut_ptr() as usize,
            (Param::Count, _) => ignored[1..].as_mut_ptr() as usize,
            (Param::Support, _) => ignored[2..].as_mut_ptr() as usize,
            _ => &raw const zero as usize,
        });
        let started = Instant::now();
        for _ in 0..times {
            // SAFETY: the caller's promise.
            unsafe { fortran::call(function, words, [0.0; 2]) };
        }
        started.elapsed().as_secs_f64() / f64::from(times)
    }
}
