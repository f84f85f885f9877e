//! A matrix on the GPU, and how it and the other arguments are passed to cuBLAS and cuSOLVER.

use std::ops::Range;

use crate::{Job, Scalar, Side, Transpose, Triangle};

#[derive(Clone, Copy)]
pub struct Matrix {
    pub address: usize,
    pub rows: usize,
    pub columns: usize,
    /// The leading dimension.
    pub stride: usize,
    pub scalar: Scalar,
}

/// It is passed without a leading dimension.
pub(crate) struct Vector(Matrix);

impl Matrix {
    pub(crate) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let address =
            self.address + (columns.start * self.stride + rows.start) * self.scalar.bytes();
        Self { address, rows: rows.len(), columns: columns.len(), ..self }
    }

    pub(crate) fn top(self, rows: usize) -> Self {
        Self { rows, ..self }
    }

    pub(crate) fn below(self, rows: usize) -> Self {
        self.part(rows..self.rows, 0..self.columns)
    }

    pub(crate) fn left(self, columns: usize) -> Self {
        Self { columns, ..self }
    }

    pub(crate) fn as_vector(self) -> Vector {
        Vector(self)
    }
}

/// The number of a `cudaDataType`.
pub(super) fn data_type(scalar: Scalar) -> usize {
    [0, 1, 4, 5][scalar as usize]
}

pub(crate) trait Argument {
    /// In cuSOLVER's 64-bit interface, which `is_typed`, an array follows its type.
    fn words(&self, is_typed: bool) -> Vec<usize>;

    /// How far into an array a function must index.
    fn elements(&self) -> usize {
        0
    }
}

impl Argument for Matrix {
    fn words(&self, is_typed: bool) -> Vec<usize> {
        [self.as_vector().words(is_typed), vec![self.stride]].concat()
    }

    fn elements(&self) -> usize {
        self.stride * self.columns
    }
}

impl Argument for Vector {
    fn words(&self, is_typed: bool) -> Vec<usize> {
        is_typed.then(|| data_type(self.0.scalar)).into_iter().chain([self.0.address]).collect()
    }
}

impl Argument for Job {
    fn words(&self, _: bool) -> Vec<usize> {
        vec![usize::from(*self != Job::None)]
    }
}

macro_rules! passed_as_number {
    ($($kind:ty),*) => {
        $(impl Argument for $kind {
            fn words(&self, _: bool) -> Vec<usize> {
                vec![*self as usize]
            }
        })*
    };
}
passed_as_number!(usize, Side, Triangle, Transpose);
