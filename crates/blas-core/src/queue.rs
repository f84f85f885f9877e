//! The memory that a program shares with its GPU process: staging buffers, and a queue of copy
//! tasks. The GPU process cannot see the program's matrices, so it posts tasks, and the program's
//! threads copy between the matrices and the buffers.
#![allow(unsafe_code, reason = "shared memory has no safe interface")]

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, UNIX_EPOCH};

use memmap2::{Advice, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use rustix::process::{Resource, getrlimit};
use rustix::thread::futex;
use rustix::time::{ClockId, clock_gettime};

use crate::OPERANDS;

pub const BUFFER_BYTES: usize = 4 << 20;
/// Half are for uploads, and half for downloads.
pub const BUFFERS: usize = 16;
/// A task occupies a slot until it is done. Each of the first `BUFFERS` slots owns a buffer.
pub const SLOTS: usize = 256;
/// PCIe is fastest with large copies, so a task is large, and is split into pieces for the threads.
const MAX_PIECES: usize = 32;
const RING_LENGTH: usize = SLOTS * MAX_PIECES;
const HEADER_BYTES: usize = size_of::<Header>().next_multiple_of(2 << 20);
const BYTES: usize = HEADER_BYTES + BUFFERS * BUFFER_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// From the program's matrix to the slot's buffer.
    Pack,
    /// From the slot's buffer to the program's matrix.
    Unpack,
    /// Back up what a later `Unpack` overwrites.
    Save,
}

/// A rectangle of one of the call's matrices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    pub matrix: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Block {
    pub fn elements(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    /// A block is split by columns, and a single column by rows, so that a piece is contiguous in
    /// the buffer. This is the length of the dimension that is split.
    fn length(&self) -> usize {
        if self.columns.len() == 1 { self.rows.len() } else { self.columns.len() }
    }

    /// Returns the piece, and its offset in the packed block.
    fn piece(&self, number: usize, pieces: usize) -> (Self, usize) {
        let [start, end] = [number, number + 1].map(|index| self.length() * index / pieces);
        let within = |whole: &Range<usize>| whole.start + start..whole.start + end;
        match self.columns.len() {
            1 => (Self { rows: within(&self.rows), ..self.clone() }, start),
            _ => (Self { columns: within(&self.columns), ..self.clone() }, start * self.rows.len()),
        }
    }
}

/// One thread's share of a task.
pub struct Piece {
    pub slot: usize,
    pub action: Action,
    pub block: Block,
    /// Where it starts in the slot's buffer, in elements.
    pub offset: usize,
}

/// Aligned to avoid false sharing.
#[repr(C, align(128))]
struct Counter(AtomicU32);

#[repr(C, align(128))]
struct Slot {
    /// The action, the number of pieces and the block, as `post` writes them.
    task: [AtomicUsize; 7],
    pending_pieces: AtomicUsize,
}

/// It starts as all zeros.
#[repr(C)]
struct Header {
    /// The program's threads sleep on it. It changes with each new task or reply.
    futex: Counter,
    sleepers: Counter,
    /// How many pieces have been put in the ring, and how many taken out.
    posted: Counter,
    taken: Counter,
    replies: Counter,
    /// For each operand, the largest `Scalar::magnitude` that has been packed.
    magnitudes: [Counter; OPERANDS],
    /// Each entry is `slot * MAX_PIECES + piece`.
    ring: [AtomicUsize; RING_LENGTH],
    slots: [Slot; SLOTS],
}

/// For kernels before 3.17, which lack memfd. `tempfile` is too large for the preloaded library.
fn unlinked_file_in(folder: &Path) -> io::Result<File> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let path = folder.join(format!("gpuwhy-blas-{}-{now}", std::process::id()));
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
    std::fs::remove_file(&path)?;
    // Allocating now makes a full folder an error here, rather than a SIGBUS in the program.
    rustix::io::retry_on_intr(|| fallocate(&file, FallocateFlags::empty(), 0, BYTES as u64))?;
    Ok(file)
}

pub struct SharedQueue {
    memory: MmapRaw,
    /// Only the GPU process posts, so the lock need not be shared.
    posting: Mutex<()>,
}

