//! The process that runs one program's BLAS calls on the GPU. The preloaded library starts it, with
//! a socket as its standard input and their shared memory as its standard output.
//! docs/blas-engine.md describes the design.

mod device;
mod executor;
mod lapack;
mod level_3;
mod libraries;
mod memory;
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
use gpuwhy_blas_core::gpu::Stop;
use gpuwhy_blas_core::protocol::{self, Gpu, Hello, Request, Welcome, is_readable};
use gpuwhy_blas_core::queue::{BUFFERS, SharedQueue};
use gpuwhy_blas_core::settings;
use gpuwhy_cuda::{Attribute, Driver, Error};

use crate::device::Device;
use crate::executor::Executor;
use crate::libraries::Libraries;

/// It spins this long after a call, since the next often comes sooner than a wake-up would.
const SPIN: Duration = Duration::from_micros(300);
/// After this long without a call the matrices' memory is freed.
const MEMORY_IDLE: Duration = Duration::from_secs(2);
/// After this long the process ends, and its context with it. Starting again costs about a second.
const PROCESS_IDLE: Duration = Duration::from_secs(300);
/// The fewest FP32 cores that any GPU since Maxwell has in a multiprocessor.
const CORES_PER_MULTIPROCESSOR: f64 = 64.0;
/// Each needs a buffer for uploads and one for downloads.
const MAX_GPUS: usize = BUFFERS / 2;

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
    let started = Instant::now();
    let driver = Driver::load().map_err(|error| format!("there is no NVIDIA driver ({error})"))?;
    let explained = |error: Error| match error {
        Error::Status(status) => driver.status_name(status).unwrap_or(error.to_string()),
        _ => error.to_string(),
    };
    let enter = |number| {
        let entered = driver.enter(number);
        entered.map_err(|error| format!("GPU {number} cannot be used: {}", explained(error)))
    };
    let load = || {
        let major = driver.cuda_version().check("cuDriverGetVersion")? / 1000;
        let loaded = Libraries::load(&(host.cublas_files)(&hello.loaded_files), major);
        loaded.inspect(|libraries| drop(hello.loads_solver.then(|| libraries.cusolver())))
    };
    // Reading the libraries from disk takes as long as starting the driver.
    let (numbers, context, libraries) = std::thread::scope(|scope| -> Result<_> {
        let loading = scope.spawn(load);
        driver.init().map_err(|error| format!("CUDA does not start: {}", explained(error)))?;
        let numbers = choose_devices(&driver, hello)?;
        let context = enter(numbers[0])?;
        Ok((numbers, context, loading.join().map_err(|_| "cuBLAS cannot be loaded")??))
    })?;
    let open = |number| Device::new(number, &context, queue, &libraries);
    let number = numbers[0];
    device::pin(&context, queue)?;
    let mut devices = vec![open(number)?];
    // A further GPU that is full or broken is only left out.
    devices.extend(numbers[1..].iter().flat_map(|other| enter(*other).and_then(|_| open(*other))));
    enter(number)?;
    let attribute = |which| driver.attribute(number, which).map_or(0.0, f64::from);
    let cycles = attribute(Attribute::Multiprocessors) * attribute(Attribute::ClockKilohertz) * 1e3;
    let single = 2.0 * CORES_PER_MULTIPROCESSOR * cycles;
    let gpu = Gpu {
        name: driver.device_name(number).check("cuDeviceGetName")?,
        device: number,
        other_devices: devices[1..].iter().map(|device| device.number).collect(),
        cublas: libraries.cublas_file.display().to_string(),
        start_seconds: started.elapsed().as_secs_f64(),
        flops: [single, single / attribute(Attribute::SingleToDoubleRatio).max(2.0)],
    };
    if protocol::send(socket, &Welcome::Ok(gpu)).is_ok() {
        drop(serve_calls(
            socket,
            queue,
            &mut Executor::new(&driver, devices, host.free_memory_bytes),
        ));
    }
    exit_now();
    Ok(())
}

/// The first takes the calls, and any others share the large ones. A GPU in exclusive mode is used
/// only if it is named, since the program could then not use it.
fn choose_devices(driver: &Driver, hello: &Hello) -> Result<Vec<u32>> {
    let count = driver.device_count().check("cuDeviceGetCount")?;
    let is_shared = |number: &u32| driver.attribute(*number, Attribute::ComputeMode) == Ok(0);
    let mut usable: Vec<u32> = match hello.devices.as_slice() {
        [] => (0..count).filter(is_shared).collect(),
        listed => listed.iter().copied().filter(|number| *number < count).collect(),
    };
    if let Some(number) = hello.last_device.filter(|_| !hello.spreads) {
        usable = vec![number];
    }
    usable.truncate(if hello.spreads { MAX_GPUS } else { 1 });
    let variable = settings::DEVICES;
    match hello.devices.first() {
        _ if !usable.is_empty() => Ok(usable),
        _ if count == 0 => Err("there is no GPU".to_owned()),
        Some(first) => Err(format!("GPU {first} was asked for, but the last is {}", count - 1)),
        None => Err(format!(
            "the GPU admits only one process; set {variable}=0 to let the BLAS be that one"
        )),
    }
}

fn serve_calls(
    socket: &UnixStream,
    queue: &SharedQueue,
    executor: &mut Executor,
) -> io::Result<()> {
    let idle = settings::number(settings::IDLE_SECONDS).map_or(PROCESS_IDLE, Duration::from_secs);
    // A program that waited for the start must get its first call in, however short `idle` is.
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
        let reply = executor.execute(&request);
        let has_failed = matches!(reply, Err(Stop::Failed(_)));
        if request.frees_memory && !has_failed {
            executor.free_memory();
        }
        // Wake the reader first: a reply with many pivots overfills the socket, and `send` blocks.
        queue.announce_reply();
        protocol::send(socket, &reply)?;
        if has_failed {
            return Ok(());
        }
    }
}
