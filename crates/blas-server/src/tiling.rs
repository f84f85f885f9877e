//! Splits a level-3 call that does not fit in a GPU's memory, or that several GPUs share, into tiles.
//! A pass is one call on tiles that do fit. A chain is the passes that together compute one tile of
//! the result. A share is chains that must run in order, and depend on no others.

use gpuwhy_blas_core::cublas::MAX_ELEMENTS;
use gpuwhy_blas_core::{Call, Family};

use crate::memory::{ALIGNMENT, placements};
use crate::op::{Op, Span, spans};

/// A copy's pitch has 31 bits.
pub(crate) const MAX_DIMENSION: usize = 1 << 26;

pub(crate) type Share = Vec<Vec<Op>>;

/// The most bytes that a pass needs with this tile size; `None` if they are too large for cuBLAS.
pub(crate) fn bytes_for(call: &Call, tile: usize) -> Option<usize> {
    let [m, n, k] = call.dimensions().map(|dimension| dimension.min(tile));
    let family = call.routine.family;
    if m.max(n).max(k) > MAX_DIMENSION || (m * n).max(m * k).max(k * n) > MAX_ELEMENTS {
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

/// The largest tile of at least `min_tile` that fits in `room` bytes.
pub(crate) fn choose_tile(call: &Call, room: usize, min_tile: usize) -> Option<usize> {
    let whole = call.dimensions().into_iter().max()?;
    let min_tile = min_tile.min(whole);
    // Tiles of nearly equal size leave no sliver.
    let counts = std::iter::successors(Some(1usize), |count| Some(count + count.div_ceil(8)));
    let tiles = counts.take_while(|count| *count <= 2 * whole).map(|count| whole.div_ceil(count));
    tiles
        .take_while(|tile| *tile >= min_tile)
        .find(|tile| bytes_for(call, *tile).is_some_and(|bytes| bytes <= room))
}

/// At least a share for each GPU, if the result is large enough. A chain's tile of the result stays
/// on the GPU until the chain ends. A later chain may then read that tile from the program's memory.
pub(crate) fn shares(call: &Call, tile: usize, gpus: usize) -> Vec<Share> {
    let (op, family) = (Op::whole(*call), call.routine.family);
    let tiles =
        |length: usize, at_least: usize| spans(0..length, tile.min(length.div_ceil(at_least)));
    if family.is_sided() {
        return tiles(op.vectors(), gpus).map(|panel| sided_chains(op, tile, panel)).collect();
    }
    // A product is cut across its longer side, and a triangle into squares.
    let [down, across] = match family {
        Family::Gemm if call.m > call.n => [gpus, 1],
        Family::Gemm => [1, gpus],
        _ => [gpus; 2],
    };
    let column = |columns: Span| tiles(call.m, down).map(move |rows| (rows, columns.clone()));
    let chain =
        |(rows, columns)| tiles(call.k, 1).flat_map(|k| op.part(&rows, &columns, &k)).collect();
    (tiles(call.n, across).flat_map(column))
        .filter(|(rows, columns)| family == Family::Gemm || op.is_stored(rows, columns))
        .map(|block| vec![chain(block)])
        .collect()
}

fn sided_chains(op: Op, tile: usize, panel: Span) -> Share {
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
                let passes = shares(&call, tile, 1).concat().concat();
                let needs = passes.iter().map(|op| placements(&op.call).1);
                assert!(needs.max().unwrap() <= reserved && reserved <= 1 << 20, "{call:?}");
            }
        }
    }

    #[test]
    fn every_routine_has_a_share_for_each_gpu() {
        for routine in Routine::all().filter(|routine| !routine.family.is_lapack()) {
            let call = Call::plain(routine, [900, 700, 500]);
            assert_eq!(shares(&call, 900, 1).concat().concat(), [Op::whole(call)]);
            assert!(shares(&call, 900, 3).len() >= 3, "{routine}");
        }
    }

    #[test]
    fn what_cublas_cannot_index_is_tiled() {
        let call = |name, size| Call::plain(Routine::named(name).unwrap(), [size; 3]);
        assert_eq!(choose_tile(&call("sgemm", 60_000), 80 << 30, 2048), Some(30_000));
        assert_eq!(choose_tile(&call("dgemm", 8192), 20 << 20, 2048), None);
    }
}
