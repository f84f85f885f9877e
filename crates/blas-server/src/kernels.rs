//! Turns an `Op` into a call of cuBLAS or cuSOLVER.
#![allow(unsafe_code, reason = "their arguments are addresses on the device")]

use gpuwhy_blas_core::{A, B, C, Call, Family, Param, Routine};
use gpuwhy_cuda::{Create, MathLibrary, Stream};

use crate::libraries::{self, Cublas};
use crate::op::Op;
use crate::schedule::LANES;
use crate::tiling::Window;
use crate::{Failure, Named};

/// Where a pass has its data on the device.
#[derive(Clone, Copy)]
pub(crate) struct Memory {
    pub base: usize,
    pub windows: [Window; 3],
    pub info: usize,
    pub pivots: usize,
    pub workspace: usize,
    pub workspace_bytes: usize,
}

impl Memory {
    pub(crate) fn address(
        &self,
        matrix: usize,
        row: usize,
        column: usize,
        element: usize,
    ) -> usize {
        let Window { offset, stride } = self.windows[matrix];
        self.base + offset + (column * stride + row) * element
    }

    /// The address and the leading dimension of one of the op's matrices.
    fn operand(&self, op: &Op, role: usize) -> [usize; 2] {
        let (view, element) = (op.views[role], op.call.routine.scalar.bytes());
        [
            self.address(view.matrix, view.row, view.column, element),
            self.windows[view.matrix].stride,
        ]
    }
}

pub(crate) struct Blas {
    pub cublas: Cublas,
    handles: Vec<usize>,
}

impl Blas {
    /// A handle's default mode computes in the full precision of the type.
    pub(crate) fn new(cublas: Cublas, lanes: &[Stream; LANES]) -> Result<Self, Failure> {
        let library = &cublas.library;
        let handle = |stream: &Stream| -> Result<usize, Failure> {
            let handle = library.create(Create::Cublas).named("cublasCreate")?;
            // SAFETY: both handles are live.
            unsafe { run(library, "cublasSetStream_v2", &[handle, stream.address()]) }?;
            Ok(handle)
        };
        Ok(Self { handles: lanes.iter().map(handle).collect::<Result<_, _>>()?, cublas })
    }

    /// cuBLAS takes the arguments in Fortran's order.
    pub(crate) fn launch(&self, op: &Op, lane: usize, memory: &Memory) -> Result<(), Failure> {
        let call = &op.call;
        let Routine { family, scalar } = call.routine;
        let doubles = Factors([call.alpha, call.beta]);
        let singles = Factors(doubles.0.map(|factor| factor.map(|part| part as f32)));
        let factor = |at: usize| match scalar.is_double() {
            true => doubles.0[at].as_ptr() as usize,
            false => singles.0[at].as_ptr() as usize,
        };
        let word = |param: &Param| match param {
            Param::Side => call.side as usize,
            Param::Uplo => call.triangle as usize,
            Param::TransA => call.transpose[A] as usize,
            Param::TransB => call.transpose[B] as usize,
            Param::Diag => call.unit_diagonal.into(),
            Param::M => call.m,
            Param::N => call.n,
            Param::K => call.k,
            Param::Alpha => factor(0),
            Param::Beta => factor(1),
            Param::A => memory.operand(op, A)[0],
            Param::Lda => memory.operand(op, A)[1],
            Param::B => memory.operand(op, B)[0],
            Param::Ldb => memory.operand(op, B)[1],
            Param::C => memory.operand(op, C)[0],
            Param::Ldc => memory.operand(op, C)[1],
            Param::Pivots | Param::Norm | Param::Condition | Param::Work | Param::Info => 0,
        };
        let mut words = vec![self.handles[lane]];
        words.extend(family.params().iter().map(word));
        // Its trmm has a separate output, which may be the input.
        if family == Family::Trmm {
            words.extend(memory.operand(op, C));
        }
        let name = format!("cublas{}{}_v2", scalar.letter().to_ascii_uppercase(), family.name());
        // SAFETY: the op lies inside its windows, and the factors are read before it returns.
        unsafe { run(&self.cublas.library, &name, &words) }
    }
}

