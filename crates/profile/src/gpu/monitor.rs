//! Reads NVML again and again, in a child process that is abandoned if the driver hangs.

use std::io;
use std::process::Child;
use std::time::{Duration, Instant, SystemTime};

use gpuwhy_cuda::{Device, Nvml, Reading as Value};
use gpuwhy_evidence::Evidence;
use gpuwhy_profile_protocol::{self as wire, Time};
use gpuwhy_sys::json_lines;
use serde::{Deserialize, Serialize};

use crate::log::SharedLog;
use gpuwhy_host::driver_query;
use gpuwhy_sys::process;

pub const MONITOR_COMMAND: &str = "__gpu-monitor";
const MONITOR_NAME: &str = "gpuwhy-monitor";
const INTERVAL: Duration = Duration::from_millis(100);
/// NVML's calls take locks that the job's own calls want, so they get a tenth of the time at most.
const REST_PER_WORK: u32 = 10;
const MAX_REST: Duration = Duration::from_secs(1);
const SHARES_INTERVAL: Duration = Duration::from_millis(500);
pub(crate) const BUSY_PERCENT: u32 = 50;

#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    Saw(Box<Evidence>),
    Readings(Time, Vec<Reading>),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Reading {
    pub index: u32,
    pub uuid: Option<String>,
    pub utilization_percent: Option<u32>,
    pub used_bytes: u64,
    /// With their memory.
    pub processes: Vec<(u32, Option<u64>)>,
    /// Each process's percentage, when there are several and the driver tells them apart.
    pub shares: Option<Vec<(u32, u32)>>,
    /// The clock in MHz and the reasons that hold it down, while the GPU is busy.
    pub clock: Option<(u32, u64)>,
}

pub(crate) struct Monitor(Child);

impl Monitor {
    pub(crate) fn start(log: SharedLog) -> io::Result<Self> {
        let mut child = process::helper(MONITOR_COMMAND, MONITOR_NAME)?.spawn()?;
        let events = json_lines::receive(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        std::thread::Builder::new().spawn(move || {
            events.into_iter().try_for_each(|event| log.with(|log| log.receive_event(event)))?;
            log.with(|log| log.devices.has_monitor_ended = true)
        })?;
        Ok(Self(child))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        // One that was reaped with the job's orphans has given up its id. One that is stuck in the
        // kernel outlives SIGKILL, and so is never waited for.
        if matches!(self.0.try_wait(), Ok(None)) {
            drop(self.0.kill());
        }
    }
}

struct Watched<'a> {
    device: Device<'a>,
    last: Reading,
    shares_read: SystemTime,
    was_described_busy: bool,
}

/// The child's whole life. It ends when nobody reads what it writes.
pub fn serve_monitor() -> io::Result<()> {
    process::become_helper(MONITOR_NAME);
    let Ok(nvml) = Nvml::start() else { return Ok(()) };
    let watch = |index| {
        let device = nvml.device(index).ok()?;
        let last = Reading { index, uuid: device.uuid().ok(), ..Reading::default() };
        Some(Watched { device, last, shares_read: SystemTime::now(), was_described_busy: false })
    };
    let mut gpus: Vec<Watched> = (0..nvml.device_count().unwrap_or(0)).filter_map(watch).collect();
    let mut news = Evidence::default();
    news.driver.version = driver_query::driver_version(&nvml);
    for round in 0u64.. {
        let started = Instant::now();
        let readings = gpus.iter_mut().map(|gpu| gpu.read(&mut news)).collect();
        json_lines::send(&Event::Readings(wire::now(), readings))?;
        let rest = (started.elapsed() * REST_PER_WORK).clamp(INTERVAL, MAX_REST);
        if round == 0 {
            // Only now, since the job waits for the first readings.
            gpus.iter().for_each(|gpu| gpu.describe(&mut news));
        }
        if !news.is_empty() {
            json_lines::send(&Event::Saw(Box::new(std::mem::take(&mut news))))?;
        }
        std::thread::sleep(rest);
    }
    Ok(())
}

impl Watched<'_> {
    fn describe(&self, news: &mut Evidence) {
        news.add_gpu(driver_query::describe(self.last.index, self.device));
    }

    fn read(&mut self, news: &mut Evidence) -> Reading {
        let (device, last) = (self.device, &mut self.last);
        let was_busy = last.clock.is_some();
        last.utilization_percent = device.utilization_percent().ok();
        last.used_bytes = device.memory().map_or(0, |memory| memory.used_bytes);
        last.processes = device.processes().unwrap_or_default();
        last.clock = (last.utilization_percent >= Some(BUSY_PERCENT))
            .then(|| device.read(Value::SmClockMhz).ok().zip(device.throttle_mask().ok()))
            .flatten();
        if last.processes.len() < 2 {
            (last.shares, self.shares_read) = (None, SystemTime::now());
        } else if !self.shares_read.elapsed().is_ok_and(|since| since < SHARES_INTERVAL) {
            let since = std::mem::replace(&mut self.shares_read, SystemTime::now());
            last.shares = device.process_utilization(since).ok();
        }
        // An idle GPU slows its PCIe link down, so the link is only worth reading under load.
        if was_busy
            && last.clock.is_some()
            && !std::mem::replace(&mut self.was_described_busy, true)
        {
            self.describe(news);
        }
        self.last.clone()
    }
}
