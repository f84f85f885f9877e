//! Memory that the program shares with its GPU process: a queue of copying tasks, and the buffers
//! that the GPU reads and writes. The GPU process posts tasks, and the program's threads do them.
#![allow(unsafe_code, reason = "shared memory and futexes have no safe interface")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::{Duration, UNIX_EPOCH};

use memmap2::{Advice, MmapRaw};

pub const BUFFER_BYTES: usize = 4 << 20;
/// Half of them for each direction.
pub const BUFFERS: usize = 16;
/// A task occupies a seat until it is done. The first seats each own a buffer.
pub const SEATS: usize = 256;
/// The link is fastest with large copies, and threads share the work best in small pieces.
const MAX_PIECES: usize = 32;
const QUEUE: usize = SEATS * MAX_PIECES;
const HEADER_BYTES: usize = size_of::<Header>().next_multiple_of(2 << 20);
const BYTES: usize = HEADER_BYTES + BUFFERS * BUFFER_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// From the program's matrix to the seat's buffer.
    Fill,
    /// The other way.
    Drain,
    /// Keep a copy of what a later `Drain` overwrites.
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

    /// The dimension along which it is split. Either way a piece is contiguous when packed.
    fn length(&self) -> usize {
        if self.columns.len() == 1 { self.rows.len() } else { self.columns.len() }
    }

    /// With the number of elements that come before it.
    fn piece(&self, number: usize, pieces: usize) -> (Self, usize) {
        let [start, end] = [number, number + 1].map(|at| self.length() * at / pieces);
        let within = |whole: &Range<usize>| whole.start + start..whole.start + end;
        match self.columns.len() {
            1 => (Self { rows: within(&self.rows), ..self.clone() }, start),
            _ => (Self { columns: within(&self.columns), ..self.clone() }, start * self.rows.len()),
        }
    }
}

/// One thread's share of a task.
pub struct Piece {
    pub seat: usize,
    pub action: Action,
    pub block: Block,
    /// Where it starts in the seat's buffer, in elements.
    pub offset: usize,
}

/// With a cache line to itself.
#[repr(C, align(128))]
struct Counter(AtomicU32);

#[repr(C, align(128))]
struct Seat {
    task: [AtomicUsize; 7],
    open_pieces: AtomicUsize,
}

/// All zeros is a valid start.
#[repr(C)]
struct Header {
    /// Changes whenever there is news for the program's threads, which sleep on it.
    bell: Counter,
    sleepers: Counter,
    posted: Counter,
    taken: Counter,
    answers: Counter,
    queue: [AtomicUsize; QUEUE],
    seats: [Seat; SEATS],
}

/// glibc has a function for it only since 2.27, and the kernel the call since 3.17.
fn file_in_memory() -> io::Result<File> {
    // SAFETY: the call takes a C string and flags.
    let descriptor = unsafe {
        libc::syscall(libc::SYS_memfd_create, c"gpuwhy-blas".as_ptr(), libc::MFD_CLOEXEC)
    };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    let file = unsafe { File::from_raw_fd(descriptor as i32) };
    file.set_len(BYTES as u64).map(|()| file)
}

/// Its room is taken at once, so that a full folder is an error here and no SIGBUS in the program.
fn nameless_file_in(folder: &Path) -> io::Result<File> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let path = folder.join(format!("gpuwhy-blas-{}-{now}", std::process::id()));
    let create = || {
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        std::fs::remove_file(&path)?;
        loop {
            // SAFETY: it takes numbers, and the descriptor is open.
            match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, BYTES as libc::off_t) } {
                0 => return Ok(file),
                libc::EINTR => {}
                code => return Err(io::Error::from_raw_os_error(code)),
            }
        }
    };
    create().map_err(|error| {
        io::Error::other(format!("its buffers cannot be kept in {}: {error}", folder.display()))
    })
}

pub struct Board(MmapRaw);

impl Board {
    /// The file is for the GPU process to open.
    pub fn create() -> io::Result<(Self, File)> {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: it fills the structure.
        unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
        // Past that limit the kernel sends a signal that ends the program.
        if limit.rlim_cur < BYTES as libc::rlim_t {
            let needed = BYTES.div_ceil(1 << 20);
            return Err(io::Error::other(format!(
                "`ulimit -f` is under the {needed} MiB of its buffers"
            )));
        }
        let file = file_in_memory().or_else(|_| nameless_file_in("/dev/shm".as_ref()))?;
        Ok((Self::open(&file)?, file))
    }

