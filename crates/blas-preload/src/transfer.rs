//! Copies one call's matrices to and from the staging buffers. It keeps a journal of what it has
//! overwritten, so that the call can be finished on the CPU if the GPU fails halfway.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gpuwhy_blas_core::queue::{Action, BUFFER_BYTES, Block, Piece, SharedQueue};
use gpuwhy_blas_core::{A, C, Call};
use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::arguments::Matrix;
use crate::copy;
use crate::copy::Stores::{self, Cached, Streaming};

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
    matrices: [Matrix; 3],
    /// Room for a copy of all that is both read and written. Untouched pages cost nothing.
    backup: Option<MmapRaw>,
    journal: Mutex<Journal>,
    has_begun: AtomicBool,
    has_non_finite: AtomicBool,
}

impl Transfer {
    /// `None` if there is no address space for the backup.
    pub(crate) fn new(call: &Call, matrices: [Matrix; 3]) -> Option<Self> {
        let extents = call.extents();
        let replaced = [A, C].into_iter().filter(|i| call.reads(*i) && call.writes(*i));
        let mut sizes = replaced.filter_map(|i| extents[i]).map(|used| (used.rows, used.columns));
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
            matrices,
            backup: backup.map(MmapRaw::from),
            journal: Mutex::default(),
            has_begun: AtomicBool::new(false),
            has_non_finite: AtomicBool::new(false),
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
        let extent = (*self.call.extents().get(block.matrix)?)?;
        if block.rows.end > extent.rows || block.columns.end > extent.columns {
            return None;
        }
        let element_bytes = self.call.routine.scalar.bytes();
        let moved = self.call.bytes_moved();
        let fits = offset + block.elements() <= BUFFER_BYTES / element_bytes;
        let buffer = queue.buffer(*slot).filter(|_| fits);
        let buffer = buffer.map(|start| start.wrapping_add(offset * element_bytes));
        match action {
            Action::Pack => {
                let stores = if moved > CACHED_PACK_BYTES { Cached } else { Streaming };
                // SAFETY: the block is in its matrix, and this thread owns that part of the buffer.
                unsafe { self.pack(block, buffer?, stores) };
                if self.call.routine.family.is_lapack() {
                    // SAFETY: the block is inside its matrix.
                    unsafe { self.look_for_non_finite(block) };
                }
            }
            _ if !self.call.writes(block.matrix) => return None,
            Action::Save => self.save(block)?,
            Action::Unpack => {
                let stores = if moved < STREAMING_UNPACK_BYTES { Cached } else { Streaming };
                // SAFETY: the same, and the call writes that matrix.
                unsafe { self.unpack(block, buffer?, stores) };
                self.journal().written.push(block.clone());
            }
        }
        Some(())
    }

    /// cuSOLVER can turn a NaN into a result that looks valid, where LAPACK propagates it.
    pub(crate) fn has_non_finite(&self) -> bool {
        self.has_non_finite.load(Relaxed)
    }

    /// This is cheap right after packing, while the block is in the cache.
    ///
    /// # Safety
    /// The block must be inside its matrix.
    unsafe fn look_for_non_finite(&self, block: &Block) {
        self.each_run(block, |start, _, bytes, _| {
            // SAFETY: the run is in the block, which nobody writes before it has been uploaded.
            let run = unsafe { std::slice::from_raw_parts(start.cast_const(), bytes) };
            if copy::has_non_finite(run, self.call.routine.scalar.is_double()) {
                self.has_non_finite.store(true, Relaxed);
            }
        });
    }

    fn save(&self, block: &Block) -> Option<()> {
        let backup = self.backup.as_ref()?;
        let mut journal = self.journal();
        let start = journal.saved_bytes;
        let end = start + block.elements() * self.call.routine.scalar.bytes();
        journal.saved_bytes = Some(end).filter(|end| *end <= backup.len())?;
        journal.saved.push((block.clone(), start));
        drop(journal);
        // SAFETY: every block comes from `perform`, which has found it inside its matrix, and no
        // other block uses that part of the backup.
        unsafe { self.pack(block, backup.as_mut_ptr().add(start), Cached) };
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

    /// # Safety
    /// The block must be inside its matrix, and `packed` must have room for all of it.
    unsafe fn pack(&self, block: &Block, packed: *mut u8, stores: Stores) {
        // SAFETY: the caller's promise.
        self.each_run(block, |run, offset, bytes, step| unsafe {
            copy::copy(run, packed.add(offset), bytes, step, stores)
        });
        copy::fence();
    }

    /// # Safety
    /// As for `pack`.
    unsafe fn unpack(&self, block: &Block, packed: *mut u8, stores: Stores) {
        // SAFETY: the caller's promise.
        self.each_run(block, |run, offset, bytes, _| unsafe {
            copy::copy(packed.add(offset), run, bytes, bytes, stores)
        });
        copy::fence();
    }

    /// Visits each contiguous run of the block, skipping padding and the unused triangle. `visit`
    /// gets its address, its offset in the packed block, its length, and the distance to the next.
    fn each_run(&self, block: &Block, mut visit: impl FnMut(*mut u8, usize, usize, usize)) {
        let Some(extent) = self.call.extents()[block.matrix] else { return };
        let Matrix { address, stride } = self.matrices[block.matrix];
        let (element_bytes, height) = (self.call.routine.scalar.bytes(), block.rows.len());
        let at =
            |row: usize, column: usize| (address + (column * stride + row) * element_bytes) as _;
        if extent.triangle.is_none() && height == stride {
            let bytes = block.elements() * element_bytes;
            return visit(at(0, block.columns.start), 0, bytes, bytes);
        }
        for (number, column) in block.columns.clone().enumerate() {
            let rows = extent.clip(block.rows.clone(), column..column + 1);
            let offset = (number * height + rows.start - block.rows.start) * element_bytes;
            let bytes = rows.len() * element_bytes;
            visit(at(rows.start, column), offset, bytes, stride * element_bytes);
        }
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

    use gpuwhy_blas_core::Routine;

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
                Transfer::new(&call, [Matrix { address: values as usize, stride: 3 }; 3]);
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
