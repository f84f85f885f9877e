//! Orders one pass in panels, so that uploads, kernels and downloads overlap.

use gpuwhy_blas_core::board::Block;
use gpuwhy_blas_core::{A, B, C, Call, Family, Transpose};

use crate::op::{Op, Span, spans, spans_of};

/// Kernels alternate between streams, so that one's last wave shares the GPU with the next's first.
pub(crate) const LANES: usize = 2;
const PANELS: usize = 16;
/// A product's inner dimension is split if it is this much longer than the others.
const DEEP: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Grain {
    /// The narrowest panel that keeps the GPU busy.
    pub panel: usize,
    /// What the GPU copies at once, and what one thread does.
    pub chunk_elements: usize,
    pub piece_elements: usize,
}

pub(crate) struct Kernel {
    pub op: Op,
    pub lane: usize,
    /// It needs this many of the uploads.
    pub uploads: usize,
}

/// Blocks and views are of the device's windows.
pub(crate) struct Schedule {
    pub uploads: Vec<Block>,
    pub kernels: Vec<Kernel>,
    /// Each with the number of kernels that it needs.
    pub downloads: Vec<(Block, usize)>,
    pub grain: Grain,
    call: Call,
    loads_result: bool,
    stores_result: bool,
}

impl Schedule {
    pub(crate) fn new(call: Call, grain: Grain, loads_result: bool, stores_result: bool) -> Self {
        let (uploads, kernels, downloads) = Default::default();
        let mut schedule =
            Self { uploads, kernels, downloads, call, grain, loads_result, stores_result };
        let (op, family) = (Op::whole(call), call.routine.family);
        match family {
            Family::Gecon => schedule.upload(op.block(A)),
            _ if family.is_lapack() => schedule.factorisation(op),
            _ if family.is_sided() => schedule.sided(op),
            _ if call.k / DEEP >= call.m.max(call.n) => schedule.accumulate(op, PANELS, &[A, B]),
            Family::Gemm => schedule.product(op),
            _ => schedule.rank_update(op),
        }
        schedule
    }

    fn width(&self, length: usize, panels: usize) -> usize {
        let half = self.grain.panel.div_ceil(2);
        length.div_ceil(panels).next_multiple_of(half).max(self.grain.panel)
    }

    /// The smaller matrix stays, and the other passes by in panels. The host's memory is the limit,
    /// so matrices are read in long runs where possible.
    fn product(&mut self, op: Op) {
        let Call { m, n, k, transpose, .. } = op.call;
        let (rows, columns, inner) = (0..m, 0..n, 0..k);
        if m > 2 * n {
            self.upload(op.block(B));
            for panel in spans(m, self.width(m, PANELS)) {
                self.with_operand(A, &op.part(&panel, &columns, &inner));
            }
            return;
        }
        // Each half of A arrives behind a quarter of B. So the GPU has work all along, and the first
        // results leave while the link has nothing else to carry that way.
        let (halves, mut met) = (spans(m, self.width(m, 2).max(8 * self.grain.panel)), 0);
        for half in halves {
            let band = met..n.min(met + self.width(n, 4));
            met = band.end;
            if !band.is_empty() {
                self.upload(op.part(&rows, &band, &inner)[0].block(B));
            }
            if !band.is_empty() && half.start > 0 {
                self.compute(&op.part(&(0..half.start), &band, &inner));
            }
            if transpose[A] == Transpose::No {
                // A launch delays the copies by more than a small kernel's head start gains.
                let part = op.part(&half, &(0..met), &inner)[0];
                let worthwhile = part.call.volume() as usize / self.grain.panel.pow(4);
                self.accumulate(part, worthwhile.clamp(1, PANELS / 2), &[A]);
            } else {
                for panel in spans_of(half, self.width(m, PANELS)) {
                    self.with_operand(A, &op.part(&panel, &(0..met), &inner));
                }
            }
        }
        for panel in spans_of(met..n, self.width(n, PANELS)) {
            self.with_operand(B, &op.part(&rows, &panel, &inner));
        }
    }

    fn with_operand(&mut self, role: usize, parts: &[Op]) {
        self.upload(parts[0].block(role));
        self.compute(parts);
    }