    pub fn open(file: &File) -> io::Result<Self> {
        let memory = MmapRaw::map_raw(file)?;
        if memory.len() != BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        drop(memory.advise(Advice::DontFork));
        drop(memory.advise(Advice::HugePage));
        Ok(Self(memory))
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping is large enough and page-aligned, and a header is only atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// They lie one after another.
    pub fn buffer(&self, seat: usize) -> Option<*mut u8> {
        let start = HEADER_BYTES + seat * BUFFER_BYTES;
        (seat < BUFFERS).then(|| self.0.as_mut_ptr().wrapping_add(start))
    }

    /// Only one thread posts, and it rings afterwards. Returns the number of pieces.
    pub fn post(&self, seat: usize, action: Action, block: &Block, piece_elements: usize) -> usize {
        let (header, Block { matrix, rows, columns }) = (self.header(), block);
        let pieces = (block.elements() / piece_elements).min(block.length()).clamp(1, MAX_PIECES);
        let words =
            [action as usize, pieces, *matrix, rows.start, rows.end, columns.start, columns.end];
        for (place, word) in header.seats[seat].task.iter().zip(words) {
            place.store(word, Relaxed);
        }
        header.seats[seat].open_pieces.store(pieces, Relaxed);
        let first = header.posted.0.load(Relaxed);
        for number in 0..pieces {
            header.queue[(first as usize + number) % QUEUE]
                .store(seat * MAX_PIECES + number, Relaxed);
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
        // The entry is read first: once it is taken, its place in the queue may be used again.
        let claim = |ticket: u32| {
            let is_posted = ticket != header.posted.0.load(Acquire);
            entry = header.queue[ticket as usize % QUEUE].load(Relaxed) % QUEUE;
            is_posted.then_some(ticket.wrapping_add(1))
        };
        header.taken.0.fetch_update(SeqCst, SeqCst, claim).ok()?;
        let seat = entry / MAX_PIECES;
        let [action, pieces, matrix, top, bottom, left, right] =
            header.seats[seat].task.each_ref().map(|word| word.load(Relaxed));
        let action = [Action::Fill, Action::Drain, Action::Save][action % 3];
        let whole = Block { matrix, rows: top..bottom, columns: left..right };
        let (block, offset) = whole.piece(entry % MAX_PIECES, pieces.max(1));
        Some(Piece { seat, action, block, offset })
    }

    pub fn finish(&self, piece: &Piece) {
        self.header().seats[piece.seat].open_pieces.fetch_sub(1, Release);
    }

    pub fn is_done(&self, seat: usize) -> bool {
        self.header().seats[seat].open_pieces.load(Acquire) == 0
    }

    /// Tells the calling thread to read the socket.
    pub fn announce_answer(&self) {
        self.header().answers.0.fetch_add(1, SeqCst);
        self.ring(u32::MAX, Listener::Caller);
    }

    pub fn answers(&self) -> u32 {
        self.header().answers.0.load(SeqCst)
    }

    pub fn bell(&self) -> u32 {
        self.header().bell.0.load(SeqCst)
    }

    pub fn ring(&self, threads: u32, whom: Listener) {
        let header = self.header();
        header.bell.0.fetch_add(1, SeqCst);
        if header.sleepers.0.load(SeqCst) > 0 {
            self.futex(libc::FUTEX_WAKE_BITSET, threads.min(i32::MAX as u32), None, whom);
        }
    }

    /// Until the bell rings after `heard`, or for `limit`.
    pub fn sleep(&self, heard: u32, limit: Duration, who: Listener) {
        let mut end = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: it fills a valid structure.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut end) };
        let later = Duration::new(end.tv_sec as u64, end.tv_nsec as u32) + limit;
        (end.tv_sec, end.tv_nsec) = (later.as_secs() as _, later.subsec_nanos().into());
        let sleepers = &self.header().sleepers.0;
        sleepers.fetch_add(1, SeqCst);
        self.futex(libc::FUTEX_WAIT_BITSET, heard, Some(&end), who);
        sleepers.fetch_sub(1, SeqCst);
    }

    fn futex(&self, operation: i32, value: u32, end: Option<&libc::timespec>, who: Listener) {
        let word = self.header().bell.0.as_ptr();
        let end = end.map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the word is mapped and aligned, and the time is valid or null.
        unsafe { libc::syscall(libc::SYS_futex, word, operation, value, end, 0usize, who as u32) };
    }
}

/// Futex bit sets: an answer wakes only the thread that made the call.
#[derive(Clone, Copy)]
pub enum Listener {
    Caller = 1,
    Worker = 2,
    Anyone = 3,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_kernel_gets_a_file_that_leaves_no_name_behind() {
        let file = nameless_file_in(&std::env::temp_dir()).unwrap();
        Board::open(&file).unwrap().announce_answer();
        assert_eq!(Board::open(&file).unwrap().answers(), 1);
        assert_eq!(std::os::unix::fs::MetadataExt::nlink(&file.metadata().unwrap()), 0);
    }

    #[test]
    fn a_sleeper_that_nobody_wakes_really_sleeps() {
        let (board, started) = (Board::create().unwrap().0, std::time::Instant::now());
        board.sleep(board.bell(), Duration::from_millis(30), Listener::Anyone);
        assert!(started.elapsed() >= Duration::from_millis(30));
    }
}
