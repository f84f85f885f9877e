//! What there is to say about a routine. Its exported names, the parsing of its arguments, its
//! transfers, its cost and its calibration all follow from this.

use strum::EnumCount;

use crate::{Call, Extent, OPERANDS, Scalar, Side};

/// An argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount)]
pub enum Param {
    Side,
    Uplo,
    TransA,
    TransB,
    Diag,
    /// Which norm: the infinity norm counts as a transpose of A.
    Norm,
    JobA,
    JobB,
    /// Which eigenvalues, and their bounds by value and by index.
    Range,
    Low,
    High,
    First,
    Last,
    M,
    N,
    K,
    Alpha,
    Beta,
    /// The operands and their leading dimensions. One without a leading dimension has no padding.
    A,
    Lda,
    B,
    Ldb,
    C,
    Ldc,
    D,
    Ldd,
    E,
    Lde,
    F,
    Ldf,
    Pivots,
    /// The workspaces and their lengths. Only the complex routines have the real one.
    Work,
    Lwork,
    Rwork,
    Lrwork,
    Iwork,
    Liwork,
    /// The rank, or the number of eigenvalues found.
    Count,
    /// The rows in which each eigenvector is not zero.
    Support,
    Condition,
    Info,
    /// A number or an array that the GPU neither needs nor changes.
    Unused,
}

impl Param {
    pub const OPERANDS: [[Self; 2]; OPERANDS] = [
        [Self::A, Self::Lda],
        [Self::B, Self::Ldb],
        [Self::C, Self::Ldc],
        [Self::D, Self::Ldd],
        [Self::E, Self::Lde],
        [Self::F, Self::Ldf],
    ];

    /// For an operand or its leading dimension: the operand's index, and 0 or 1 for which it is.
    pub fn operand(self) -> Option<(usize, usize)> {
        let offset = (self as usize).checked_sub(Self::A as usize)?;
        (offset < 2 * OPERANDS).then_some((offset / 2, offset % 2))
    }
}

/// What a call reads of a matrix or a vector, and what it writes. What LAPACK merely destroys does
/// not count as written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Operand {
    pub read: Option<Extent>,
    pub written: Option<Extent>,
    /// Its elements are real even in a complex routine.
    pub is_real: bool,
}

impl Operand {
    pub(crate) const NONE: Self = Self { read: None, written: None, is_real: false };

    pub(crate) fn input(extent: Extent) -> Self {
        Self { read: Some(extent), ..Self::NONE }
    }

    pub(crate) fn output(extent: impl Into<Option<Extent>>) -> Self {
        Self { written: extent.into(), ..Self::NONE }
    }

    pub(crate) fn in_place(extent: Extent) -> Self {
        Self { read: Some(extent), ..Self::output(extent) }
    }

    /// Eigenvalues or singular values.
    pub(crate) fn real_output(length: usize) -> Self {
        Self { is_real: true, ..Self::output(Extent::full(length, 1)) }
    }

    /// Fills the list up with `NONE`.
    pub(crate) fn list<const GIVEN: usize>(given: [Self; GIVEN]) -> [Self; OPERANDS] {
        std::array::from_fn(|index| given.get(index).copied().unwrap_or_default())
    }

    /// All that is read or written.
    pub fn extent(self) -> Option<Extent> {
        match (self.read, self.written) {
            (Some(one), Some(other)) if one != other => {
                Some(Extent::full(one.rows.max(other.rows), one.columns.max(other.columns)))
            }
            (one, other) => one.or(other),
        }
    }

    /// What is written, if that overwrites an input.
    pub fn overwritten(self) -> Option<Extent> {
        self.read.and(self.written)
    }

    pub fn scalar(self, of_routine: Scalar) -> Scalar {
        if self.is_real { of_routine.real() } else { of_routine }
    }
}

/// The matrix proportions at which a routine is calibrated.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum Shape {
    Square,
    /// A short inner dimension: a low-rank update.
    Flat,
    /// A result with few columns, or few right-hand sides.
    Thin,
    /// A long inner dimension: the cross product of a table with many rows.
    Deep,
    /// A long result.
    Tall,
}

