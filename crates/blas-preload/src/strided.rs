//! Shares NumPy's strided copies among threads.
//!
//! NumPy's linalg transposes a matrix before and after each call, with one dcopy for each column.
//! Beside a GPU that takes several times as long as the call. Each thread always gets the same rows,
//! so the cache lines that it reads for one column also serve the next.

use std::ffi::CStr;
use std::hint::spin_loop;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use gpuwhy_blas_core::loader::{Object, Scope};

use crate::arguments::read_integer;
use crate::got;
use crate::settings::Settings;

/// A column takes microseconds, so more threads would spend longer on meeting than on copying.
const MAX_THREADS: usize = 8;
const MIN_ELEMENTS_PER_THREAD: usize = 128;
/// In a smaller matrix, starting the threads would take too much of the time.
const MIN_MATRIX_BYTES: usize = 8 << 20;
const MIN_STRIDE_BYTES: usize = 64;
/// A helper exits when no column has come for this long.
const IDLE: Duration = Duration::from_millis(3);
/// A helper that has not begun its part by then is not on a core, and the caller takes the part.
const ABSENT: Duration = Duration::from_micros(5);
/// One that has begun, and is not done by then, has lost its core.
const STALLED: Duration = Duration::from_millis(2);
/// After that, or if all were absent, the caller copies alone for this many times its wait. So a busy
/// machine loses little.
const BACKOFF: u32 = 30;

type Copy = unsafe extern "C" fn(usize, usize, usize, usize, usize);

/// The current column. All helpers poll this one cache line.
#[repr(align(128))]
struct Column {
    /// The column's number times `MAX_THREADS`, plus the number of helpers that it is for.
    ticket: AtomicUsize,
    run: [AtomicUsize; 6],
}

/// Aligned to avoid false sharing.
#[repr(align(128))]
struct Helper {
    /// Twice the last ticket that its part was claimed for, plus one when that is done.
    progress: AtomicUsize,
    is_running: AtomicBool,
}

static COLUMN: Column =
    Column { ticket: AtomicUsize::new(0), run: [const { AtomicUsize::new(0) }; 6] };
static HELPERS: [Helper; MAX_THREADS - 1] =
    [const { Helper { progress: AtomicUsize::new(0), is_running: AtomicBool::new(false) } };
        MAX_THREADS - 1];
/// Until when to copy alone. Whoever holds the lock has the helpers; it is only ever tried.
static ALONE_UNTIL: Mutex<Option<Instant>> = Mutex::new(None);
/// A bit for each of the last allocations, set if it could hold a large matrix. The strides alone do
/// not tell a large matrix from a small slice of one.
static RECENT_BLOCKS: AtomicUsize = AtomicUsize::new(0);
static THREADS: AtomicUsize = AtomicUsize::new(1);
static IS_64_BIT: AtomicBool = AtomicBool::new(false);
/// The library's own dcopy and zcopy.
static ORIGINALS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// The number of elements, their size in words, and the address and the stride in words of the
/// source and of the target.
type Run = [usize; 6];

/// A call of NumPy's allocates at most three blocks before it copies.
pub(crate) fn note_allocation(bytes: usize) {
    let recent = RECENT_BLOCKS.load(Relaxed) << 1 | usize::from(bytes >= MIN_MATRIX_BYTES);
    RECENT_BLOCKS.store(recent & 0b111, Relaxed);
}

/// Redirects the copies of NumPy's linalg module.
pub(crate) fn take_over(module: &Object) {
    const NAMES: [[&CStr; 4]; 2] = [
        [c"dcopy_", c"dcopy_64_", c"scipy_dcopy_", c"scipy_dcopy_64_"],
        [c"zcopy_", c"zcopy_64_", c"scipy_zcopy_", c"scipy_zcopy_64_"],
    ];
    THREADS.store(Settings::get().copy_threads().min(MAX_THREADS), Relaxed);
    let (scope, shared): (_, [Copy; 2]) = (Scope::of(module), [copy::<1>, copy::<2>]);
    let redirect = |kind: usize| {
        let name = *NAMES[kind].iter().find(|name| got::imports(module, name))?;
        let original = scope.as_ref()?.find(name.to_str().ok()?)?;
        // A second NumPy in the process may have another integer width.
        ORIGINALS[kind].compare_exchange(0, original, Relaxed, Relaxed).ok()?;
        IS_64_BIT.store(name.to_bytes().ends_with(b"64_"), Relaxed);
        // SAFETY: the replacement has the routine's signature, and does what it does.
        unsafe { got::redirect(module, name, shared[kind] as usize) };
        Some(())
    };
    (0..NAMES.len()).for_each(|kind| _ = redirect(kind));
}

/// # Safety
/// As for the BLAS's copy of elements of that many words.
unsafe extern "C" fn copy<const WORDS: usize>(
    count: usize,
    from: usize,
    step: usize,
    to: usize,
    to_step: usize,
) {
    // SAFETY: the caller's promise. Fortran passes an integer's address.
    unsafe {
        let read = |address| read_integer(address, 0, IS_64_BIT.load(Relaxed)).max(0) as usize;
        if !share([read(count), WORDS, from, WORDS * read(step), to, WORDS * read(to_step)]) {
            std::mem::transmute::<usize, Copy>(ORIGINALS[WORDS - 1].load(Relaxed))(
                count, from, step, to, to_step,
            );
        }
    }
}

