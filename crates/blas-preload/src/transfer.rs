//! Copies one call's matrices to and from the staging buffers. It keeps a journal of what it has
//! overwritten, so that the call can be finished on the CPU if the GPU fails halfway.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

use gpuwhy_blas_core::queue::{Action, BUFFER_BYTES, Block, Piece, SharedQueue};
use gpuwhy_blas_core::{Call, Extent, OPERANDS, Operand};
use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::arguments::Matrix;
use crate::copy;
use crate::copy::Stores::{self, Cached, Streaming};
use crate::floating_point::{Ranges, Worst};

/// Unmapping more than this takes long enough to leave it to another thread.
const SLOW_TO_FREE_BYTES: usize = 8 << 20;
/// Calls that move less pack with streaming stores: the GPU is slow to read lines still in a cache.
const CACHED_PACK_BYTES: f64 = 64e6;
/// Calls that move less unpack through the cache, where the program will want the result.
const STREAMING_UNPACK_BYTES: f64 = 200e6;

#[derive(Default)]
struct Journal {
    /// Each with its offset in the backup.
    saved: Vec<(Block, usize)>,
    saved_bytes: usize,
    /// The parts of the result that have been written.
    written: Vec<Block>,
}

pub(crate) struct Transfer {
    call: Call,
    operands: [Operand; OPERANDS],
    matrices: [Matrix; OPERANDS],
    bytes_moved: f64,
    /// Room for a copy of all that is both read and written. Untouched pages cost nothing.
    backup: Option<MmapRaw>,
    journal: Mutex<Journal>,
    has_begun: AtomicBool,
    /// The largest `Scalar::magnitude` among the inputs, and among the outputs.
    magnitudes: [AtomicU32; 2],
}

impl Transfer {
    /// `None` if there is no address space for the backup.
    pub(crate) fn new(call: &Call, matrices: [Matrix; OPERANDS]) -> Option<Self> {
        let operands = call.operands();
        let replaced = operands.iter().filter_map(|operand| operand.overwritten());
        let mut sizes = replaced.map(|used| (used.rows, used.columns));
        let elements = sizes.try_fold(0usize, |sum, (m, n)| sum.checked_add(m.checked_mul(n)?))?;
        let backup = match elements.checked_mul(call.routine.scalar.bytes())? {
            0 => None,
            bytes => Some(MmapOptions::new().len(bytes).no_reserve_swap().map_anon().ok()?),
        };
        for advice in [Advice::HugePage, Advice::DontFork] {
            backup.as_ref().map(|backup| backup.advise(advice));
        }
        Some(Self {
            call: *call,
            operands,
            matrices,
            bytes_moved: call.bytes_moved(),
            backup: backup.map(MmapRaw::from),
            journal: Mutex::default(),
            has_begun: AtomicBool::new(false),
            magnitudes: Default::default(),
        })
    }

    fn journal(&self) -> MutexGuard<'_, Journal> {
        self.journal.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_untouched(&self) -> bool {
        !self.has_begun.load(Relaxed)
    }

    /// `None` for a task that reaches outside its matrix or its buffer, or would write an input.
    pub(crate) fn perform(&self, piece: &Piece, queue: &SharedQueue) -> Option<()> {
        let Piece { slot, action, block, offset } = piece;
        self.has_begun.store(true, Relaxed);
        let operand = self.operands.get(block.matrix)?;
        let extent = if *action == Action::Pack { operand.read } else { operand.written }?;
        if block.rows.end > extent.rows || block.columns.end > extent.columns {
            return None;
        }
        let element_bytes = self.element_bytes(block);
        let fits = offset + block.elements() <= BUFFER_BYTES / element_bytes;
        let buffer = queue.buffer(*slot).filter(|_| fits);
        let buffer = buffer.map(|start| start.wrapping_add(offset * element_bytes));
        match action {
            Action::Pack => {
                let stores = if self.bytes_moved > CACHED_PACK_BYTES { Cached } else { Streaming };
                // SAFETY: the block is in its matrix, and this thread owns that part of the buffer.
                let largest = unsafe { self.pack(block, extent, buffer?, stores) };
                queue.magnitude(block.matrix).fetch_max(largest, Relaxed);
                self.magnitudes[0].fetch_max(largest, Relaxed);
            }
            Action::Save => self.save(block)?,
            Action::Unpack => {
                let is_small = self.bytes_moved < STREAMING_UNPACK_BYTES;
                // SAFETY: the same, and the call writes that matrix.
                let largest = unsafe {
                    self.unpack(block, buffer?, if is_small { Cached } else { Streaming })
                };
                self.magnitudes[1].fetch_max(largest, Relaxed);
                self.journal().written.push(block.clone());
            }
        }
        Some(())
    }

