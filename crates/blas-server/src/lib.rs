//! The process that runs one program's BLAS calls on the GPU. The preloaded library starts it, with
//! a socket as its standard input and their shared memory as its standard output.
//! docs/blas-engine.md describes the design.

mod condition;
mod device;
mod executor;
mod kernels;
mod libraries;
mod op;
mod pipeline;
mod schedule;
mod tiling;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpuwhy_blas_core::backoff::try_yield;
use gpuwhy_blas_core::protocol::{self, Gpu, Hello, Reply, Request, Welcome, is_readable};
use gpuwhy_blas_core::queue::SharedQueue;
use gpuwhy_blas_core::settings;
use gpuwhy_cuda::{Attribute, Driver, Error};

use crate::device::Device;
use crate::executor::Executor;
use crate::kernels::Blas;

/// It spins this long after a call, since the next often comes sooner than a wake-up would.
const SPIN: Duration = Duration::from_micros(300);
/// After this long without a call the matrices' memory is freed.
const MEMORY_IDLE: Duration = Duration::from_secs(2);
/// After this long the process ends, and its context with it. Starting again costs about a second.
const PROCESS_IDLE: Duration = Duration::from_secs(300);
/// The fewest FP32 cores that any GPU since Maxwell has in a multiprocessor.
const CORES_PER_MULTIPROCESSOR: f64 = 64.0;

/// The error is a message for the user.
type Result<T, E = String> = std::result::Result<T, E>;

/// Adds the name of the CUDA call to its error.
trait Check<T> {
    fn check(self, what: &str) -> Result<T>;
}

impl<T> Check<T> for gpuwhy_cuda::Result<T> {
    fn check(self, what: &str) -> Result<T> {
        self.map_err(|error| format!("{what} failed: {error}"))
    }
}

/// Look-ups that the executable provides, so that this crate need not depend on it.
pub struct Host {
    /// The candidates, best first, given the files that the program has loaded.
    pub cublas_files: fn(&[PathBuf]) -> Vec<PathBuf>,
    pub free_memory_bytes: fn() -> u64,
}

/// Serves one program until it closes the socket. `version` is its library's protocol version.
pub fn serve(version: u32, host: &Host) -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let memory = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // Anything that a library printed would land in the shared memory.
    rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    // Leave the terminal's session: Ctrl-C is meant for the program.
    let _ = rustix::process::setsid();
    let refuse = |reason: String| protocol::send(&socket, &Welcome::Err(reason));
    if version != protocol::VERSION {
        return refuse("the library is of another release; run `gpuwhy blas install` again".into());
    }
    let (queue, hello) = (SharedQueue::open(&memory)?, protocol::receive(&socket)?);
    let watched = socket.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        protocol::wait_for_hang_up(&watched);
        exit_now();
    })?;
    start(&socket, &queue, &hello, host).or_else(refuse)
}

/// By SIGKILL, since the driver's exit handlers can hang. The kernel frees everything anyway.
fn exit_now() {
    let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
}

fn start(socket: &UnixStream, queue: &SharedQueue, hello: &Hello, host: &Host) -> Result<()> {
    let driver = Driver::load().map_err(|error| format!("there is no NVIDIA driver ({error})"))?;
    let explained = |error: Error| match error {
        Error::Status(status) => driver.status_name(status).unwrap_or(error.to_string()),
        _ => error.to_string(),
    };
    driver.init().map_err(|error| format!("CUDA does not start: {}", explained(error)))?;
    let number = choose_device(&driver, hello)?;
    let context = (driver.enter(number))
        .map_err(|error| format!("GPU {number} cannot be used: {}", explained(error)))?;
    let major = driver.cuda_version().check("cuDriverGetVersion")? / 1000;
    let blas = Blas::new(&context, &(host.cublas_files)(&hello.loaded_files), major)?;
    let device = Device::new(&context, queue, blas)?;
    let attribute = |which| driver.attribute(number, which).map_or(0.0, f64::from);
    let cycles = attribute(Attribute::Multiprocessors) * attribute(Attribute::ClockKilohertz) * 1e3;
    let single = 2.0 * CORES_PER_MULTIPROCESSOR * cycles;
    let gpu = Gpu {
        name: driver.device_name(number).check("cuDeviceGetName")?,
        device: number,
        cublas: device.blas.file.display().to_string(),
        flops: [single, single / attribute(Attribute::SingleToDoubleRatio).max(2.0)],
    };
    if protocol::send(socket, &Welcome::Ok(gpu)).is_ok() {
        drop(serve_calls(socket, &mut Executor::new(device, host.free_memory_bytes)));
    }
    exit_now();
    Ok(())
}

/// A GPU in exclusive mode is used only if it is named, since the program could then not use it.
fn choose_device(driver: &Driver, hello: &Hello) -> Result<u32> {
    let count = driver.device_count().check("cuDeviceGetCount")?;
    let is_shared = |number: &u32| driver.attribute(*number, Attribute::ComputeMode) == Ok(0);
    if let Some(number) = hello.last_device {
        return Ok(number);
    }
    match hello.devices.as_slice() {
        [] if count == 0 => Err("there is no GPU".to_owned()),
        [] => (0..count).find(is_shared).ok_or_else(|| {
            let variable = settings::DEVICES;
            format!("the GPU admits only one process; set {variable}=0 to let the BLAS be that one")
        }),
        listed => listed.iter().copied().find(|number| *number < count).ok_or_else(|| {
            format!("GPU {} was asked for, but the last is {}", listed[0], count.saturating_sub(1))
        }),
    }
}

fn serve_calls(socket: &UnixStream, executor: &mut Executor) -> io::Result<()> {
    let idle = settings::number(settings::IDLE_SECONDS).map_or(PROCESS_IDLE, Duration::from_secs);
    // The first call follows the answer to `Hello` at once, unless the program is suspended.
    let mut timeout = idle.max(MEMORY_IDLE);
    loop {
        let spin_end = Instant::now() + SPIN;
        while Instant::now() < spin_end && !is_readable(socket, Duration::ZERO) && try_yield() {}
        if !is_readable(socket, MEMORY_IDLE.min(timeout)) {
            executor.free_memory();
            if !is_readable(socket, timeout.saturating_sub(MEMORY_IDLE)) {
                return Ok(());
            }
        }
        timeout = idle;
        let request: Request = protocol::receive(socket)?;
        let frees_memory = request.frees_memory;
        let reply = executor.execute(request).unwrap_or_else(Reply::Failed);
        let has_failed = matches!(reply, Reply::Failed(_));
        if frees_memory && !has_failed {
            executor.free_memory();
        }
        // Wake the reader first: a reply with many pivots overfills the socket, and `send` blocks.
        executor.device.queue.announce_reply();
        protocol::send(socket, &reply)?;
        if has_failed {
            return Ok(());
        }
    }
}