/// Returns false, and does nothing, if it is not worth it.
///
/// # Safety
/// As for `copy_run`.
unsafe fn share(run @ [length, words, _, step, _, to_step]: Run) -> bool {
    let threads = THREADS.load(Relaxed).min(length / MIN_ELEMENTS_PER_THREAD);
    let stride_bytes = 8 * step.max(to_step);
    let is_transposing = step.min(to_step) == words && stride_bytes >= MIN_STRIDE_BYTES;
    let is_large = length * stride_bytes >= MIN_MATRIX_BYTES && RECENT_BLOCKS.load(Relaxed) != 0;
    if threads < 2 || !is_transposing || !is_large || crate::is_forked() {
        return false;
    }
    let Ok(mut alone_until) = ALONE_UNTIL.try_lock() else { return false };
    if alone_until.is_some_and(|end| Instant::now() < end) {
        return false;
    }
    let helpers = &HELPERS[..threads - 1];
    let ticket = (COLUMN.ticket.load(Relaxed) / MAX_THREADS + 1) * MAX_THREADS + helpers.len();
    COLUMN.run.iter().zip(run).for_each(|(field, word)| field.store(word, Relaxed));
    COLUMN.ticket.store(ticket, Release);
    for (index, helper) in helpers.iter().enumerate().filter(|(_, it)| !it.is_running.load(Relaxed))
    {
        helper.is_running.store(true, Relaxed);
        crate::workers::spawn(move || serve(index));
    }
    let started = Instant::now();
    // SAFETY: it is part of the caller's run.
    unsafe { copy_run(part(run, helpers.len(), threads)) };

    // The first column takes long for everyone, since it faults the pages in.
    let stalled = STALLED + started.elapsed();
    let (mut since, mut absent) = (Instant::now(), 0);
    // Counting reads all the cache lines at once, whereas `any` would wait for each in turn.
    while helpers.iter().filter(|it| it.progress.load(Acquire) != 2 * ticket + 1).count() > 0 {
        let waited = since.elapsed();
        let taken =
            (0..helpers.len()).filter(|index| waited > ABSENT && work(*index, ticket)).count();
        if taken > 0 {
            (since, absent) = (Instant::now(), absent + taken);
        }
        if waited > stalled { std::thread::yield_now() } else { spin_loop() }
    }
    let lost = match since.elapsed() {
        waited if waited > stalled => Some(waited),
        _ => (absent == helpers.len()).then_some(ABSENT),
    };
    *alone_until = lost.map(|lost| Instant::now() + lost * BACKOFF);
    true
}

fn part([length, words, from, step, to, to_step]: Run, index: usize, parts: usize) -> Run {
    let [start, end] = [index, index + 1].map(|at| length * at / parts);
    [end - start, words, from + 8 * start * step, step, to + 8 * start * to_step, to_step]
}

fn serve(index: usize) {
    let (mut seen, mut last_seen) = (0, Instant::now());
    while last_seen.elapsed() < IDLE {
        match COLUMN.ticket.load(Acquire) {
            ticket if ticket == seen => spin_loop(),
            ticket => {
                work(index, ticket);
                (seen, last_seen) = (ticket, Instant::now());
            }
        }
    }
    HELPERS[index].is_running.store(false, Relaxed);
}

/// Copies that helper's part of the column, unless it has none or another thread has claimed it.
fn work(index: usize, ticket: usize) -> bool {
    let (progress, helpers) = (&HELPERS[index].progress, ticket % MAX_THREADS);
    let claim = |last: usize| (last < 2 * ticket).then_some(2 * ticket);
    let is_ours = index < helpers && progress.fetch_update(Acquire, Relaxed, claim).is_ok();
    if is_ours {
        let run = COLUMN.run.each_ref().map(|word| word.load(Relaxed));
        // SAFETY: `share` neither returns nor posts another run before this part is done.
        unsafe { copy_run(part(run, index, helpers + 1)) };
        progress.store(2 * ticket + 1, Release);
    }
    is_ours
}

/// # Safety
/// Both sides must hold the run, and not overlap.
unsafe fn copy_run([length, words, from, step, to, to_step]: Run) {
    for word in 0..words {
        let (from, to) =
            ((from as *const u64).wrapping_add(word), (to as *mut u64).wrapping_add(word));
        for index in 0..length {
            // SAFETY: the caller's promise.
            unsafe {
                to.add(index * to_step).write_unaligned(from.add(index * step).read_unaligned())
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_matrix_is_transposed_there_and_back_by_several_threads() {
        THREADS.store(3, Relaxed);
        note_allocation(MIN_MATRIX_BYTES);
        for words in [1, 2] {
            let (rows, columns) = (1031, 1024);
            let matrix: Vec<u64> = (0..(rows * columns * words) as u64).collect();
            let (mut column, mut back) = (vec![0u64; rows * words], vec![0u64; matrix.len()]);
            for index in [0, 1, 700, columns - 1] {
                let (stride, start) = (columns * words, index * words);
                let [from, packed, to] =
                    [matrix[start..].as_ptr(), column.as_mut_ptr(), back[start..].as_mut_ptr()]
                        .map(|it| it as usize);
                for run in [
                    [rows, words, from, stride, packed, words],
                    [rows, words, packed, words, to, stride],
                ] {
                    *ALONE_UNTIL.lock().unwrap() = None;
                    // SAFETY: each run lies inside its two vectors.
                    assert!(unsafe { share(run) });
                }
                let of = |all: &[u64]| -> Vec<u64> {
                    all.chunks(stride).flat_map(|row| row[start..start + words].to_vec()).collect()
                };
                assert!(column == of(&matrix) && column == of(&back));
            }
            assert_eq!(back.iter().filter(|word| **word != 0).count(), 4 * rows * words - 1);
        }
    }
}