    /// Alpha and beta count as inputs.
    pub(crate) fn ranges(&self) -> Ranges {
        let (Call { alpha, beta, .. }, scalar) = (self.call, self.call.routine.scalar);
        let [inputs, outputs] = self.magnitudes.each_ref().map(|largest| largest.load(Relaxed));
        let factors = [alpha, beta].concat().into_iter().map(|part| scalar.magnitude(part));
        let inputs = factors.fold(inputs, u32::max);
        Ranges { inputs: Worst::of(inputs, scalar), outputs: Worst::of(outputs, scalar) }
    }

    fn element_bytes(&self, block: &Block) -> usize {
        self.operands[block.matrix].scalar(self.call.routine.scalar).bytes()
    }

    fn save(&self, block: &Block) -> Option<()> {
        let (backup, extent) = (self.backup.as_ref()?, self.operands[block.matrix].written?);
        let mut journal = self.journal();
        let start = journal.saved_bytes;
        let end = start + block.elements() * self.element_bytes(block);
        journal.saved_bytes = Some(end).filter(|end| *end <= backup.len())?;
        journal.saved.push((block.clone(), start));
        drop(journal);
        // SAFETY: every block comes from `perform`, which has found it inside its matrix, and no
        // other block uses that part of the backup.
        unsafe { self.pack(block, extent, backup.as_mut_ptr().add(start), Cached) };
        Some(())
    }

    fn restore(&self) {
        let Some(backup) = &self.backup else { return };
        for (block, start) in &self.journal().saved {
            // SAFETY: the block was saved there.
            unsafe { self.unpack(block, backup.as_mut_ptr().add(*start), Cached) };
        }
    }

    /// Runs the CPU's routine after a failure, so that the result is as if the GPU was never tried.
    pub(crate) fn finish_on_cpu(&self, on_cpu: impl Fn()) {
        if self.call.routine.family.works_in_place() {
            self.restore();
            return on_cpu();
        }
        // The CPU would apply beta a second time to elements that the GPU has finished. No other
        // element depends on them, so save them now and put them back afterwards.
        let finished = std::mem::take(&mut self.journal().written);
        for block in &finished {
            self.save(block);
        }
        on_cpu();
        self.restore();
    }

    /// Returns the block's largest magnitude.
    ///
    /// # Safety
    /// The block must be inside its matrix, and `packed` must have room for all of it.
    unsafe fn pack(&self, block: &Block, extent: Extent, packed: *mut u8, stores: Stores) -> u32 {
        let is_double = self.call.routine.scalar.is_double();
        // SAFETY: the caller's promise.
        self.each_run(block, extent, |run, offset, bytes, step| unsafe {
            copy::copy(run, packed.add(offset), bytes, step, stores, is_double)
        })
    }

    /// # Safety
    /// As for `pack`.
    unsafe fn unpack(&self, block: &Block, packed: *mut u8, stores: Stores) -> u32 {
        let Some(extent) = self.operands[block.matrix].written else { return 0 };
        let is_double = self.call.routine.scalar.is_double();
        // SAFETY: the caller's promise.
        self.each_run(block, extent, |run, offset, bytes, _| unsafe {
            copy::copy(packed.add(offset), run, bytes, bytes, stores, is_double)
        })
    }

