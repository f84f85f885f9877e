//! The worker process, which makes all of `probe`'s calls to the driver, one task at a time.

mod data;
mod gpu;
mod inventory;
mod pair;
mod report;
mod resources;
mod usage;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use gpuwhy_cuda::{Error, Result};
use gpuwhy_sys::{json_lines, process};
use rustix::process::Signal;

use crate::protocol::{Event, Task};
use inventory::Drivers;
use resources::GpuResources;

#[derive(Default)]
struct Worker {
    drivers: Option<&'static Drivers>,
    gpus: BTreeMap<usize, GpuResources>,
}

impl Worker {
    fn drivers(&mut self) -> Result<&'static Drivers> {
        let drivers = match self.drivers {
            Some(drivers) => drivers,
            None => Box::leak(Box::new(Drivers::start()?)),
        };
        Ok(*self.drivers.insert(drivers))
    }

    /// Runs `test` with a GPU's resources, which are created at their first use.
    fn with_gpu(
        &mut self,
        index: usize,
        test: impl FnOnce(&mut Self, &GpuResources) -> Result<()>,
    ) -> Result<()> {
        let drivers = self.drivers()?;
        let mut gpu =
            self.gpus.remove(&index).map_or_else(|| GpuResources::new(drivers, index), Ok)?;
        let result = test(self, &gpu);
        gpu.baseline_mib = gpu.usage_device.and_then(usage::used_mib);
        self.gpus.insert(index, gpu);
        result
    }

    fn run(&mut self, task: Task) -> Result<()> {
        match task {
            Task::ListGpus => self.drivers()?.report_gpus(),
            Task::CheckUsage => self.drivers().map(|drivers| usage::report(drivers, &self.gpus)),
            Task::Gpu { gpu, load_seconds } => {
                self.with_gpu(gpu, |_, gpu| gpu::test(gpu, load_seconds))
            }
            Task::Library { gpu, library } => {
                self.with_gpu(gpu, |_, gpu| gpu::start_library(gpu, &library))
            }
            Task::Pair { from, to, direct } => {
                let test = if direct { pair::direct } else { pair::staged };
                self.with_gpu(from, |worker, from| worker.with_gpu(to, |_, to| test(from, to)))
            }
            // `NotLoaded` is only a carrier for the text.
            Task::ReadData(folder) => data::read(Path::new(&folder)).map_err(Error::NotLoaded),
        }
    }
}

/// The worker's main function. It ends at the first failure, which may have broken a CUDA context.
pub fn serve() -> io::Result<()> {
    process::become_helper(gpuwhy_host::PROBE_WORKER_NAME);
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut worker = Worker::default();
    for task in json_lines::receive(io::stdin()) {
        if let Err(error) = worker.run(task) {
            let status = if let Error::Status(status) = error { Some(status) } else { None };
            report::send(Event::Failed { status, text: error.to_string() });
            break;
        }
        report::send(Event::Done);
    }
    Ok(())
}
