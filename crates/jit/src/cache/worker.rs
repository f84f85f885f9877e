//! The child process in which the driver compiles. One process compiles one module at a time,
//! whatever its threads, so there is one for each core.

use std::io::{self, Read};

use gpuwhy_cuda::{Context, Driver, Error};
use serde::{Deserialize, Serialize};

use gpuwhy_sys::json_lines::send;

/// The hidden subcommand that the child runs.
pub const WORKER_COMMAND: &str = "__jit-worker";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Devices {
    /// In CUDA's order.
    pub archs: Vec<u32>,
    /// On the one that was entered.
    pub free_bytes: u64,
}

/// The error is a sentence.
#[derive(Serialize, Deserialize)]
pub(crate) enum Answer {
    Started(Result<Devices, String>),
    Compiled(Result<(), String>),
}

pub(crate) fn request(code: &[u8], is_relocatable: bool) -> Vec<u8> {
    [&[is_relocatable.into()][..], &(code.len() as u64).to_le_bytes(), code].concat()
}

fn describe(driver: Option<&Driver>, error: Error) -> String {
    match error {
        Error::NotLoaded(reason) => format!("there is no NVIDIA driver here ({reason})"),
        Error::NoSuchFunction => "this libcuda lacks the functions that load code".to_owned(),
        Error::Status(status) => match driver.and_then(|driver| driver.status_name(status)) {
            Some(name) => format!("the driver answered {name} ({status})"),
            None => format!("the driver answered with CUDA error {status}"),
        },
    }
}

fn enter(driver: &Driver, device: u32) -> gpuwhy_cuda::Result<(Context<'_>, Devices)> {
    driver.init()?;
    let archs = (0..driver.device_count()?).map(|device| driver.architecture(device));
    let (archs, context) = (archs.collect::<Result<_, _>>()?, driver.enter(device)?);
    let free_bytes = context.free_bytes()?;
    Ok((context, Devices { archs, free_bytes }))
}

/// The child's whole life.
pub fn serve_worker(device: u32) -> io::Result<()> {
    let driver = match Driver::load() {
        Ok(driver) => driver,
        Err(error) => return send(&Answer::Started(Err(describe(None, error)))),
    };
    let describe = |error| describe(Some(&driver), error);
    let (context, devices) = match enter(&driver, device) {
        Ok(entered) => entered,
        Err(error) => return send(&Answer::Started(Err(describe(error)))),
    };
    send(&Answer::Started(Ok(devices)))?;
    loop {
        let (mut header, mut code) = ([0; 9], Vec::new());
        io::stdin().read_exact(&mut header)?;
        io::stdin().take(gpuwhy_fatbin::number(&header, 1, 8)).read_to_end(&mut code)?;
        let done = if header[0] == 1 { context.add_to_link(&code) } else { context.load(&code) };
        send(&Answer::Compiled(done.map_err(describe)))?;
    }
}
