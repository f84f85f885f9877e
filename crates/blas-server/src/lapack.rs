//! Runs a LAPACK call: uploads what it reads, lets its algorithm compute, and downloads what it writes.
#![allow(unsafe_code, reason = "cuBLAS and cuSOLVER take addresses on the device")]

use std::sync::atomic::Ordering::Relaxed;

use gpuwhy_blas_core::gpu::{Backend, Gpu, Matrix, Result, Stop, singular_unless};
use gpuwhy_blas_core::protocol::{Reply, Request};
use gpuwhy_blas_core::{Call, Extent, Outcome, Selection};
use gpuwhy_cuda::{Direction, Error};

use crate::Check;
use crate::device::{Device, Solver};
use crate::memory::{Memory, placements};
use crate::op::{Op, View};
use crate::pipeline::{Lane, Pipeline};
use crate::schedule::{Granularity, Schedule};
use crate::tiling::MAX_DIMENSION;

/// In single and double precision, far from where a sum of squares overflows or underflows.
const LARGEST_MODERATE: [f64; 2] = [1e12, 1e100];
const CUSOLVER_ALLOC_FAILED: u32 = 2;

pub(crate) fn execute(device: &Device, request: &Request) -> Reply {
    let solver = device.solver().map_err(|why| Stop::Declined(Outcome::NoCusolver, Some(why)))?;
    let (call, backend) = (&request.call, OnDevice { device, solver });
    if call.m.max(call.n) > MAX_DIMENSION {
        return Err(Outcome::NoRoom.into());
    }
    let (placements, bytes) = placements(call);
    device.arena.borrow_mut().restart(bytes);
    let (op, memory) = (Op::whole(*call), Memory { base: backend.allocate(bytes)?, placements });
    let sizes = Granularity::of(call);
    let schedule = Schedule::of_lapack(*call, sizes);
    let mut pipeline = Pipeline::new((device, Lane::ONLY), schedule, (&op, &memory), true);
    pipeline.run_uploads()?;

    let operands = std::array::from_fn(|index| matrix(call, index, &memory));
    let gpu =
        Gpu { backend: &backend, scalar: call.routine.scalar, operands, pivots: &request.pivots };
    let computed = check_range(device, call).and_then(|()| gpuwhy_blas_core::compute(&gpu, call));
    let results = match computed {
        Err(stop @ Stop::Declined(..)) => return pipeline.abandon().map(|()| Err(stop))?,
        other => other?,
    };
    device.context.synchronize().check("cuCtxSynchronize")?;
    let mut found = *call;
    if let Selection::Values(..) = call.selection {
        found.selection = Selection::Indices(0, results.count);
    }
    pipeline.add_downloads(sizes.all_chunks(&found, |it| it.written.filter(|_| it.read.is_none())));
    pipeline.run()?;
    Ok(results)
}

fn matrix(call: &Call, index: usize, memory: &Memory) -> Matrix {
    let operand = call.operands()[index];
    let Extent { rows, columns, .. } = operand.extent().unwrap_or(Extent::full(0, 0));
    let [address, stride] = memory.locate(View { matrix: index, row: 0, column: 0 }, 0);
    Matrix { address, rows, columns, stride, scalar: operand.scalar(call.routine.scalar) }
}

/// cuSOLVER can turn a NaN into a result that looks valid, where LAPACK propagates it.
fn check_range(device: &Device, call: &Call) -> Result<()> {
    let scalar = call.routine.scalar;
    let largest = LARGEST_MODERATE[usize::from(scalar.is_double())];
    let allowed = match call.routine.description().rescales {
        true => scalar.magnitude(1.0 / largest)..scalar.magnitude(largest),
        false => 0..scalar.magnitude(f64::INFINITY),
    };
    let mut inputs = call.operands().into_iter().enumerate().filter(|(_, it)| it.read.is_some());
    singular_unless(
        inputs.all(|(at, _)| allowed.contains(&device.queue.magnitude(at).load(Relaxed))),
    )
}

struct OnDevice<'a, 'b> {
    device: &'a Device<'b>,
    solver: Solver<'b>,
}

impl OnDevice<'_, '_> {
    fn copy(&self, bytes: &mut [u8], address: usize, direction: Direction) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (context, stream) = (self.device.context, self.device.compute_streams[0].0);
        Ok(context.copy_and_wait(bytes, address as u64, direction, stream).check("cuMemcpy")?)
    }
}

impl Backend for OnDevice<'_, '_> {
    fn allocate(&self, bytes: usize) -> Result<usize> {
        Ok(self.device.arena.borrow_mut().take(bytes)?.ok_or(Outcome::NoRoom)?)
    }

    fn release(&self, address: usize) {
        self.device.arena.borrow_mut().release(address);
    }

    fn upload(&self, bytes: &[u8], address: usize) -> Result<()> {
        self.copy(&mut bytes.to_vec(), address, Direction::ToDevice)
    }

    fn download(&self, address: usize, bytes: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; bytes];
        self.copy(&mut bytes, address, Direction::ToHost).map(|()| bytes)
    }

    fn call(&self, function: &str, words: &[usize]) -> Result<()> {
        let Solver { library, handle, parameters } = self.solver;
        let (library, handles) = match function.strip_prefix("cusolverDn") {
            Some(name) if name.starts_with('X') => (library, vec![handle, parameters]),
            Some(_) => (library, vec![handle]),
            None => (&self.device.libraries.cublas, vec![self.device.compute_streams[0].1]),
        };
        // SAFETY: an algorithm passes what the function's header asks for, and its host memory
        // outlives the call. A mistake there can only harm this process, which the program survives.
        let status = unsafe { library.call(function, &[&handles, words].concat()) };
        let declined =
            |outcome, why: &str| Err(Stop::Declined(outcome, Some(format!("{function} {why}"))));
        match status {
            Err(Error::NoSuchFunction) => declined(Outcome::NoCusolver, "needs a newer cuSOLVER"),
            // As when a workspace's length overflows an int.
            Err(_) if function.ends_with("_bufferSize") => {
                declined(Outcome::Unsupported, "refused a matrix of that size")
            }
            Err(Error::Status(CUSOLVER_ALLOC_FAILED)) => Err(Outcome::NoRoom.into()),
            other => Ok(other.check(function)?),
        }
    }
}
