//! The connection to the GPU process. CUDA is loaded there and never in the program, whose own
//! contexts, libraries and forks are therefore untouched.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::{Duration, Instant};

use gpuwhy_blas_core::board::{Board, Listener};
use gpuwhy_blas_core::protocol::{self, Gpu, Hello, Reply, Request, Welcome};
use gpuwhy_blas_core::{loader, settings as variables};

use crate::settings::Settings;
use crate::starter;
use crate::transfer::Transfer;
use crate::workers::Workers;

const TICK: Duration = Duration::from_millis(20);
const MAX_THREADS: usize = 16;

/// A program may close descriptors that it did not open, and the number may then be another file's.
static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);
static INODE: AtomicU64 = AtomicU64::new(0);

fn inode(descriptor: i32) -> Option<u64> {
    // SAFETY: zeros are a valid start for what fstat fills.
    let mut status: libc::stat = unsafe { std::mem::zeroed() };
    // SAFETY: a wrong descriptor is only an error.
    let is_open = unsafe { libc::fstat(descriptor, &mut status) } == 0;
    (is_open && status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino)
}

fn is_socket_ours() -> bool {
    inode(DESCRIPTOR.load(Relaxed)) == Some(INODE.load(Relaxed))
}

/// The GPU process ends when the last copy of the socket is closed.
pub(crate) fn close_socket() {
    if is_socket_ours() {
        // SAFETY: the descriptor is the link's, which does not use it again.
        unsafe { libc::close(DESCRIPTOR.swap(-1, Relaxed)) };
    }
}

pub(crate) enum Broken {
    Gone,
    Silent,
    Confused,
}

impl Broken {
    pub(crate) fn describe(&self) -> &'static str {
        match self {
            Self::Gone => "the GPU process ended unexpectedly",
            Self::Silent => "the GPU stopped answering",
            Self::Confused => "the GPU process asked for a block outside a matrix",
        }
    }
}

pub(crate) struct Link {
    socket: ManuallyDrop<UnixStream>,
    workers: Arc<Workers>,
}

impl Link {
    /// A restart keeps its `device`, so that results stay the same.
    pub(crate) fn start(settings: &Settings, device: Option<u32>) -> Result<(Self, Gpu), String> {
        // One core is left for the GPU process.
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let threads = settings.threads.unwrap_or_else(|| (cores() - 1).clamp(1, MAX_THREADS));
        let link = Self::spawn(settings, threads)
            .map_err(|error| format!("cannot start {}: {error}", settings.server.display()))?;
        let files = loader::objects().into_iter().map(|object| object.path);
        let hello = Hello {
            neighbours: files.filter(|file| file.to_str().is_some()).collect(),
            devices: settings.devices.clone(),
            last_device: device,
        };
        let gone = |_| format!("{} ended without answering", settings.server.display());
        // Its refusal can be read even if it has not waited for this.
        drop(protocol::send(&link.socket, &hello));
        let mut silence = Silence::default();
        while !silence.during(|| protocol::has_news(&link.socket, TICK)) {
            if silence.0 > settings.patience {
                return Err("the driver is not answering".to_owned());
            }
        }
        let gpu = protocol::receive::<Welcome>(&link.socket).map_err(gone)??;
        Ok((link, gpu))
    }

    fn spawn(settings: &Settings, threads: usize) -> io::Result<Self> {
        let (board, memory) = Board::create()?;
        let (ours, theirs) = UnixStream::pair()?;
        // A clone is never 0, 1 or 2, which are free in a program that has closed its streams.
        let socket = ours.try_clone()?;
        drop(ours);
        let version = protocol::VERSION.to_string();
        let command =
            [settings.server.as_ref(), protocol::SERVER_COMMAND.as_ref(), version.as_ref()];
        // It starts the real one and ends, so that the program is left with no child to wait for.
        starter::run(
            command,
            &["LD_PRELOAD", variables::RECORD],
            [theirs.as_fd(), memory.as_fd()],
        )?;
        INODE.store(inode(socket.as_raw_fd()).unwrap_or(0), Relaxed);
        DESCRIPTOR.store(socket.as_raw_fd(), Relaxed);
        Ok(Self { socket: ManuallyDrop::new(socket), workers: Workers::new(board, threads) })
    }

    pub(crate) fn is_gone(&self) -> bool {
        !is_socket_ours()
    }

    /// When it returns, no thread touches the matrices any more.
    pub(crate) fn run(
        &mut self,
        request: &Request,
        transfer: &Arc<Transfer>,
        patience: Duration,
    ) -> Result<Reply, Broken> {
        let board = &self.workers.board;
        let answers = board.answers();
        let _shift = self.workers.begin(transfer);
        protocol::send(&self.socket, request).map_err(|_| Broken::Gone)?;
        self.workers.wake(request.call.bytes_moved());
        let mut silence = Silence::default();
        loop {
            let heard = board.bell();
            if board.answers() != answers {
                break;
            }
            if self.workers.work_or_spin(heard) {
                silence = Silence::default();
                continue;
            }
            silence.during(|| board.sleep(heard, TICK, Listener::Anyone));
            if board.bell() != heard {
                silence = Silence::default();
            } else if self.workers.has_refused() {
                return Err(Broken::Confused);
            } else if protocol::has_news(&self.socket, Duration::ZERO) {
                break;
            } else if silence.0 > patience {
                return Err(Broken::Silent);
            }
        }
        protocol::receive(&self.socket).map_err(|_| Broken::Gone)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        close_socket();
    }
}

/// No wait counts for more than it asked for, so that a suspended job is not taken for hung.
#[derive(Default)]
struct Silence(Duration);

impl Silence {
    fn during<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        let (started, result) = (Instant::now(), wait());
        self.0 += started.elapsed().min(TICK);
        result
    }
}
