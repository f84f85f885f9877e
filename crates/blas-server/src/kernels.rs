//! Turns an `Op` into a call of cuBLAS or cuSOLVER.
#![allow(unsafe_code, reason = "their arguments are addresses on the device")]

use std::path::PathBuf;

use gpuwhy_blas_core::{A, B, C, Call, Family, Param, Routine};
use gpuwhy_cuda::{Context, Create, MathLibrary, Stream};

use crate::op::{Op, View};
use crate::schedule::COMPUTE_STREAMS;
use crate::tiling::Placement;
use crate::{Check, Result, libraries};

/// The GPU addresses of a pass's matrices, and of LAPACK's other arguments.
#[derive(Clone, Copy)]
pub(crate) struct Memory {
    pub(crate) base: usize,
    pub(crate) placements: [Placement; 3],
    pub(crate) info: usize,
    pub(crate) pivots: usize,
    pub(crate) workspace: usize,
    pub(crate) workspace_bytes: usize,
}

impl Memory {
    /// The address of an element of that many bytes, and its matrix's leading dimension.
    pub(crate) fn locate(&self, view: View, element_bytes: usize) -> [usize; 2] {
        let Placement { offset, stride } = self.placements[view.matrix];
        [self.base + offset + (view.column * stride + view.row) * element_bytes, stride]
    }

    fn operand(&self, op: &Op, role: usize) -> [usize; 2] {
        self.locate(op.views[role], op.call.routine.scalar.bytes())
    }
}

pub(crate) struct Blas {
    library: MathLibrary,
    pub(crate) file: PathBuf,
    pub(crate) streams: [Stream; COMPUTE_STREAMS],
    /// One for each stream.
    handles: Vec<usize>,
}

impl Blas {
    /// A handle's default mode computes in the full precision of the type.
    pub(crate) fn new(context: &Context, files: &[PathBuf], driver_major: u32) -> Result<Self> {
        let stream = || context.stream().check("cuStreamCreate");
        let streams = [stream()?, stream()?];
        let (library, file) = libraries::cublas(files, driver_major)?;
        let handle = |stream: &Stream| -> Result<usize> {
            let handle = library.create(Create::Cublas).check("cublasCreate")?;
            // SAFETY: both handles are live.
            unsafe { run(&library, "cublasSetStream_v2", &[handle, stream.address()]) }?;
            Ok(handle)
        };
        let handles = streams.iter().map(handle).collect::<Result<_>>()?;
        Ok(Self { library, file, streams, handles })
    }

    /// cuBLAS takes the arguments in Fortran's order.
    pub(crate) fn launch(&self, op: &Op, stream: usize, memory: &Memory) -> Result<()> {
        let call = &op.call;
        let Routine { family, scalar } = call.routine;
        let doubles = Scalars([call.alpha, call.beta]);
        let singles = Scalars(doubles.0.map(|value| value.map(|part| part as f32)));
        let address_of = |i: usize| match scalar.is_double() {
            true => doubles.0[i].as_ptr() as usize,
            false => singles.0[i].as_ptr() as usize,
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
            Param::Alpha => address_of(0),
            Param::Beta => address_of(1),
            Param::A => memory.operand(op, A)[0],
            Param::Lda => memory.operand(op, A)[1],
            Param::B => memory.operand(op, B)[0],
            Param::Ldb => memory.operand(op, B)[1],
            Param::C => memory.operand(op, C)[0],
            Param::Ldc => memory.operand(op, C)[1],
            Param::Pivots | Param::Norm | Param::Condition | Param::Work | Param::Info => 0,
        };
        let mut words = vec![self.handles[stream]];
        words.extend(family.params().iter().map(word));
        // cuBLAS's trmm has a separate output, which may be the input.
        if family == Family::Trmm {
            words.extend(memory.operand(op, C));
        }
        let name = format!("cublas{}{family}_v2", scalar.letter().to_ascii_uppercase());
        // SAFETY: the op lies inside its matrices, and alpha and beta are read before it returns.
        unsafe { run(&self.library, &name, &words) }
    }
}

/// Alpha and beta, aligned as cuDoubleComplex requires.
#[repr(C, align(16))]
struct Scalars<T>([[T; 2]; 2]);

pub(crate) struct Solver {
    library: MathLibrary,
    handle: usize,
    parameters: usize,
    host_workspace: Vec<u64>,
}

impl Solver {
    pub(crate) fn new(blas: &Blas) -> Result<Self> {
        let library = libraries::cusolver(&blas.file)?;
        let create = |what: Create| library.create(what).check(what.into());
        let (handle, parameters) = (create(Create::Cusolver)?, create(Create::CusolverParameters)?);
        // SAFETY: both handles are live.
        unsafe { run(&library, "cusolverDnSetStream", &[handle, blas.streams[0].address()]) }?;
        Ok(Self { library, handle, parameters, host_workspace: Vec::new() })
    }

    /// The cuSOLVER function's name, and its arguments up to the matrix's leading dimension.
    fn leading_arguments(&self, call: &Call, [matrix, stride]: [usize; 2]) -> (String, Vec<usize>) {
        let (Routine { family, scalar }, uplo) = (call.routine, call.triangle as usize);
        let first = if family == Family::Getrf { call.m } else { uplo };
        match family {
            Family::Potri => (
                format!("cusolverDn{}potri", scalar.letter().to_ascii_uppercase()),
                vec![self.handle, uplo, call.n, matrix, stride],
            ),
            _ => (
                format!("cusolverDnX{family}"),
                vec![self.handle, self.parameters, first, call.n, data_type(call), matrix, stride],
            ),
        }
    }

    /// For getrf, potrf or potri: allocates the host workspace, and returns the GPU one's size.
    pub(crate) fn prepare(&mut self, call: &Call, stride: usize) -> Result<usize> {
        let (name, mut words) = self.leading_arguments(call, [0, stride]);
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

    pub(crate) fn launch(&mut self, op: &Op, memory: &Memory) -> Result<()> {
        let (call, data_type) = (&op.call, data_type(&op.call));
        let Memory { info, pivots, workspace, workspace_bytes, .. } = *memory;
        let element_bytes = call.routine.scalar.bytes();
        let on_host = [self.host_workspace.as_mut_ptr() as usize, 8 * self.host_workspace.len()];
        let workspaces = [data_type, workspace, workspace_bytes, on_host[0], on_host[1]];
        let (name, mut words) = self.leading_arguments(call, memory.operand(op, C));
        match call.routine.family {
            Family::Potri => words.extend([workspace, workspace_bytes / element_bytes]),
            Family::Potrf => words.extend(workspaces),
            Family::Getrf => words.extend([pivots].iter().chain(&workspaces)),
            // getrs shares only the two handles with the others.
            _ => {
                let ([a, lda], [b, ldb]) = (memory.operand(op, A), memory.operand(op, C));
                words.truncate(2);
                words.extend([call.transpose[A] as usize, call.m, call.n]);
                words.extend([data_type, a, lda, pivots, data_type, b, ldb]);
            }
        }
        words.push(info);
        // SAFETY: the op lies inside its matrices, and the workspaces are those of `prepare`.
        unsafe { run(&self.library, &name, &words) }
    }
}

/// CUDA_R_32F or CUDA_R_64F.
fn data_type(call: &Call) -> usize {
    call.routine.scalar.is_double().into()
}

/// # Safety
/// As for `MathLibrary::call`.
unsafe fn run(library: &MathLibrary, function: &str, words: &[usize]) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { library.call(function, words) }.check(function)
}
