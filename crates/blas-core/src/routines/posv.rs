//! Solves a positive definite system.

use super::prelude::*;
use super::{gesv, potrf, potrs};

pub(super) const POSV: Description = Description {
    name: "posv",
    volume: gesv::GESV.volume,
    operands: |call| {
        let (a, b) = (call.triangle_of(call.m), Extent::full(call.m, call.n));
        Operand::list([a, b].map(Operand::in_place))
    },
    flops: |call| {
        let [m, n, _] = call.real_dimensions();
        2.0 * m * m * (n + m / 6.0)
    },
    ..potrs::POTRS
};

pub(super) fn compute(gpu: &Gpu, call: &Call) -> Result<Results> {
    potrf::compute(gpu, call)?;
    potrs::compute(gpu, call)
}
