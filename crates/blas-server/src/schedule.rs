//! Splits one pass into panels (strips of a matrix), and orders their uploads, kernels and
//! downloads so that the three overlap.

use gpuwhy_blas_core::queue::{BUFFER_BYTES, Block};
use gpuwhy_blas_core::{A, B, C, Call, Extent, Family, Operand, Transpose, settings};

use crate::op::{Op, Span, spans};

/// Kernels alternate between streams, so that the next can start while one's last blocks run.
pub(crate) const COMPUTE_STREAMS: usize = 2;
const PANELS: usize = 16;
/// A product's inner dimension is split if it is this much longer than the others.
const DEEP: usize = 4;
/// For tests: a panel's width, which also makes the chunks tiny.
const PANEL_VARIABLE: &str = "GPUWHY_TEST_BLAS_PANEL";
const PANEL: usize = 256;
/// A call's data is moved in at least this many chunks, unless they would be too small to pay off.
const CHUNKS: usize = 24;
const MIN_CHUNK_BYTES: usize = 1 << 20;
/// A chunk is split into this many pieces, so that all threads can work on it.
const PIECES: usize = 16;
const MIN_PIECE_BYTES: usize = 32 << 10;

#[derive(Clone, Copy)]
pub(crate) struct Granularity {
    /// The narrowest panel that keeps the GPU busy.
    pub(crate) panel: usize,
    /// The size of one copy to or from the GPU.
    pub(crate) chunk_elements: usize,
    /// One thread's share of packing or unpacking a chunk.
    pub(crate) piece_elements: usize,
}

impl Granularity {
    pub(crate) fn of(call: &Call) -> Self {
        if let Some(panel) = settings::number(PANEL_VARIABLE).filter(|panel| *panel > 0) {
            let panel = panel.min(64) as usize;
            let piece_elements = panel * panel;
            return Self { panel, chunk_elements: 4 * piece_elements, piece_elements };
        }
        let (moved, element) = (call.bytes_moved() as usize, call.routine.scalar.bytes());
        let chunk = (moved / CHUNKS).clamp(MIN_CHUNK_BYTES, BUFFER_BYTES);
        let piece = (chunk / PIECES).min(moved / (3 * PIECES)).max(MIN_PIECE_BYTES);
        Self { panel: PANEL, chunk_elements: chunk / element, piece_elements: piece / element }
    }

    /// Splits a block into chunks that fit in a buffer, leaving out most of an unused triangle.
    fn chunks(self, Block { matrix, rows, columns }: Block, extent: Extent) -> Vec<Block> {
        let mut chunks = Vec::new();
        for columns in spans(columns, (self.chunk_elements / rows.len().max(1)).max(1)) {
            for rows in spans(extent.clip(rows.clone(), columns.clone()), self.chunk_elements) {
                chunks.push(Block { matrix, rows, columns: columns.clone() });
            }
        }
        chunks
    }

    /// The chunks of that part of each operand.
    pub(crate) fn all_chunks(self, call: &Call, part: fn(Operand) -> Option<Extent>) -> Vec<Block> {
        let of_operand =
            |(matrix, operand)| {
                let extent = part(operand)?;
                Some(self.chunks(
                    Block { matrix, rows: 0..extent.rows, columns: 0..extent.columns },
                    extent,
                ))
            };
        call.operands().into_iter().enumerate().filter_map(of_operand).flatten().collect()
    }
}

pub(crate) struct Kernel {
    pub(crate) op: Op,
    pub(crate) stream: usize,
    /// How many of the uploads must finish first.
    pub(crate) uploads: usize,
}

/// Its blocks and views are relative to the pass's matrices on the GPU.
pub(crate) struct Schedule {
    pub(crate) uploads: Vec<Block>,
    pub(crate) kernels: Vec<Kernel>,
    /// Each with the number of kernels that must finish first.
    pub(crate) downloads: Vec<(Block, usize)>,
    pub(crate) sizes: Granularity,
    call: Call,
    loads_c: bool,
    stores_c: bool,
}

impl Schedule {
    /// A pass in the middle of a chain (see `tiling`) neither loads nor stores the result.
    pub(crate) fn new(call: Call, sizes: Granularity, loads_c: bool, stores_c: bool) -> Self {
        let (uploads, kernels, downloads) = Default::default();
        let mut schedule = Self { uploads, kernels, downloads, call, sizes, loads_c, stores_c };
        let (op, family) = (Op::whole(call), call.routine.family);
        match family {
            _ if family.is_sided() => schedule.sided(op),
            _ if call.k / DEEP >= call.m.max(call.n) => schedule.accumulate(op, PANELS, &[A, B]),
            Family::Gemm => schedule.product(op),
            _ => schedule.rank_update(op),
        }
        schedule
    }

    /// A LAPACK call has no kernels here, and only the downloads that replace an input. The others
    /// can depend on its result.
    pub(crate) fn of_lapack(call: Call, sizes: Granularity) -> Self {
        let replaced = sizes.all_chunks(&call, Operand::overwritten);
        let downloads = replaced.into_iter().map(|chunk| (chunk, 0)).collect();
        let uploads = sizes.all_chunks(&call, |operand| operand.read);
        Self { uploads, kernels: Vec::new(), downloads, call, sizes, loads_c: true, stores_c: true }
    }

