//! The GPU as a LAPACK routine's algorithm sees it: matrices in its memory, and the functions of
//! cuBLAS and cuSOLVER on them. The GPU process provides the `Backend`.

mod argument;
mod blas;
mod solver;

use serde::{Deserialize, Serialize};

pub use argument::Matrix;

use crate::{OPERANDS, Outcome, Scalar, Transpose};

/// Why a call did not finish on the GPU.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Stop {
    /// This call must run on the CPU, but later ones may use the GPU.
    Declined(Outcome, Option<String>),
    /// The GPU process exits after this.
    Failed(String),
}

impl From<Outcome> for Stop {
    fn from(outcome: Outcome) -> Self {
        Self::Declined(outcome, None)
    }
}

impl From<String> for Stop {
    fn from(reason: String) -> Self {
        Self::Failed(reason)
    }
}

pub type Result<T> = std::result::Result<T, Stop>;

pub fn singular_unless(condition: bool) -> Result<()> {
    if condition { Ok(()) } else { Err(Outcome::Singular.into()) }
}

/// What LAPACK returns beside its operands.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Results {
    pub pivots: Vec<i64>,
    pub condition: f64,
    /// The rank, or the number of eigenvalues found.
    pub count: usize,
}

/// All work goes to one stream. Addresses are the device's.
pub trait Backend {
    /// The memory lasts until the call ends.
    fn allocate(&self, bytes: usize) -> Result<usize>;
    /// Gives back the latest allocation.
    fn release(&self, address: usize);
    fn upload(&self, bytes: &[u8], address: usize) -> Result<()>;
    /// Waits for all earlier work.
    fn download(&self, address: usize, bytes: usize) -> Result<Vec<u8>>;
    /// Calls a function of cuBLAS or cuSOLVER, whose `words` follow the handles.
    fn call(&self, function: &str, words: &[usize]) -> Result<()>;
}

pub struct Gpu<'a> {
    pub backend: &'a dyn Backend,
    pub scalar: Scalar,
    /// The call's operands, with its inputs in them.
    pub operands: [Matrix; OPERANDS],
    /// The pivots that the call was given.
    pub pivots: &'a [i64],
}

impl Gpu<'_> {
    /// The transpose, which for complex numbers is the conjugate one.
    pub(crate) fn adjoint(&self) -> Transpose {
        if self.scalar.is_complex() { Transpose::Conjugate } else { Transpose::Yes }
    }

    /// Without padding, and with any contents.
    pub(crate) fn matrix(&self, rows: usize, columns: usize) -> Result<Matrix> {
        let address = self.backend.allocate(rows * columns * self.scalar.bytes())?;
        Ok(Matrix { address, rows, columns, stride: rows.max(1), scalar: self.scalar })
    }

    pub(crate) fn real_vector(&self, length: usize) -> Result<Matrix> {
        Ok(Matrix { scalar: self.scalar.real(), ..self.matrix(length, 1)? })
    }

    pub(crate) fn vector(&self, values: &[f64]) -> Result<Matrix> {
        let vector = self.matrix(values.len(), 1)?;
        self.write(vector, values).map(|()| vector)
    }

    pub(crate) fn write(&self, vector: Matrix, values: &[f64]) -> Result<()> {
        self.backend.upload(&vector.scalar.elements(values.iter().copied()), vector.address)
    }

    /// A complex element gives two numbers.
    pub(crate) fn read(&self, vector: Matrix) -> Result<Vec<f64>> {
        let bytes = self.backend.download(vector.address, vector.rows * vector.scalar.bytes())?;
        Ok(vector.scalar.decode(&bytes))
    }
}