impl SharedQueue {
    /// Also returns the file, for the GPU process to `open`.
    pub fn create() -> io::Result<(Self, File)> {
        // Exceeding this limit would kill the program with SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < BYTES as u64) {
            let reason = format!("`ulimit -f` is under the {} MiB of its buffers", BYTES >> 20);
            return Err(io::Error::other(reason));
        }
        let memfd = memfd_create("gpuwhy-blas", MemfdFlags::CLOEXEC).map(File::from);
        let file = memfd.or_else(|_| unlinked_file_in("/dev/shm".as_ref())).map_err(|error| {
            io::Error::other(format!("its buffers cannot be kept in /dev/shm: {error}"))
        })?;
        file.set_len(BYTES as u64)?;
        Ok((Self::open(&file)?, file))
    }

    pub fn open(file: &File) -> io::Result<Self> {
        let memory = MmapRaw::map_raw(file)?;
        if memory.len() != BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        drop(memory.advise(Advice::DontFork));
        drop(memory.advise(Advice::HugePage));
        Ok(Self { memory, posting: Mutex::default() })
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping is large enough and page-aligned, and a header is only atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    /// `None` for a slot without one. The buffers are contiguous.
    pub fn buffer(&self, slot: usize) -> Option<*mut u8> {
        let start = HEADER_BYTES + slot * BUFFER_BYTES;
        (slot < BUFFERS).then(|| self.memory.as_mut_ptr().wrapping_add(start))
    }

    /// Returns the number of pieces. Call `wake` afterwards.
    pub fn post(&self, slot: usize, action: Action, block: &Block, piece_elements: usize) -> usize {
        let (header, Block { matrix, rows, columns }) = (self.header(), block);
        let pieces = (block.elements() / piece_elements).min(block.length()).clamp(1, MAX_PIECES);
        let words =
            [action as usize, pieces, *matrix, rows.start, rows.end, columns.start, columns.end];
        for (field, word) in header.slots[slot].task.iter().zip(words) {
            field.store(word, Relaxed);
        }
        header.slots[slot].pending_pieces.store(pieces, Relaxed);
        let _posting = self.posting.lock().unwrap_or_else(PoisonError::into_inner);
        let first = header.posted.0.load(Relaxed);
        for number in 0..pieces {
            let position = (first as usize + number) % RING_LENGTH;
            header.ring[position].store(slot * MAX_PIECES + number, Relaxed);
        }
        header.posted.0.store(first.wrapping_add(pieces as u32), Release);
        pieces
    }

    pub fn has_task(&self) -> bool {
        self.header().taken.0.load(SeqCst) != self.header().posted.0.load(SeqCst)
    }

    pub fn take(&self) -> Option<Piece> {
        let header = self.header();
        let mut entry = 0;
        // Read the entry before claiming it: afterwards its position in the ring may be reused.
        let claim = |ticket: u32| {
            let is_posted = ticket != header.posted.0.load(Acquire);
            entry = header.ring[ticket as usize % RING_LENGTH].load(Relaxed) % RING_LENGTH;
            is_posted.then_some(ticket.wrapping_add(1))
        };
        header.taken.0.fetch_update(SeqCst, SeqCst, claim).ok()?;
        let slot = entry / MAX_PIECES;
        let [action, pieces, matrix, top, bottom, left, right] =
            header.slots[slot].task.each_ref().map(|word| word.load(Relaxed));
        let action = [Action::Pack, Action::Unpack, Action::Save][action % 3];
        let whole = Block { matrix, rows: top..bottom, columns: left..right };
        let (block, offset) = whole.piece(entry % MAX_PIECES, pieces.max(1));
        Some(Piece { slot, action, block, offset })
    }

    pub fn finish(&self, piece: &Piece) {
        self.header().slots[piece.slot].pending_pieces.fetch_sub(1, Release);
    }

    pub fn is_done(&self, slot: usize) -> bool {
        self.header().slots[slot].pending_pieces.load(Acquire) == 0
    }

    /// Set before `finish`, which publishes it.
    pub fn magnitude(&self, operand: usize) -> &AtomicU32 {
        &self.header().magnitudes[operand].0
    }

    /// Tells the thread that made the BLAS call to read a reply from the socket.
    pub fn announce_reply(&self) {
        self.header().replies.0.fetch_add(1, SeqCst);
        self.wake(u32::MAX, Waiter::CALLER);
    }

    pub fn reply_count(&self) -> u32 {
        self.header().replies.0.load(SeqCst)
    }

    /// Every `wake` changes it. Read it before looking for work, and pass it to `wait`.
    pub fn futex_value(&self) -> u32 {
        self.header().futex.0.load(SeqCst)
    }

    pub fn wake(&self, threads: u32, waiter: Waiter) {
        let Header { futex: word, sleepers, .. } = self.header();
        word.0.fetch_add(1, SeqCst);
        if sleepers.0.load(SeqCst) > 0 {
            let threads = threads.min(i32::MAX as u32);
            let _ = futex::wake_bitset(&word.0, futex::Flags::empty(), threads, waiter.0);
        }
    }

    /// Sleeps until it is woken or times out, unless the futex has changed since it was `seen`.
    pub fn wait(&self, seen: u32, timeout: Duration, waiter: Waiter) {
        let Header { futex: word, sleepers, .. } = self.header();
        let deadline = clock_gettime(ClockId::Monotonic) + timeout.try_into().unwrap_or_default();
        sleepers.0.fetch_add(1, SeqCst);
        let _ = futex::wait_bitset(&word.0, futex::Flags::empty(), seen, Some(&deadline), waiter.0);
        sleepers.0.fetch_sub(1, SeqCst);
    }
}

