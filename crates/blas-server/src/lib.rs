//! The process that runs one program's BLAS calls on the GPU. The preloaded library starts it, with
//! a socket as its standard input and their shared memory as its standard output.
//! docs/blas-engine.md describes the design.

mod condition;
mod device;
mod kernels;
mod libraries;
mod op;
mod pipeline;
mod schedule;
mod tiling;
mod worker;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpuwhy_blas_core::board::Board;
use gpuwhy_blas_core::courtesy::try_yield;
use gpuwhy_blas_core::protocol::{self, Gpu, Hello, Reply, Request, Welcome};
use gpuwhy_blas_core::settings;
use gpuwhy_cuda::{Attribute, Driver};

use device::Device;
use worker::Worker;

/// Calls often follow each other more closely than a wake-up takes.
const SPIN: Duration = Duration::from_micros(300);
/// After this long without a call the matrices' memory is freed.
const MEMORY_IDLE: Duration = Duration::from_secs(2);
/// After this long the process ends, and its context with it. Starting again costs about a second.
const PROCESS_IDLE: Duration = Duration::from_secs(300);
/// The fewest that any GPU since Maxwell has in a multiprocessor.
const LANES_PER_MULTIPROCESSOR: f64 = 64.0;

/// What went wrong, for the user.
type Failure = String;

trait Named<T> {
    fn named(self, what: &str) -> Result<T, Failure>;
}

impl<T> Named<T> for gpuwhy_cuda::Result<T> {
    fn named(self, what: &str) -> Result<T, Failure> {
        self.map_err(|error| format!("{what} failed: {error}"))
    }
}

/// What the executable knows how to look up.
pub struct Host {
    /// The candidates, best first, given the files that the program has loaded.
    pub cublas_files: fn(&[PathBuf]) -> Vec<PathBuf>,
    pub free_memory_bytes: fn() -> u64,
}

pub fn serve(version: u32, host: &Host) -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let memory = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // Anything that a library printed would land in the shared memory.
    rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    // A terminal's signals are for the program.
    let _ = rustix::process::setsid();
    let refuse = |reason: Failure| protocol::send(&socket, &Welcome::Err(reason));
    if version != protocol::VERSION {
        return refuse("the library is of another release; run `gpuwhy blas install` again".into());
    }
    let (board, hello) = (Board::open(&memory)?, protocol::receive(&socket)?);
    let watched = socket.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        protocol::wait_for_hang_up(&watched);
        end_now();
    })?;
    start(&socket, &board, &hello, host).or_else(refuse)
}

/// The driver's exit handlers can hang, and the kernel frees everything anyway.
fn end_now() {
    let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
}

fn start(socket: &UnixStream, board: &Board, hello: &Hello, host: &Host) -> Result<(), Failure> {
    let driver = Driver::load().map_err(|error| format!("there is no NVIDIA driver ({error})"))?;
    let explained = |error: gpuwhy_cuda::Error| match error {
        gpuwhy_cuda::Error::Status(status) => {
            driver.status_name(status).unwrap_or(error.to_string())
        }
        _ => error.to_string(),
    };
    driver.init().map_err(|error| format!("CUDA does not start: {}", explained(error)))?;
    let number = choose_device(&driver, hello)?;
    let context = (driver.enter(number))
        .map_err(|error| format!("GPU {number} cannot be used: {}", explained(error)))?;
    let major = driver.cuda_version().named("cuDriverGetVersion")? / 1000;
    let device = Device::new(&context, board, &(host.cublas_files)(&hello.neighbours), major)?;
    let attribute = |which| driver.attribute(number, which).map_or(0.0, f64::from);
    let cycles = attribute(Attribute::Multiprocessors) * attribute(Attribute::ClockKilohertz) * 1e3;
    let single = 2.0 * LANES_PER_MULTIPROCESSOR * cycles;
    let gpu = Gpu {
        name: driver.device_name(number).named("cuDeviceGetName")?,
        device: number,
        cublas: device.blas.cublas.file.display().to_string(),
        flops: [single, single / attribute(Attribute::SingleToDoubleRatio).max(2.0)],
    };
    if protocol::send(socket, &Welcome::Ok(gpu)).is_ok() {
        drop(answer_calls(socket, board, &mut Worker::new(device, host.free_memory_bytes)));
    }
    end_now();
    Ok(())
}

/// An exclusive GPU admits one process, and the program may want to be that one.
fn choose_device(driver: &Driver, hello: &Hello) -> Result<u32, Failure> {
    let count = driver.device_count().named("cuDeviceGetCount")?;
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

fn answer_calls(socket: &UnixStream, board: &Board, worker: &mut Worker) -> io::Result<()> {
    let idle = settings::number(settings::IDLE_SECONDS).map_or(PROCESS_IDLE, Duration::from_secs);
    // The first call follows the welcome at once, unless the program is suspended.
    let mut patience = idle.max(MEMORY_IDLE);
    loop {
        let answered = Instant::now();
        while answered.elapsed() < SPIN
            && !protocol::has_news(socket, Duration::ZERO)
            && try_yield()
        {}
        if !protocol::has_news(socket, MEMORY_IDLE.min(patience)) {
            worker.free_memory();
            if !protocol::has_news(socket, patience.saturating_sub(MEMORY_IDLE)) {
                return Ok(());
            }
        }
        patience = idle;
        let request: Request = protocol::receive(socket)?;
        let frees_memory = request.frees_memory;
        let reply = worker.answer(request).unwrap_or_else(Reply::Failed);
        let has_failed = matches!(reply, Reply::Failed(_));
        if frees_memory && !has_failed {
            worker.free_memory();
        }
        // A reply with many pivots is more than the socket holds, so the reader is told first.
        board.announce_answer();
        protocol::send(socket, &reply)?;
        if has_failed {
            return Ok(());
        }
    }
}
