//! A GPU's memory, and where a call's operands lie in it.

use gpuwhy_blas_core::{A, B, C, Call, OPERANDS, settings};
use gpuwhy_cuda::{Allocation, Context};

use crate::op::View;
use crate::{Check, Result};

pub(crate) const ALIGNMENT: usize = 256;
/// Left free for cuBLAS's kernels and workspaces, on top of a tenth for other processes.
const RESERVED_BYTES: usize = 256 << 20;

/// An operand's byte offset and leading dimension.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Placement {
    pub(crate) offset: usize,
    pub(crate) stride: usize,
}

/// Lays out a call's operands, and returns their total size. The BLAS's result comes first, so that
/// it stays in place from one pass to the next.
pub(crate) fn placements(call: &Call) -> ([Placement; OPERANDS], usize) {
    let (mut placements, mut offset) = ([Placement { offset: 0, stride: 1 }; OPERANDS], 0usize);
    let (order, extents) = ([C, A, B].into_iter().chain(C + 1..OPERANDS), call.extents());
    for (index, extent) in order.filter_map(|index| Some((index, extents[index]?))) {
        // cuBLAS's fastest kernels need aligned columns, but short runs are slow to copy.
        let stride = if extent.rows < 128 { extent.rows } else { extent.rows.next_multiple_of(8) };
        placements[index] = Placement { offset, stride };
        offset += (stride * extent.columns * call.element_bytes(index)).next_multiple_of(ALIGNMENT);
    }
    (placements, offset)
}

/// The GPU addresses of a pass's operands.
pub(crate) struct Memory {
    pub(crate) base: usize,
    pub(crate) placements: [Placement; OPERANDS],
}

impl Memory {
    /// The address of an element of that many bytes, and its matrix's leading dimension.
    pub(crate) fn locate(&self, view: View, element_bytes: usize) -> [usize; 2] {
        let Placement { offset, stride } = self.placements[view.matrix];
        [self.base + offset + (view.column * stride + view.row) * element_bytes, stride]
    }
}

/// A bump allocator. Its memory is kept from one call to the next, since allocating takes as long
/// as a medium-sized call.
pub(crate) struct Arena<'a> {
    context: &'a Context<'a>,
    blocks: Vec<Allocation<'a>>,
    /// Of the last block.
    used_bytes: usize,
    /// What the last call needed, if that took several blocks. The next gets it as one.
    wanted_bytes: usize,
}

impl<'a> Arena<'a> {
    pub(crate) fn new(context: &'a Context) -> Self {
        Self { context, blocks: Vec::new(), used_bytes: 0, wanted_bytes: 0 }
    }

    pub(crate) fn free(&mut self) {
        *self = Self::new(self.context);
    }

    /// Begins a call. A block that cannot hold `bytes` is freed, so that it counts as room.
    pub(crate) fn restart(&mut self, bytes: usize) {
        if self.blocks.len() > 1 || self.held_bytes() < bytes {
            self.wanted_bytes = self.held_bytes();
            self.blocks.clear();
        }
        self.used_bytes = 0;
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.blocks.iter().map(|block| block.bytes).sum()
    }

    /// How much more may be allocated.
    pub(crate) fn room(&self) -> Result<usize> {
        let free = self.context.free_bytes().check("cuMemGetInfo")? as usize;
        let limit_mib = settings::number(settings::MEMORY_MIB).unwrap_or(u64::MAX) as usize;
        let allowed = limit_mib.saturating_mul(1 << 20).saturating_sub(self.held_bytes());
        Ok((free / 10 * 9).saturating_sub(RESERVED_BYTES).min(allowed))
    }

    /// `None` if there is no room.
    pub(crate) fn take(&mut self, bytes: usize) -> Result<Option<usize>> {
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        if self.blocks.last().is_none_or(|block| self.used_bytes + bytes > block.bytes) {
            let room = self.room()?;
            let wanted = std::mem::take(&mut self.wanted_bytes).min(room).max(bytes);
            // This can still fail if another process has just taken the memory.
            let block = (bytes <= room).then(|| self.context.allocate(wanted).ok()).flatten();
            let Some(block) = block else { return Ok(None) };
            self.blocks.push(block);
            self.used_bytes = 0;
        }
        self.used_bytes += bytes;
        Ok(self.blocks.last().map(|block| block.address as usize + self.used_bytes - bytes))
    }

    /// Gives back what was taken last.
    pub(crate) fn release(&mut self, address: usize) {
        self.used_bytes = self.blocks.last().map_or(0, |block| address - block.address as usize);
    }
}