/// The matrices on which a routine is timed and checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TestMatrix {
    NearIdentity,
    /// With its rows shuffled, so that there are some to exchange.
    Permuted,
    /// Householder vectors in A, with their factors in B.
    Reflectors,
    /// With a wide spectrum. Only the values are compared, since vectors can differ in sign.
    Random,
}

/// What to assume without a calibration: the best of a CPU, and the worst of a GPU.
#[derive(Clone, Copy)]
pub struct Speed {
    /// The share of their peak that the CPU's cores reach.
    pub cpu_share: f64,
    /// However many cores there are, the routine runs no faster than this many at their peak.
    pub max_cores: f64,
    pub gpu_share: f64,
    /// The GPU factorises columns one after another.
    pub column_seconds: f64,
}

pub struct Description {
    /// Without the type letter.
    pub name: &'static str,
    pub complex_name: Option<&'static str>,
    pub scalars: &'static [Scalar],
    /// It is part of R, under one name, and other libraries' routines of that name differ.
    pub is_in_r: bool,
    /// In Fortran's order.
    pub params: &'static [Param],
    /// Those that the complex routines lack.
    pub real_params: &'static [Param],
    /// The letters that `JobA` and `JobB` accept, the usual one first.
    pub jobs: [&'static [u8]; 2],
    /// `T` is valid only for real matrices, and `C` only for complex ones.
    pub has_one_transpose: bool,
    /// m, n and k, from those that the routine has arguments for.
    pub dimensions: fn([usize; 3], Side) -> [usize; 3],
    /// Given m, n and k, three factors whose product measures the work.
    pub volume: fn([usize; 3]) -> [usize; 3],
    pub operands: fn(&Call) -> [Operand; OPERANDS],
    /// LAPACK's conditions on the arguments, apart from single flags and leading dimensions.
    pub is_valid: fn(&Call) -> bool,
    /// Whether the GPU can do a valid call.
    pub is_supported: fn(&Call) -> bool,
    /// An `Lwork` that is known to be enough, though it may be less than a query asks for.
    pub enough_work: fn(&Call) -> usize,
    /// LAPACK rescales a matrix that is near overflow or underflow, so that is left to it.
    pub rescales: bool,
    /// For real numbers. Those of level-2 steps count three times, since they wait for memory.
    pub flops: fn(&Call) -> f64,
    pub speed: Speed,
    pub shapes: &'static [Shape],
    /// Adapts a shape's dimensions to how the routine is commonly called.
    pub test_dimensions: fn([usize; 3]) -> [usize; 3],
    pub test_matrix: TestMatrix,
    /// The operand by which the GPU's result is compared with the CPU's.
    pub compared: usize,
}

impl Description {
    /// The defaults that a routine's description starts from.
    pub(crate) const BLAS: Self = Self {
        name: "",
        complex_name: None,
        scalars: &[Scalar::S, Scalar::D, Scalar::C, Scalar::Z],
        is_in_r: false,
        params: &[],
        real_params: &[],
        jobs: [b"N", b"N"],
        has_one_transpose: false,
        dimensions: |given, _| given,
        volume: |dimensions| dimensions,
        operands: |_| [Operand::NONE; OPERANDS],
        is_valid: |_| true,
        is_supported: |_| true,
        enough_work: |_| usize::MAX,
        rescales: false,
        flops: |call| 2.0 * call.real_dimensions().iter().product::<f64>(),
        speed: Speed { cpu_share: 1.0, max_cores: f64::MAX, gpu_share: 0.8, column_seconds: 0.0 },
        shapes: &[Shape::Square],
        test_dimensions: |dimensions| dimensions,
        test_matrix: TestMatrix::NearIdentity,
        compared: crate::C,
    };

    pub(crate) const LAPACK: Self = Self {
        speed: Speed { cpu_share: 0.5, gpu_share: 0.4, column_seconds: 4e-6, ..Self::BLAS.speed },
        compared: crate::A,
        ..Self::BLAS
    };
}
