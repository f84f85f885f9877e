//! gecon, which cuSOLVER lacks: estimates a matrix's condition number from its LU factors. R's and
//! SciPy's `solve` call it, and on the CPU it takes longer than the solve does on the GPU.

use gpuwhy_blas_core::{A, C, Call, Family, Transpose, Triangle};
use gpuwhy_cuda::Direction;

use crate::Result;
use crate::device::Device;
use crate::kernels::Memory;
use crate::op::Op;
use crate::tiling::Placement;

/// As in LAPACK, so that both stop at the same estimate.
const MAX_ROUNDS: usize = 4;
/// Below this many epsilons programs treat the matrix as singular, so the CPU's result is used.
const NEARLY_SINGULAR: f64 = 100.0;

/// The reciprocal condition number, from factors already uploaded as A. `None` leaves the matrix to
/// the CPU, whose routine scales it to avoid overflow.
pub(crate) fn reciprocal(device: &Device, call: &Call, memory: &Memory) -> Result<Option<f64>> {
    let mut memory = *memory;
    memory.placements[C] = Placement { offset: memory.workspace - memory.base, stride: call.n };
    let mut is_finite = true;
    let inverse_norm = estimate_norm(call.n, |vector, is_transposed| {
        let is_transposed = is_transposed != (call.transpose[A] == Transpose::Yes);
        let transpose = [if is_transposed { Transpose::Yes } else { Transpose::No }; 2];
        let solution = solve(device, &Call { transpose, ..*call }, &memory, vector)?;
        is_finite &= solution.iter().all(|value| value.is_finite());
        Ok(solution)
    })?;
    let epsilon = if call.routine.scalar.is_double() { f64::EPSILON } else { f32::EPSILON.into() };
    let reciprocal = 1.0 / inverse_norm / call.alpha[0];
    let is_usable = is_finite && reciprocal.is_finite() && reciprocal > NEARLY_SINGULAR * epsilon;
    Ok(is_usable.then_some(reciprocal))
}

/// Solves LUx = `vector`, transposed as `call` says, with two triangular solves on the GPU.
fn solve(device: &Device, call: &Call, memory: &Memory, vector: &[f64]) -> Result<Vec<f64>> {
    let mut bytes = call.routine.scalar.encode(vector.iter().copied());
    device.copy_sync(&mut bytes, memory.workspace, Direction::ToDevice)?;
    let triangles = match call.transpose[A] {
        Transpose::No => [Triangle::Lower, Triangle::Upper],
        _ => [Triangle::Upper, Triangle::Lower],
    };
    for triangle in triangles {
        let unit_diagonal = triangle == Triangle::Lower;
        let step = Call { triangle, unit_diagonal, n: 1, alpha: Call::ONE, ..*call };
        device.blas.launch(&Op::whole(step).as_family(Family::Trsm), 0, memory)?;
    }
    device.copy_sync(&mut bytes, memory.workspace, Direction::ToHost)?;
    Ok(call.routine.scalar.decode(&bytes))
}

/// Hager's and Higham's estimate of a matrix's 1-norm, from its products with vectors: it climbs
/// from column to column along the gradient. `apply` is told whether to use the transpose.
fn estimate_norm(
    order: usize,
    mut apply: impl FnMut(&[f64], bool) -> Result<Vec<f64>>,
) -> Result<f64> {
    let norm = |vector: &[f64]| vector.iter().map(|value| value.abs()).sum::<f64>();
    let signs_of = |vector: &[f64]| -> Vec<f64> {
        vector.iter().map(|value| if *value > 0.0 { 1.0 } else { -1.0 }).collect()
    };
    let mean = apply(&vec![1.0 / order as f64; order], false)?;
    let (mut estimate, mut signs, mut column) = (norm(&mean), signs_of(&mean), None::<usize>);
    if order == 1 {
        return Ok(estimate);
    }
    for _ in 0..MAX_ROUNDS {
        let gradient = apply(&signs, true)?;
        let by_size = |a: &usize, b: &usize| gradient[*a].abs().total_cmp(&gradient[*b].abs());
        let steepest = (0..order).rev().max_by(by_size).unwrap_or(0);
        if column.replace(steepest).is_some_and(|last| gradient[last] == gradient[steepest].abs()) {
            break;
        }
        let unit: Vec<f64> = (0..order).map(|row| f64::from(row == steepest)).collect();
        let found = apply(&unit, false)?;
        let has_stalled = signs_of(&found) == signs || norm(&found) <= estimate;
        (estimate, signs) = (norm(&found), signs_of(&found));
        if has_stalled {
            break;
        }
    }
    // This vector catches the matrices on which climbing is known to fail.
    let growing = |row: usize| [1.0, -1.0][row % 2] * (1.0 + row as f64 / (order - 1) as f64);
    let last = apply(&(0..order).map(growing).collect::<Vec<_>>(), false)?;
    Ok(estimate.max(2.0 * norm(&last) / (3 * order) as f64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_finds_the_largest_column_sum() {
        let matrix = [[1.0, -7.0, 2.0], [0.0, 3.0, 1.0], [4.0, -1.0, 1.0]];
        let estimate = estimate_norm(3, |x, is_transposed| {
            let at = |i: usize, j: usize| if is_transposed { matrix[j][i] } else { matrix[i][j] };
            Ok((0..3).map(|i| (0..3).map(|j| at(i, j) * x[j]).sum()).collect())
        });
        assert_eq!(estimate, Ok(11.0));
    }
}
