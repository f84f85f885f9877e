//! The process that calls the driver for `probe`. It does one task at a time.

mod bench;
mod data;
mod gpu;
mod occupancy;
mod pair;
mod survey;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Instant;

use gpuwhy_cuda::{Create, Driver, Error, MathLibrary, Nvml, Result};
use gpuwhy_evidence::{Api, Metric, Start, TriedLibrary};
use rustix::process::Signal;

use super::protocol::{Event, Task, WORKER_NAME};
use bench::Bench;

/// For tests on one GPU: each device is offered twice, with a context each.
const TWICE_VARIABLE: &str = "GPUWHY_TEST_TWO_CONTEXTS";

fn step(name: &str) {
    Event::Step { name: name.to_owned(), at_start: false }.send();
}

fn measured(metric: Metric, value: f64) {
    Event::Measured(metric, (value * 1e3).round() / 1e3).send();
}

fn verified(words: usize, wrong_words: impl TryInto<u64>) {
    let wrong_words = wrong_words.try_into().unwrap_or(u64::MAX);
    Event::Verified { words: words as u64, wrong_words }.send();
}

/// Runs a start, and reports its time and how far `used_bytes` rose.
fn start<T>(
    name: &str,
    used_bytes: impl Fn() -> Option<i64>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let article = if name.starts_with("cu") { "" } else { "the " };
    Event::Step { name: format!("the start of {article}{name}"), at_start: true }.send();
    let (before, began) = (used_bytes(), Instant::now());
    let result = work()?;
    let seconds = began.elapsed().as_secs_f64();
    let risen = used_bytes().zip(before).and_then(|(now, before)| u64::try_from(now - before).ok());
    let memory_mib = risen.map(|bytes| bytes.div_ceil(1 << 20));
    Event::Started(Start { name: name.to_owned(), seconds, memory_mib }).send();
    Ok(result)
}

struct Drivers {
    cuda: Driver,
    nvml: Option<Nvml>,
    devices: usize,
    /// How many GPUs are offered to the parent.
    offered: usize,
}

impl Drivers {
    fn start() -> Result<Self> {
        let cuda = start(
            "driver",
            || None,
            || Driver::load().and_then(|cuda| cuda.init().map(|()| cuda)),
        )?;
        let devices = cuda.device_count()? as usize;
        let offered = devices * if std::env::var_os(TWICE_VARIABLE).is_some() { 2 } else { 1 };
        Ok(Self { cuda, nvml: Nvml::start().ok(), devices, offered })
    }

    fn device(&self, gpu: usize) -> u32 {
        (gpu % self.devices.max(1)) as u32
    }
}

#[derive(Default)]
struct State {
    drivers: Option<&'static Drivers>,
    benches: BTreeMap<usize, Bench>,
}

impl State {
    fn drivers(&mut self) -> Result<&'static Drivers> {
        let drivers = match self.drivers {
            Some(drivers) => drivers,
            None => Box::leak(Box::new(Drivers::start()?)),
        };
        Ok(*self.drivers.insert(drivers))
    }

    /// Lends out a GPU's bench, which is set up at its first use.
    fn with<T>(
        &mut self,
        gpu: usize,
        work: impl FnOnce(&mut Self, &mut Bench) -> Result<T>,
    ) -> Result<T> {
        let drivers = self.drivers()?;
        let mut bench = self.benches.remove(&gpu).map_or_else(|| Bench::new(drivers, gpu), Ok)?;
        let result = work(self, &mut bench);
        bench.settled_mib = bench.account.and_then(occupancy::used_mib);
        self.benches.insert(gpu, bench);
        result
    }

    fn perform(&mut self, task: Task) -> Result<()> {
        match task {
            Task::Survey => survey::report(self.drivers()?),
            Task::Look => {
                occupancy::report(self.drivers()?, &self.benches.values().collect::<Vec<_>>());
                Ok(())
            }
            Task::Gpu { gpu, load_seconds } => {
                self.with(gpu, |_, bench| gpu::test(bench, load_seconds))
            }
            Task::Library { gpu, library } => {
                self.with(gpu, |_, bench| start_library(bench, &library))
            }
            Task::Pair { from, to, direct } => self.with(from, |state, from| {
                state.with(
                    to,
                    |_, to| if direct { pair::direct(from, to) } else { pair::staged(from, to) },
                )
            }),
            Task::ReadData(folder) => data::read(Path::new(&folder)).map_err(Error::NotLoaded),
        }
    }
}

fn start_library(bench: &Bench, library: &TriedLibrary) -> Result<()> {
    let work = || {
        bench.rig.enter()?;
        let loaded = MathLibrary::load(Path::new(&library.path))?;
        match library.api {
            Api::Cublas => loaded.create(Create::Cublas).map(drop),
            Api::Cudnn => loaded.create(Create::Cudnn).map(drop),
            _ => loaded.seed_generator(),
        }
    };
    start(&library.api.to_string(), || bench::used_bytes(&bench.rig), work)
}

/// The worker's whole life.
pub fn serve() -> io::Result<()> {
    gpuwhy_sys::process::become_helper(WORKER_NAME);
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut state = State::default();
    for task in gpuwhy_sys::json_lines::receive(io::stdin()) {
        if let Err(error) = state.perform(task) {
            let status = if let Error::Status(status) = error { Some(status) } else { None };
            Event::Failed { status, text: error.to_string() }.send();
            break;
        }
        Event::Done.send();
    }
    Ok(())
}