/// A futex bit set, so that a reply wakes the thread that made the BLAS call and no copy worker.
#[derive(Clone, Copy)]
pub struct Waiter(NonZero<u32>);

impl Waiter {
    const CALLER: Self = Self(NonZero::new(0b01).unwrap());
    pub const WORKER: Self = Self(NonZero::new(0b10).unwrap());
    pub const ANY: Self = Self(NonZero::new(0b11).unwrap());
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn an_old_kernel_gets_a_file_that_leaves_no_name_behind() {
        let file = unlinked_file_in(&std::env::temp_dir()).unwrap();
        SharedQueue::open(&file).unwrap().announce_reply();
        assert_eq!(SharedQueue::open(&file).unwrap().reply_count(), 1);
        assert_eq!(std::os::unix::fs::MetadataExt::nlink(&file.metadata().unwrap()), 0);
    }

    #[test]
    fn a_wait_that_nobody_wakes_lasts_until_its_timeout() {
        let (queue, started) = (SharedQueue::create().unwrap().0, Instant::now());
        queue.wait(queue.futex_value(), Duration::from_millis(30), Waiter::ANY);
        assert!(started.elapsed() >= Duration::from_millis(30));
    }

    #[test]
    fn a_reply_wakes_a_waiter_through_another_mapping() {
        let (program, file) = SharedQueue::create().unwrap();
        let (server, started) = (SharedQueue::open(&file).unwrap(), Instant::now());
        std::thread::scope(|scope| {
            scope.spawn(|| program.wait(0, Duration::from_secs(60), Waiter::ANY));
            while server.header().sleepers.0.load(SeqCst) == 0 {
                std::thread::yield_now();
            }
            server.announce_reply();
        });
        assert!(started.elapsed() < Duration::from_secs(60));
    }

    #[test]
    fn the_pieces_of_a_task_cover_its_block_once_and_free_its_slot() {
        let queue = SharedQueue::create().unwrap().0;
        for (rows, columns) in [(3..10, 5..105), (0..1000, 4..5), (1..2, 1..2)] {
            let block = Block { matrix: 1, rows, columns };
            let pieces = queue.post(2, Action::Unpack, &block, 16);
            let mut elements = 0;
            for _ in 0..pieces {
                assert!(!queue.is_done(2));
                let piece = queue.take().unwrap();
                assert_eq!((piece.slot, piece.action, piece.offset), (2, Action::Unpack, elements));
                elements += piece.block.elements();
                queue.finish(&piece);
            }
            assert_eq!(elements, block.elements());
            assert!(queue.is_done(2) && queue.take().is_none());
        }
    }
}
