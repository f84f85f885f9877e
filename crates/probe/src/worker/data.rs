//! Reads a folder's files as a data loader would, in random order, bypassing the page cache.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpuwhy_evidence::DataRead;

use super::report::{observed, step};
use crate::protocol::Observation;

/// Four loader workers for each of four GPUs.
const READERS: u32 = 16;
const LISTING_TIME: Duration = Duration::from_secs(2);
const MAX_FILES: usize = 500_000;
const READING_TIME: Duration = Duration::from_secs(3);
const BLOCK_BYTES: usize = 1 << 20;
/// Readers share a larger file in pieces of this size.
const PIECE_BYTES: u64 = 32 << 20;
/// Pieces of one file beyond this would not be reached in time.
const MAX_PIECES: u64 = 4096;
/// O_DIRECT needs an aligned buffer.
const ALIGNMENT: usize = 4096;

/// A file, and where in it to start.
type Piece = (Arc<Path>, u64);

struct Work {
    pieces: VecDeque<Piece>,
    /// Files that a reader has taken, and has not yet split into pieces.
    unsplit: usize,
    total: DataRead,
    first_error: Option<io::Error>,
}

pub(super) fn read(folder: &Path) -> Result<(), String> {
    step("the listing of the files");
    let mut first_error = None;
    let files = shuffled(files_in(folder, &mut first_error));
    let pieces = files.into_iter().map(|file| (file.into(), 0)).collect();
    let total =
        DataRead { path: folder.display().to_string(), readers: READERS, ..DataRead::default() };
    let work = Mutex::new(Work { pieces, unsplit: 0, total, first_error });
    step("the reading of the files");
    let began = Instant::now();
    let read = || reader(&work, began + READING_TIME);
    std::thread::scope(|scope| {
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, read).map(drop);
        // With fewer readers, the disk would seem slower than it is.
        (0..READERS).try_for_each(start)
    })
    .map_err(|error| format!("its {READERS} threads cannot be started: {error}"))?;
    let Work { total, first_error, .. } = work.into_inner().map_err(|error| error.to_string())?;
    if total.bytes == 0 {
        let cause = first_error.map(|error| format!("its files cannot be read: {error}"));
        return Err(cause.unwrap_or_else(|| "no file with any data was found in it".to_owned()));
    }
    observed(Observation::Data(DataRead { seconds: began.elapsed().as_secs_f64(), ..total }));
    Ok(())
}

fn shuffled(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    let order = RandomState::new();
    paths.sort_by_cached_key(|path| order.hash_one(path));
    paths
}

/// Follows links, which data sets are often made of. The time limit may cut the listing short, so it
/// visits folders in random order. walkdir could do that only by first reading each folder to its end.
fn files_in(top: &Path, first_error: &mut Option<io::Error>) -> Vec<PathBuf> {
    if top.is_file() {
        return vec![top.to_owned()];
    }
    let (mut folders, mut files, mut seen) = (vec![top.to_owned()], Vec::new(), HashSet::new());
    let deadline = Instant::now() + LISTING_TIME;
    let is_enough =
        |files: &Vec<_>| files.len() >= MAX_FILES || !files.is_empty() && Instant::now() > deadline;
    while let Some(folder) = folders.pop().filter(|_| !is_enough(&files)) {
        if !folder.metadata().is_ok_and(|info| seen.insert((info.dev(), info.ino()))) {
            continue;
        }
        let mut inner = Vec::new();
        let entries =
            std::fs::read_dir(&folder).map_err(|error| _ = first_error.get_or_insert(error));
        for entry in entries.into_iter().flatten().map_while(Result::ok) {
            let listed = entry.file_type().ok().filter(|kind| !kind.is_symlink());
            match listed.or_else(|| Some(entry.path().metadata().ok()?.file_type())) {
                Some(kind) if kind.is_dir() => inner.push(entry.path()),
                Some(kind) if kind.is_file() => files.push(entry.path()),
                _ => {}
            }
            if is_enough(&files) {
                break;
            }
        }
        folders.extend(shuffled(inner));
    }
    files
}

/// One reader thread. It returns when no piece is left, and none can be added.
fn reader(work: &Mutex<Work>, deadline: Instant) -> Option<()> {
    let mut memory = vec![0; BLOCK_BYTES + ALIGNMENT];
    let start = memory.as_ptr().align_offset(ALIGNMENT);
    let block = &mut memory[start..start + BLOCK_BYTES];
    while Instant::now() < deadline {
        let mut queue = work.lock().ok()?;
        let Some((path, offset)) = queue.pieces.pop_front() else {
            if queue.unsplit == 0 {
                break;
            }
            drop(queue);
            std::thread::yield_now();
            continue;
        };
        queue.unsplit += usize::from(offset == 0);
        drop(queue);
        if offset == 0 {
            let pieces = path.metadata().map_or(0, |file| file.len().div_ceil(PIECE_BYTES));
            let mut work = work.lock().ok()?;
            let rest = (1..pieces.min(MAX_PIECES)).map(|index| (path.clone(), index * PIECE_BYTES));
            work.pieces.extend(rest);
            work.unsplit -= 1;
        }
        let direct = read_piece(&path, offset, libc::O_DIRECT, block, deadline);
        let is_cached =
            direct.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL));
        let read = if is_cached { read_piece(&path, offset, 0, block, deadline) } else { direct };
        let Work { total, first_error, .. } = &mut *work.lock().ok()?;
        match read {
            Ok(bytes) => {
                total.bytes += bytes;
                total.files += u64::from(offset == 0);
                total.cached_files += u64::from(offset == 0 && is_cached);
            }
            Err(error) => {
                total.unreadable_files += u64::from(offset == 0);
                first_error.get_or_insert(error);
            }
        }
    }
    Some(())
}

fn read_piece(
    path: &Path,
    offset: u64,
    flags: i32,
    block: &mut [u8],
    deadline: Instant,
) -> io::Result<u64> {
    let file = File::options().read(true).custom_flags(flags).open(path)?;
    let mut done = 0;
    while done < PIECE_BYTES {
        let count = file.read_at(block, offset + done)?;
        done += count as u64;
        if count < block.len() || Instant::now() > deadline {
            break;
        }
    }
    Ok(done)
}
