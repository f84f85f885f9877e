//! How cuBLAS takes a level-3 call.

use crate::{A, B, C, Call, Family, Param, Scalar};

/// cuBLAS's kernels, and those of cuSOLVER's older functions, index with 32 bits.
pub const MAX_ELEMENTS: usize = i32::MAX as usize / 16 * 15;

/// Alpha or beta in host memory, aligned as cuDoubleComplex requires.
#[repr(C, align(16))]
pub(crate) struct Factor([u8; 16]);

impl Factor {
    pub(crate) fn new(scalar: Scalar, value: [f64; 2]) -> Self {
        let bytes = scalar.encode(value);
        Self(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)))
    }

    pub(crate) fn address(&self) -> usize {
        self.0.as_ptr() as usize
    }
}

/// Gives `run` the function's name and its arguments, which are valid only while it runs. `locate`
/// returns a matrix's address on the GPU and its leading dimension.
pub fn with_arguments<T>(
    call: &Call,
    handle: usize,
    locate: impl Fn(usize) -> [usize; 2],
    run: impl FnOnce(&str, &[usize]) -> T,
) -> T {
    let routine = call.routine;
    let [alpha, beta] = [call.alpha, call.beta].map(|value| Factor::new(routine.scalar, value));
    let word = |param: Param| match param {
        Param::Side => call.side as usize,
        Param::Uplo => call.triangle as usize,
        Param::TransA => call.transpose[A] as usize,
        Param::TransB => call.transpose[B] as usize,
        Param::Diag => call.unit_diagonal.into(),
        Param::M => call.m,
        Param::N => call.n,
        Param::K => call.k,
        Param::Alpha => alpha.address(),
        Param::Beta => beta.address(),
        _ => param.operand().map_or(0, |(matrix, part)| locate(matrix)[part]),
    };
    // The order is Fortran's, but cuBLAS's trmm has a separate output, which may be the input.
    let mut words: Vec<usize> = [handle].into_iter().chain(routine.params().map(word)).collect();
    if routine.family == Family::Trmm {
        words.extend(locate(C));
    }
    let letter = routine.scalar.letter().to_ascii_uppercase();
    run(&format!("cublas{letter}{}_v2", routine.description().name), &words)
}
