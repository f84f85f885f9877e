//! Estimates the norm of a matrix that is known only by its products with vectors.

use crate::gpu::Result;

/// As in LAPACK, so that both stop at the same estimate.
const MAX_ROUNDS: usize = 4;

/// Hager's and Higham's estimate of a matrix's 1-norm, from its products with vectors: it climbs
/// from column to column along the gradient. `apply` is told whether to use the transpose.
pub(crate) fn estimate_norm(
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