    /// Copies each contiguous run of the block, skipping padding and the unused triangle, and returns
    /// the largest result. `copy` gets the run's address, its offset in the packed block, its
    /// length, and the distance to the next.
    fn each_run(
        &self,
        block: &Block,
        extent: Extent,
        copy: impl Fn(*mut u8, usize, usize, usize) -> u32,
    ) -> u32 {
        let Matrix { address, stride } = self.matrices[block.matrix];
        let (element_bytes, height) = (self.element_bytes(block), block.rows.len());
        let at =
            |row: usize, column: usize| (address + (column * stride + row) * element_bytes) as _;
        let copy_column = |(number, column): (usize, usize)| {
            let rows = extent.clip(block.rows.clone(), column..column + 1);
            let offset = (number * height + rows.start - block.rows.start) * element_bytes;
            copy(at(rows.start, column), offset, rows.len() * element_bytes, stride * element_bytes)
        };
        let largest = if extent.triangle.is_none() && height == stride {
            let bytes = block.elements() * element_bytes;
            copy(at(0, block.columns.start), 0, bytes, bytes)
        } else {
            block.columns.clone().enumerate().map(copy_column).max().unwrap_or(0)
        };
        copy::fence();
        largest
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if self.journal().saved_bytes > SLOW_TO_FREE_BYTES {
            let backup = self.backup.take();
            crate::workers::spawn(move || drop(backup));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use gpuwhy_blas_core::{A, C, Routine};

    use super::*;

    /// A call on 2 by 2 matrices with a stride of 3. A, B and C are all `values`.
    struct Case {
        transfer: Transfer,
        queue: SharedQueue,
        values: *mut [f64; 6],
    }

    impl Case {
        fn new(routine: &str) -> Self {
            let call =
                Call { beta: Call::ONE, ..Call::plain(Routine::named(routine).unwrap(), [2; 3]) };
            let values = Box::into_raw(Box::new([1.0, 2.0, -1.0, 3.0, 4.0, -1.0]));
            let transfer =
                Transfer::new(&call, [Matrix { address: values as usize, stride: 3 }; OPERANDS]);
            Self { transfer: transfer.unwrap(), queue: SharedQueue::create().unwrap().0, values }
        }

        fn perform(&self, action: Action, matrix: usize, columns: Range<usize>) -> Option<()> {
            let block = Block { matrix, rows: 0..2, columns };
            self.transfer.perform(&Piece { slot: 0, action, block, offset: 0 }, &self.queue)
        }

        fn values(&self) -> [f64; 6] {
            // SAFETY: the array is never freed, and only this thread has it.
            unsafe { *self.values }
        }

        fn double_values(&self) {
            // SAFETY: as in `values`.
            unsafe { *self.values = self.values().map(|value| 2.0 * value) };
        }
    }

    #[test]
    fn a_task_outside_its_matrix_or_onto_an_input_is_refused() {
        let case = Case::new("dgemm");
        assert_eq!(case.perform(Action::Pack, A, 0..3), None);
        assert_eq!(case.perform(Action::Pack, 3, 0..1), None);
        assert_eq!(case.perform(Action::Unpack, A, 0..1), None);
        assert_eq!(case.values(), [1.0, 2.0, -1.0, 3.0, 4.0, -1.0]);
    }

    #[test]
    fn padding_and_the_unused_triangle_are_not_written() {
        let case = Case::new("dsyrk");
        case.perform(Action::Unpack, C, 0..2).unwrap();
        assert_eq!(case.values(), [0.0, 2.0, -1.0, 0.0, 0.0, -1.0]);
    }

    #[test]
    fn after_a_failure_a_product_keeps_what_the_gpu_finished() {
        let case = Case::new("dgemm");
        case.perform(Action::Pack, A, 1..2).unwrap();
        case.perform(Action::Unpack, C, 0..1).unwrap();
        case.transfer.finish_on_cpu(|| case.double_values());
        assert_eq!(case.values(), [3.0, 4.0, -2.0, 6.0, 8.0, -2.0]);
    }

    #[test]
    fn after_a_failure_an_in_place_routine_starts_from_its_original_input() {
        let case = Case::new("dtrsm");
        case.perform(Action::Save, C, 0..1).unwrap();
        case.perform(Action::Unpack, C, 0..1).unwrap();
        case.transfer.finish_on_cpu(|| case.double_values());
        assert_eq!(case.values(), [2.0, 4.0, -2.0, 6.0, 8.0, -2.0]);
    }
}
