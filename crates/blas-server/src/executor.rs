//! Executes one request, unless it is better left to the CPU.

use std::sync::atomic::Ordering::Relaxed;

use gpuwhy_blas_core::gpu::{Results, Stop};
use gpuwhy_blas_core::protocol::{Reply, Request};
use gpuwhy_blas_core::{OPERANDS, Outcome, Scalar, settings};
use gpuwhy_cuda::Driver;

use crate::device::Device;
use crate::{lapack, level_3};

/// For a backup larger than this, the host's free memory is checked first.
const LARGE_BACKUP_BYTES: f64 = 64e6;

pub(crate) struct Executor<'a> {
    driver: &'a Driver,
    /// The first one's context is current.
    devices: Vec<Device<'a>>,
    host_free_bytes: fn() -> u64,
}

/// An environment variable that is set, and lets cuBLAS compute in lower precision.
fn lowers_precision(scalar: Scalar) -> Option<&'static str> {
    let names: &[&str] = match scalar.is_double() {
        true => &["CUBLAS_EMULATE_DOUBLE_PRECISION"],
        false => &["NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULATE_SINGLE_PRECISION"],
    };
    names.iter().copied().find(|name| settings::is_on(name))
}

impl<'a> Executor<'a> {
    pub(crate) fn new(
        driver: &'a Driver,
        devices: Vec<Device<'a>>,
        host_free_bytes: fn() -> u64,
    ) -> Self {
        Self { driver, devices, host_free_bytes }
    }

    pub(crate) fn free_memory(&mut self) {
        self.devices.iter_mut().for_each(|device| device.arena.get_mut().free());
    }

    pub(crate) fn execute(&mut self, request: &Request) -> Reply {
        let (call, first) = (&request.call, &self.devices[0]);
        if let Some(name) = lowers_precision(call.routine.scalar) {
            let reason = format!("{name} could lower the precision");
            return Err(Stop::Declined(Outcome::Precision, Some(reason)));
        }
        let in_place = call.routine.family.works_in_place();
        let backup = call.bytes(|operand| operand.overwritten().filter(|_| in_place));
        if backup > LARGE_BACKUP_BYTES && backup > (self.host_free_bytes)() as f64 {
            return Err(Outcome::NoRoom.into());
        }
        (0..OPERANDS).for_each(|operand| first.queue.magnitude(operand).store(0, Relaxed));
        match call.routine.family.is_lapack() {
            true => lapack::execute(first, request),
            false => level_3::execute(self.driver, &mut self.devices, request)
                .map(|()| Results::default()),
        }
    }
}
