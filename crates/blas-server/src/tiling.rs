//! Splits a call that does not fit in the GPU's memory into tiles. A pass is one call on tiles that
//! do fit. A chain is the passes that together compute one tile of the result.

use gpuwhy_blas_core::{A, B, C, Call, Family};

use crate::op::{Op, Span, spans};

/// cuBLAS's kernels index with 32 bits, and a copy's pitch has 31.
const MAX_ELEMENTS: usize = i32::MAX as usize;
const MAX_DIMENSION: usize = 1 << 26;
pub(crate) const ALIGNMENT: usize = 256;

/// A matrix's byte offset and leading dimension in the GPU allocation.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Placement {
    pub(crate) offset: usize,
    pub(crate) stride: usize,
}

/// Lays out a call's matrices, and returns their total size. The result comes first, so that it
/// stays in place from one pass to the next.
pub(crate) fn placements(call: &Call) -> ([Placement; 3], usize) {
    let (mut placements, mut offset) = ([Placement::default(); 3], 0usize);
    for (role, extent) in [C, A, B].into_iter().filter_map(|i| Some((i, call.extents()[i]?))) {
        // cuBLAS's fastest kernels need aligned columns, but short runs are slow to copy.
        let stride = if extent.rows < 128 { extent.rows } else { extent.rows.next_multiple_of(8) };
        placements[role] = Placement { offset, stride };
        let bytes = stride * extent.columns * call.routine.scalar.bytes();
        offset += bytes.next_multiple_of(ALIGNMENT);
    }
    (placements, offset)
}

/// The most bytes that a pass needs with this tile size; `None` if they are too large for cuBLAS.
pub(crate) fn bytes_for(call: &Call, tile: usize) -> Option<usize> {
    let [m, n, k] = call.dimensions().map(|dimension| dimension.min(tile));
    let family = call.routine.family;
    if m.max(n).max(k) > MAX_DIMENSION {
        return None;
    }
    let largest = [m * n, m * k, k * n].into_iter().max().unwrap_or(0);
    // Only potri has no form with 64-bit sizes in cuSOLVER.
    if largest > MAX_ELEMENTS / 16 * 15 && (!family.is_lapack() || family == Family::Potri) {
        return None;
    }
    if call.sized([m, n, k]).dimensions() == call.dimensions() {
        return Some(placements(call).1);
    }
    // Off the diagonal every routine becomes a gemm, which may have an extra or transposed matrix.
    let padded = |rows: usize, columns: usize| (rows + 8) * (columns + 8);
    let elements =
        padded(m, n) + padded(m, k) + padded(k, n) + padded(k, k) * usize::from(family.is_sided());
    Some(elements * call.routine.scalar.bytes() + 3 * ALIGNMENT)
}

/// The largest tile of at least `min_tile` that fits in `room` bytes. LAPACK calls are never split.
pub(crate) fn choose_tile(call: &Call, room: usize, min_tile: usize) -> Option<usize> {
    let whole = call.dimensions().into_iter().max()?;
    let min_tile = if call.routine.family.is_lapack() { whole } else { min_tile.min(whole) };
    // Tiles of nearly equal size leave no sliver.
    let counts = std::iter::successors(Some(1usize), |count| Some(count + count.div_ceil(8)));
    let tiles = counts.take_while(|count| *count <= 2 * whole).map(|count| whole.div_ceil(count));
    tiles
        .take_while(|tile| *tile >= min_tile)
        .find(|tile| bytes_for(call, *tile).is_some_and(|bytes| bytes <= room))
}

/// A chain's tile of the result stays on the GPU until the chain ends. A later chain may then read
/// that tile from the program's memory.
pub(crate) fn chains(call: &Call, tile: usize) -> Vec<Vec<Op>> {
    let (op, family) = (Op::whole(*call), call.routine.family);
    let tiles = |length| spans(0..length, tile);
    if family.is_lapack() {
        return vec![vec![op]];
    }
    if family.is_sided() {
        let chains = |panel| sided_chains(op, tile, panel);
        return tiles(op.vectors()).flat_map(chains).collect();
    }
    let blocks =
        tiles(call.n).flat_map(|columns| tiles(call.m).map(move |rows| (rows, columns.clone())));
    blocks
        .filter(|(rows, columns)| family == Family::Gemm || op.is_stored(rows, columns))
        .map(|(rows, columns)| tiles(call.k).flat_map(|k| op.part(&rows, &columns, &k)).collect())
        .collect()
}

fn sided_chains(op: Op, tile: usize, panel: Span) -> Vec<Vec<Op>> {
    let (family, alpha) = (op.call.routine.family, op.call.alpha);
    let chain = |target: Span| {
        let others = spans(0..op.call.k, tile).filter(|source| *source != target);
        let others = others.filter_map(|source| op.sided_part(&target, &source, &panel));
        let diagonal = op.sided_part(&target, &target, &panel);
        if family != Family::Trsm {
            return diagonal.into_iter().chain(others.map(Op::adding)).collect();
        }
        // What is already solved is subtracted first, and alpha is applied once.
        let mut unapplied = Some(alpha);
        let mut next = || unapplied.take().unwrap_or(Call::ONE);
        let mut chain: Vec<Op> = others.map(|other| other.scaled([-1.0, 0.0], next())).collect();
        chain.extend(diagonal.map(|solve| solve.scaled(next(), Call::ZERO)));
        chain
    };
    let mut chains: Vec<Vec<Op>> = spans(0..op.call.k, tile).map(chain).collect();
    // trsm needs the tiles that it depends on solved, and trmm needs them unchanged.
    let depends_on_earlier = op.sided_part(&(1..2), &(0..1), &panel).is_some();
    if depends_on_earlier != (family == Family::Trsm) {
        chains.reverse();
    }
    chains
}

#[cfg(test)]
mod tests {
    use gpuwhy_blas_core::{Routine, Side, Transpose};

    use super::*;

    #[test]
    fn every_pass_fits_in_the_memory_that_was_reserved() {
        for routine in Routine::all().filter(|routine| !routine.family.is_lapack()) {
            for (dimensions, side, trans) in [
                ([1001, 130, 777], Side::Left, Transpose::No),
                ([3, 1500, 5], Side::Right, Transpose::Yes),
                ([129, 129, 3001], Side::Right, Transpose::No),
            ] {
                let call = Call { side, transpose: [trans; 2], ..Call::plain(routine, dimensions) };
                let call = call.sized(dimensions);
                let tile = choose_tile(&call, 1 << 20, 1).unwrap();
                let reserved = bytes_for(&call, tile).unwrap();
                let needs =
                    chains(&call, tile).into_iter().flatten().map(|op| placements(&op.call).1);
                assert!(needs.max().unwrap() <= reserved && reserved <= 1 << 20, "{call:?}");
            }
        }
    }

    #[test]
    fn what_cublas_cannot_index_is_tiled_and_a_factorisation_is_not() {
        let call = |name, size| Call::plain(Routine::named(name).unwrap(), [size; 3]);
        assert_eq!(choose_tile(&call("sgemm", 60_000), 80 << 30, 2048), Some(30_000));
        assert_eq!(choose_tile(&call("dgetrf", 60_000), 80 << 30, 2048), Some(60_000));
        assert_eq!(choose_tile(&call("dgetrf", 60_000), 8 << 30, 2048), None);
        assert_eq!(choose_tile(&call("dgemm", 8192), 20 << 20, 2048), None);
    }
}