    fn rank_update(&mut self, op: Op) {
        let inner = 0..op.call.k;
        for new in spans(op.call.n, self.width(op.call.n, PANELS)) {
            let (diagonal, old) = (op.part(&new, &new, &inner), 0..new.start);
            self.upload(diagonal[0].block(A));
            self.upload(diagonal[0].block(B));
            self.compute(&diagonal);
            if !old.is_empty() {
                let (rows, columns) =
                    if op.is_stored(&old, &new) { (old, new) } else { (new, old) };
                self.compute(&op.part(&rows, &columns, &inner));
            }
        }
    }

    /// Sums over the inner dimension, as the panels of the `arriving` matrices come in.
    fn accumulate(&mut self, op: Op, panels: usize, arriving: &[usize]) {
        let Call { m, n, k, .. } = op.call;
        self.upload(op.block(C).filter(|_| self.loads_result));
        for inner in spans(k, self.width(k, panels)) {
            for part in op.part(&(0..m), &(0..n), &inner) {
                arriving.iter().for_each(|role| self.upload(part.block(*role)));
                self.launch(part, 0);
            }
        }
        self.download(op.block(C));
    }

    fn sided(&mut self, op: Op) {
        self.upload(op.block(A));
        let (order, width) = (0..op.call.k, 2 * self.width(op.breadth(), PANELS));
        let part = |panel: Span| op.sided_part(&order, &order, &panel);
        for part in spans(op.breadth(), width).filter_map(part) {
            self.with_operand(B, &[part]);
        }
    }

    fn factorisation(&mut self, op: Op) {
        self.upload(op.block(A));
        let mut last = op;
        if op.call.routine.family == Family::Gesv {
            let mut factor = op.as_family(Family::Getrf);
            (factor.call.n, factor.views[C]) = (op.call.m, op.views[A]);
            self.launch(factor, 0);
            self.download(op.block(A));
            last = op.as_family(Family::Getrs);
        }
        self.compute(&[last]);
    }

    /// `parts` all update one block of the result.
    fn compute(&mut self, parts: &[Op]) {
        let result = parts[0].block(C);
        self.upload(result.clone().filter(|_| self.loads_result));
        let is_factorisation = self.call.routine.family.is_lapack();
        let next = self.kernels.last().map_or(0, |last| (last.lane + 1) % LANES);
        for part in parts {
            self.launch(*part, if is_factorisation { 0 } else { next });
        }
        self.download(result);
    }

    fn launch(&mut self, op: Op, lane: usize) {
        self.kernels.push(Kernel { op, lane, uploads: self.uploads.len() });
    }

    fn upload(&mut self, block: Option<Block>) {
        self.uploads.extend(self.chunks(block));
    }

    fn download(&mut self, block: Option<Block>) {
        let chunks = self.chunks(block.filter(|_| self.stores_result));
        self.downloads.extend(chunks.into_iter().map(|chunk| (chunk, self.kernels.len())));
    }

    /// Pieces that fit in a buffer, without most of a triangle's unused half.
    fn chunks(&self, block: Option<Block>) -> Vec<Block> {
        let mut chunks = Vec::new();
        let Some(Block { matrix, rows, columns }) = block else { return chunks };
        let Some(extent) = self.call.extents()[matrix] else { return chunks };
        let most = self.grain.chunk_elements;
        for columns in spans_of(columns, (most / rows.len().max(1)).max(1)) {
            for rows in spans_of(extent.clip(rows.clone(), columns.clone()), most) {
                chunks.push(Block { matrix, rows, columns: columns.clone() });
            }
        }
        chunks
    }
}

#[cfg(test)]
mod tests {
    use gpuwhy_blas_core::Routine;

    use super::*;

    #[test]
    fn a_product_moves_each_element_once_and_starts_long_before_its_last_upload() {
        let call = Call::plain(Routine::named("dgemm").unwrap(), [8192, 8000, 4096]);
        let grain = Grain { panel: 256, chunk_elements: 1 << 17, piece_elements: 1 };
        let Schedule { uploads, kernels, downloads, .. } = Schedule::new(call, grain, false, true);
        assert_eq!(uploads.iter().map(Block::elements).sum::<usize>(), (8192 + 8000) * 4096);
        assert_eq!(downloads.iter().map(|(own, _)| own.elements()).sum::<usize>(), 8192 * 8000);
        assert!(uploads.iter().all(|block| block.elements() <= grain.chunk_elements));
        assert!(kernels[0].uploads < uploads.len() / 3);
    }
}