    /// A panel's width, if `length` is split into about that many.
    fn width(&self, length: usize, panels: usize) -> usize {
        let half = self.sizes.panel.div_ceil(2);
        length.div_ceil(panels).next_multiple_of(half).max(self.sizes.panel)
    }

    /// A gemm. Host memory bandwidth is the limit, so it prefers to read matrices in long runs.
    fn product(&mut self, op: Op) {
        let Call { m, n, k, transpose, .. } = op.call;
        let (rows, columns, inner) = (0..m, 0..n, 0..k);
        // A tall result: upload the small B once, and then A panel by panel.
        if m > 2 * n {
            self.upload(op.block(B));
            for panel in spans(0..m, self.width(m, PANELS)) {
                self.with_operand(A, &op.part(&panel, &columns, &inner));
            }
            return;
        }
        // Upload a quarter of B, half of A, another quarter of B, the rest of A, and the rest of B.
        // The GPU then always has work, and downloads start while uploads are still going on.
        let mut b_uploaded = 0;
        for half in spans(0..m, self.width(m, 2).max(8 * self.sizes.panel)) {
            let band = b_uploaded..n.min(b_uploaded + self.width(n, 4));
            b_uploaded = band.end;
            if !band.is_empty() {
                self.upload(op.part(&rows, &band, &inner)[0].block(B));
                if half.start > 0 {
                    self.compute(&op.part(&(0..half.start), &band, &inner));
                }
            }
            if transpose[A] == Transpose::No {
                // Each launch delays the copies, so only a large part is split into many kernels.
                let part = op.part(&half, &(0..b_uploaded), &inner)[0];
                let worthwhile = part.call.volume() as usize / self.sizes.panel.pow(4);
                self.accumulate(part, worthwhile.clamp(1, PANELS / 2), &[A]);
            } else {
                for panel in spans(half, self.width(m, PANELS)) {
                    self.with_operand(A, &op.part(&panel, &(0..b_uploaded), &inner));
                }
            }
        }
        for panel in spans(b_uploaded..n, self.width(n, PANELS)) {
            self.with_operand(B, &op.part(&rows, &panel, &inner));
        }
    }

    /// Uploads that operand, and then runs the parts.
    fn with_operand(&mut self, role: usize, parts: &[Op]) {
        self.upload(parts[0].block(role));
        self.compute(parts);
    }

    fn rank_update(&mut self, op: Op) {
        let inner = 0..op.call.k;
        for new in spans(0..op.call.n, self.width(op.call.n, PANELS)) {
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
        self.upload(op.block(C).filter(|_| self.loads_c));
        for inner in spans(0..k, self.width(k, panels)) {
            for part in op.part(&(0..m), &(0..n), &inner) {
                arriving.iter().for_each(|role| self.upload(part.block(*role)));
                self.launch(part, 0);
            }
        }
        self.download(op.block(C));
    }

    fn sided(&mut self, op: Op) {
        self.upload(op.block(A));
        let (order, width) = (0..op.call.k, 2 * self.width(op.vectors(), PANELS));
        let part = |panel: Span| op.sided_part(&order, &order, &panel);
        for part in spans(0..op.vectors(), width).filter_map(part) {
            self.with_operand(B, &[part]);
        }
    }

    /// `parts` all update one block of the result.
    fn compute(&mut self, parts: &[Op]) {
        let result = parts[0].block(C);
        self.upload(result.clone().filter(|_| self.loads_c));
        let next = self.kernels.last().map_or(0, |last| (last.stream + 1) % COMPUTE_STREAMS);
        for part in parts {
            self.launch(*part, next);
        }
        self.download(result);
    }

    fn launch(&mut self, op: Op, stream: usize) {
        self.kernels.push(Kernel { op, stream, uploads: self.uploads.len() });
    }

    fn upload(&mut self, block: Option<Block>) {
        self.uploads.extend(self.chunks(block));
    }

    fn download(&mut self, block: Option<Block>) {
        let chunks = self.chunks(block.filter(|_| self.stores_c));
        self.downloads.extend(chunks.into_iter().map(|chunk| (chunk, self.kernels.len())));
    }

    fn chunks(&self, block: Option<Block>) -> Vec<Block> {
        let chunks = |block: Block| {
            self.call.extents()[block.matrix].map(|extent| self.sizes.chunks(block, extent))
        };
        block.and_then(chunks).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use gpuwhy_blas_core::Routine;

    use super::*;

    #[test]
    fn a_product_moves_each_element_once_and_starts_long_before_its_last_upload() {
        let call = Call::plain(Routine::named("dgemm").unwrap(), [8192, 8000, 4096]);
        let granularity = Granularity { panel: 256, chunk_elements: 1 << 17, piece_elements: 1 };
        let Schedule { uploads, kernels, downloads, .. } =
            Schedule::new(call, granularity, false, true);
        assert_eq!(uploads.iter().map(Block::elements).sum::<usize>(), (8192 + 8000) * 4096);
        assert_eq!(downloads.iter().map(|(block, _)| block.elements()).sum::<usize>(), 8192 * 8000);
        assert!(uploads.iter().all(|block| block.elements() <= granularity.chunk_elements));
        assert!(kernels[0].uploads < uploads.len() / 3);
    }
}
