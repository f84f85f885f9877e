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

use gpuwhy_blas_core::loader;
use gpuwhy_blas_core::protocol::{self, Gpu, Hello, Reply, Request, Welcome};
use gpuwhy_blas_core::queue::{SharedQueue, Waiter};

use crate::settings::Settings;
use crate::spawn;
use crate::transfer::Transfer;
use crate::workers::Workers;

const TICK: Duration = Duration::from_millis(20);

pub(crate) const CLOSED: &str = "the GPU process ended unexpectedly";

/// The socket's descriptor and inode. A program may close descriptors that it did not open, and
/// reuse the number, so the inode is checked before the socket is used or closed.
static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);
static INODE: AtomicU64 = AtomicU64::new(0);

fn socket_inode(descriptor: i32) -> Option<u64> {
    // SAFETY: zeros are a valid start for what fstat fills.
    let mut status: libc::stat = unsafe { std::mem::zeroed() };
    // SAFETY: a closed descriptor is only an error. rustix would require an open one.
    let is_open = unsafe { libc::fstat(descriptor, &mut status) } == 0;
    (is_open && status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino)
}

fn is_socket_open() -> bool {
    socket_inode(DESCRIPTOR.load(Relaxed)) == Some(INODE.load(Relaxed))
}

/// Also runs after a fork, since the GPU process exits only when every copy is closed.
pub(crate) extern "C" fn close_socket() {
    if is_socket_open() {
        // SAFETY: the descriptor is the connection's, which does not use it again.
        unsafe { libc::close(DESCRIPTOR.swap(-1, Relaxed)) };
    }
}

pub(crate) struct Connection {
    socket: ManuallyDrop<UnixStream>,
    workers: Arc<Workers>,
}

impl Connection {
    /// It does not wait for CUDA. After a restart, `last_device` is the GPU used before, so that
    /// results stay the same.
    pub(crate) fn start(
        settings: &Settings,
        last_device: Option<u32>,
        is_in_background: bool,
    ) -> Result<Self, String> {
        let connection = Self::spawn(settings)
            .map_err(|error| format!("cannot start {}: {error}", settings.server.display()))?;
        let files = loader::objects().into_iter().map(|object| object.path);
        let hello = Hello {
            loaded_files: files.filter(|file| file.to_str().is_some()).collect(),
            devices: settings.devices.clone(),
            spreads: settings.spreads,
            loads_solver: is_in_background,
            last_device,
        };
        // This fails if the process has sent an error and exited. `welcome` reads that error.
        drop(protocol::send(&connection.socket, &hello));
        Ok(connection)
    }

    /// `None` if CUDA is still starting, which it `waits` for or not.
    pub(crate) fn welcome(&self, settings: &Settings, waits: bool) -> Result<Option<Gpu>, String> {
        let (mut stall, tick) = (Stall::default(), if waits { TICK } else { Duration::ZERO });
        while !stall.measure(|| protocol::is_readable(&self.socket, tick)) {
            if !waits {
                return Ok(None);
            } else if stall.0 > settings.timeout {
                return Err("the driver is not answering".to_owned());
            }
        }
        let gone = |_| format!("{} ended without answering", settings.server.display());
        protocol::receive::<Welcome>(&self.socket).map_err(gone)?.map(Some)
    }

    /// The program may have closed the socket. Between calls, a process that `is_ready` sends nothing, so what can be read is its end.
    pub(crate) fn is_lost(&self, is_ready: bool) -> bool {
        !is_socket_open() || is_ready && protocol::is_readable(&self.socket, Duration::ZERO)
    }

    fn spawn(settings: &Settings) -> io::Result<Self> {
        let (queue, memory) = SharedQueue::create()?;
        let (ours, theirs) = UnixStream::pair()?;
        // `ours` may be 0, 1 or 2 if the program has closed those. A clone never is.
        let socket = ours.try_clone()?;
        drop(ours);
        // This child starts the real GPU process and exits, leaving the program no child to reap.
        spawn::run_server(&settings.server, [theirs.as_fd(), memory.as_fd()])?;
        INODE.store(socket_inode(socket.as_raw_fd()).unwrap_or(0), Relaxed);
        DESCRIPTOR.store(socket.as_raw_fd(), Relaxed);
        Ok(Self {
            socket: ManuallyDrop::new(socket),
            workers: Workers::new(queue, settings.copy_threads()),
        })
    }

    /// Sends the request, and does copy tasks until the reply comes. When it returns, no thread is
    /// touching the matrices. `timeout` is the longest time without progress.
    pub(crate) fn run(
        &mut self,
        request: &Request,
        transfer: &Arc<Transfer>,
        timeout: Duration,
    ) -> Result<Reply, &'static str> {
        let queue = &self.workers.queue;
        let replies = queue.reply_count();
        let _active = self.workers.begin(transfer);
        protocol::send(&self.socket, request).map_err(|_| CLOSED)?;
        self.workers.wake(request.call.bytes_moved());
        let mut stall = Stall::default();
        loop {
            let seen = queue.futex_value();
            if queue.reply_count() != replies {
                break;
            }
            if self.workers.work_or_spin(seen) {
                stall = Stall::default();
                continue;
            }
            stall.measure(|| queue.wait(seen, TICK, Waiter::ANY));
            if queue.futex_value() != seen {
                stall = Stall::default();
                // The threads end while a long factorisation runs.
                self.workers.replace_ended(request.call.bytes_moved());
            } else if self.workers.has_bad_task() {
                return Err("the GPU process asked for a block outside a matrix");
            } else if protocol::is_readable(&self.socket, Duration::ZERO) {
                break;
            } else if stall.0 > timeout {
                return Err("the GPU stopped answering");
            }
        }
        protocol::receive(&self.socket).map_err(|_| CLOSED)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        close_socket();
    }
}

/// Time without progress. Each wait counts for at most a `TICK`, so that a job that was suspended
/// does not time out when it resumes.
#[derive(Default)]
struct Stall(Duration);

impl Stall {
    fn measure<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        let (started, result) = (Instant::now(), wait());
        self.0 += started.elapsed().min(TICK);
        result
    }
}