/// cuDoubleComplex is aligned to 16 bytes.
#[repr(C, align(16))]
struct Factors<T>([[T; 2]; 2]);

pub(crate) struct Solver {
    library: MathLibrary,
    handle: usize,
    parameters: usize,
    host_workspace: Vec<u64>,
}

impl Solver {
    pub(crate) fn new(blas: &Blas, stream: Stream) -> Result<Self, Failure> {
        let library = libraries::cusolver(&blas.cublas.file)?;
        let create = |what: Create| library.create(what).named(what.function());
        let (handle, parameters) = (create(Create::Cusolver)?, create(Create::CusolverParameters)?);
        // SAFETY: both handles are live.
        unsafe { run(&library, "cusolverDnSetStream", &[handle, stream.address()]) }?;
        Ok(Self { library, handle, parameters, host_workspace: Vec::new() })
    }

    /// The function that factorises or inverts, and its arguments up to the matrix's stride.
    fn start_of(&self, call: &Call, [matrix, stride]: [usize; 2]) -> (String, Vec<usize>) {
        let (Routine { family, scalar }, uplo) = (call.routine, call.triangle as usize);
        let first = if family == Family::Getrf { call.m } else { uplo };
        match family {
            Family::Potri => (
                format!("cusolverDn{}potri", scalar.letter().to_ascii_uppercase()),
                vec![self.handle, uplo, call.n, matrix, stride],
            ),
            _ => (
                format!("cusolverDnX{}", family.name()),
                vec![self.handle, self.parameters, first, call.n, data_type(call), matrix, stride],
            ),
        }
    }

    /// Reserves the host's workspace for a getrf, potrf or potri, and returns the device's bytes.
    pub(crate) fn prepare(&mut self, call: &Call, stride: usize) -> Result<usize, Failure> {
        let (name, mut words) = self.start_of(call, [0, stride]);
        let (mut on_device, mut on_host, mut elements) = (0usize, 0usize, 0i32);
        match call.routine.family {
            Family::Potri => words.push(&raw mut elements as usize),
            _ => words.extend([data_type(call), &raw mut on_device as _, &raw mut on_host as _]),
        }
        // SAFETY: it writes those sizes, and does not read the matrix.
        unsafe { run(&self.library, &format!("{name}_bufferSize"), &words) }?;
        self.host_workspace.resize(on_host.div_ceil(8), 0);
        Ok(on_device + elements.max(0) as usize * call.routine.scalar.bytes())
    }

    pub(crate) fn launch(&mut self, op: &Op, memory: &Memory) -> Result<(), Failure> {
        let (call, kind) = (&op.call, data_type(&op.call));
        let Memory { info, pivots, workspace, workspace_bytes, .. } = *memory;
        let on_host = [self.host_workspace.as_mut_ptr() as usize, 8 * self.host_workspace.len()];
        let workspaces = [kind, workspace, workspace_bytes, on_host[0], on_host[1]];
        let (name, mut words) = self.start_of(call, memory.operand(op, C));
        match call.routine.family {
            Family::Potri => {
                words.extend([workspace, workspace_bytes / call.routine.scalar.bytes()])
            }
            Family::Potrf => words.extend(workspaces),
            Family::Getrf => words.extend([pivots].iter().chain(&workspaces)),
            _ => {
                let ([a, lda], [b, ldb]) = (memory.operand(op, A), memory.operand(op, C));
                words.truncate(2);
                words.extend([call.transpose[A] as usize, call.m, call.n]);
                words.extend([kind, a, lda, pivots, kind, b, ldb]);
            }
        }
        words.push(info);
        // SAFETY: the op lies inside its windows, and the workspaces are those of `prepare`.
        unsafe { run(&self.library, &name, &words) }
    }
}

/// CUDA_R_32F or CUDA_R_64F.
fn data_type(call: &Call) -> usize {
    call.routine.scalar.is_double().into()
}

/// # Safety
/// As for `MathLibrary::call`.
unsafe fn run(library: &MathLibrary, function: &str, words: &[usize]) -> Result<(), Failure> {
    // SAFETY: the caller's promise.
    unsafe { library.call(function, words) }.named(function)
}
