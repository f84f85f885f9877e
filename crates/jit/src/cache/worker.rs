//! The child process in which the driver compiles PTX. The driver compiles only one module at a
//! time in a process, so there is a worker for each core.
//!
//! A request on stdin is a flag byte, an 8-byte length and the code. A reply is a JSON line.

use std::io::{self, Read};

use gpuwhy_cuda::{Context, Driver, Error};
use gpuwhy_sys::json_lines::send;
use serde::{Deserialize, Serialize};

/// The hidden subcommand that runs [`serve_worker`].
pub const WORKER_COMMAND: &str = "__jit-worker";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Devices {
    /// In CUDA's order.
    pub(super) archs: Vec<u32>,
    /// The free memory of the worker's GPU.
    pub(super) free_bytes: u64,
}

/// Sent once after starting, with the devices, and then after each request, without them.
pub(super) type Reply = Result<Option<Devices>, String>;

pub(super) fn encode_request(code: &[u8], for_link: bool) -> Vec<u8> {
    [&[for_link.into()][..], &(code.len() as u64).to_le_bytes(), code].concat()
}

fn failure(driver: Option<&Driver>, error: Error) -> Reply {
    Err(match error {
        Error::NotLoaded(reason) => format!("there is no NVIDIA driver here ({reason})"),
        Error::NoSuchFunction => "this libcuda lacks the functions that load code".to_owned(),
        Error::Status(status) => match driver.and_then(|driver| driver.status_name(status)) {
            Some(name) => format!("the driver returned {name} ({status})"),
            None => format!("the driver returned CUDA error {status}"),
        },
    })
}

fn create_context(driver: &Driver, device: u32) -> gpuwhy_cuda::Result<(Devices, Context<'_>)> {
    driver.init()?;
    let archs = (0..driver.device_count()?).map(|device| driver.architecture(device));
    let (archs, context) = (archs.collect::<Result<_, _>>()?, driver.enter(device)?);
    Ok((Devices { archs, free_bytes: context.free_bytes()? }, context))
}

/// The worker's main function. It ends when its standard input does.
pub fn serve_worker(device: u32) -> io::Result<()> {
    gpuwhy_sys::process::close_inherited_descriptors();
    let driver = match Driver::load() {
        Ok(driver) => driver,
        Err(error) => return send(&failure(None, error)),
    };
    let (devices, context) = match create_context(&driver, device) {
        Ok(created) => created,
        Err(error) => return send(&failure(Some(&driver), error)),
    };
    send(&Reply::Ok(Some(devices)))?;
    loop {
        let (mut header, mut code) = ([0; 9], Vec::new());
        io::stdin().read_exact(&mut header)?;
        io::stdin().take(gpuwhy_fatbin::le_uint(&header, 1, 8)).read_to_end(&mut code)?;
        let result = if header[0] == 1 { context.add_to_link(&code) } else { context.load(&code) };
        send(&result.map_or_else(|error| failure(Some(&driver), error), |()| Ok(None)))?;
    }
}
