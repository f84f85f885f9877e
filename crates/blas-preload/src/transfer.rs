//! One call's matrices while the GPU works on them, and how to finish on the CPU if it fails.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use gpuwhy_blas_core::board::{Action, BUFFER_BYTES, Block, Board, Piece};
use gpuwhy_blas_core::{A, B, C, Call, Extent};
use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::arguments::{Arguments, Place};
use crate::copy::{self, Stores};

/// Unmapping more than this takes long enough to leave it to another thread.
const SLOW_TO_FREE_BYTES: usize = 8 << 20;
/// The GPU is slow to read what a core has only just cached, which a smaller call feels.
const CACHED_FILLING_BYTES: f64 = 64e6;
/// A smaller call's result is likely to be in the cache, and wanted there afterwards.
const STREAMED_DRAINING_BYTES: f64 = 200e6;

#[derive(Default)]
struct Journal {
    /// Each with its place in the spare memory.
    saved: Vec<(Block, usize)>,
    saved_bytes: usize,
    drained: Vec<Block>,
}

pub(crate) struct Transfer {
    call: Call,
    places: [Place; 3],
    extents: [Option<Extent>; 3],
    /// Room for a copy of all that is both read and written. Untouched pages cost nothing.
    spare: Option<MmapRaw>,
    journal: Mutex<Journal>,
    has_begun: AtomicBool,
    has_non_finite: AtomicBool,
}

impl Transfer {
    pub(crate) fn new(call: &Call, arguments: &Arguments) -> Option<Self> {
        let extents = call.extents();
        let replaced = [A, C].into_iter().filter(|at| call.reads(*at) && call.writes(*at));
        let mut sizes = replaced.filter_map(|at| extents[at]).map(|own| (own.rows, own.columns));
        let elements = sizes.try_fold(0usize, |sum, (m, n)| sum.checked_add(m.checked_mul(n)?))?;
        let spare = match elements.checked_mul(call.routine.scalar.bytes())? {
            0 => None,
            bytes => Some(MmapOptions::new().len(bytes).no_reserve_swap().map_anon().ok()?),
        };
        for advice in [Advice::HugePage, Advice::DontFork] {
            spare.as_ref().map(|spare| spare.advise(advice));
        }
        Some(Self {
            call: *call,
            places: [A, B, C].map(|matrix| arguments.place(matrix)),
            extents,
            spare: spare.map(MmapRaw::from),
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
    pub(crate) fn perform(&self, piece: &Piece, board: &Board) -> Option<()> {
        let Piece { seat, action, block, offset } = piece;
        self.has_begun.store(true, Relaxed);
        let extent = (*self.extents.get(block.matrix)?)?;
        if block.rows.end > extent.rows || block.columns.end > extent.columns {
            return None;
        }
        let element = self.call.routine.scalar.bytes();
        let stores = |is_cached| if is_cached { Stores::Cached } else { Stores::Streaming };
        let moved = self.call.bytes_moved();
        let [filling, draining] =
            [moved > CACHED_FILLING_BYTES, moved < STREAMED_DRAINING_BYTES].map(stores);
        let fits = offset + block.elements() <= BUFFER_BYTES / element;
        let buffer =
            board.buffer(*seat).filter(|_| fits).map(|start| start.wrapping_add(offset * element));
        match action {
            Action::Fill => {
                // SAFETY: the block is inside its matrix, and that part of the buffer is this thread's.
                unsafe { self.pack(block, buffer?, filling) };
                if self.call.routine.family.is_lapack() {
                    // SAFETY: the block is inside its matrix.
                    unsafe { self.look_for_non_finite(block) };
                }
            }
            _ if !self.call.writes(block.matrix) => return None,
            Action::Save => self.save(block)?,
            Action::Drain => {
                // SAFETY: the same, and the call writes that matrix.
                unsafe { self.unpack(block, buffer?, draining) };
                self.journal().drained.push(block.clone());
            }
        }
        Some(())
    }

    /// cuSOLVER can turn a NaN into a result that looks sound, where LAPACK lets it spread.
    pub(crate) fn has_non_finite(&self) -> bool {
        self.has_non_finite.load(Relaxed)
    }

    /// The block has just been read, so it is in the cache.
    ///
    /// # Safety
    /// It must be inside its matrix.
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
        let spare = self.spare.as_ref()?;
        let mut journal = self.journal();
        let start = journal.saved_bytes;
        let end = start + block.elements() * self.call.routine.scalar.bytes();
        journal.saved_bytes = Some(end).filter(|end| *end <= spare.len())?;
        journal.saved.push((block.clone(), start));
        drop(journal);
        // SAFETY: every block comes from `perform`, which has found it inside its matrix, and that
        // part of the spare memory is its own.
        unsafe { self.pack(block, spare.as_mut_ptr().add(start), Stores::Cached) };
        Some(())
    }

    fn restore(&self) {
        let Some(spare) = &self.spare else { return };
        for (block, start) in &self.journal().saved {
            // SAFETY: the block was saved there.
            unsafe { self.unpack(block, spare.as_mut_ptr().add(*start), Stores::Cached) };
        }
    }

    /// Gives the CPU's routine what it needs to produce the right result after all.
    pub(crate) fn redo(&self, on_cpu: impl Fn()) {
        if self.call.routine.family.works_in_place() {
            self.restore();
            return on_cpu();
        }
        // With beta, a finished element would be updated twice. No other element depends on it.
        let finished = std::mem::take(&mut self.journal().drained);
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
        self.each_run(block, |own, offset, bytes, step| unsafe {
            copy::copy(own, packed.add(offset), bytes, step, stores)
        });
        copy::publish();
    }

    /// # Safety
    /// As for `pack`.
    unsafe fn unpack(&self, block: &Block, packed: *mut u8, stores: Stores) {
        // SAFETY: the caller's promise.
        self.each_run(block, |own, offset, bytes, _| unsafe {
            copy::copy(packed.add(offset), own, bytes, bytes, stores)
        });
        copy::publish();
    }

    /// Each contiguous run that the call uses: its address, its offset in the packed block, its
    /// length, and the distance to the next. Padding and the other triangle are in none of them.
    fn each_run(&self, block: &Block, mut visit: impl FnMut(*mut u8, usize, usize, usize)) {
        let Some(extent) = self.extents[block.matrix] else { return };
        let Place { address, stride } = self.places[block.matrix];
        let (element, height) = (self.call.routine.scalar.bytes(), block.rows.len());
        let at = |row: usize, column: usize| (address + (column * stride + row) * element) as _;
        if extent.triangle.is_none() && height == stride {
            let bytes = block.elements() * element;
            return visit(at(0, block.columns.start), 0, bytes, bytes);
        }
        for (number, column) in block.columns.clone().enumerate() {
            let rows = extent.clip(block.rows.clone(), column..column + 1);
            let offset = (number * height + rows.start - block.rows.start) * element;
            visit(at(rows.start, column), offset, rows.len() * element, stride * element);
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if self.journal().saved_bytes > SLOW_TO_FREE_BYTES {
            let spare = self.spare.take();
            crate::workers::spawn(move || drop(spare));
        }
    }
}
