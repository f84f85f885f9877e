//! Polls NVML in a helper process, which is abandoned if the driver hangs.

use std::io;
use std::process::Child;
use std::time::{Duration, Instant, SystemTime};

use gpuwhy_cuda::{Device, Nvml, Reading as Value};
use gpuwhy_evidence::Evidence;
use gpuwhy_host::driver_query;
use gpuwhy_profile_protocol::{self as protocol, Time};
use gpuwhy_sys::procfs::Stat;
use gpuwhy_sys::{json_lines, process};
use serde::{Deserialize, Serialize};

use super::collector::Collector;
use crate::event::{Event, GpuProcess, Reading};

pub const MONITOR_COMMAND: &str = "__gpu-monitor";
const MONITOR_NAME: &str = "gpuwhy-monitor";
const INTERVAL: Duration = Duration::from_millis(100);
/// NVML's calls take locks that the job's own calls want, so they get a tenth of the time at most.
const SLEEP_PER_WORK: u32 = 10;
const MAX_INTERVAL: Duration = Duration::from_secs(1);
const SHARES_INTERVAL: Duration = Duration::from_millis(500);

/// From the helper to gpuwhy.
#[derive(Serialize, Deserialize)]
enum Message {
    Description(Box<Evidence>),
    Readings(Time, Vec<Reading>),
}

pub(super) struct Monitor(Child);

impl Monitor {
    pub(super) fn start(collector: Collector) -> io::Result<Self> {
        let mut child = process::helper(MONITOR_COMMAND, MONITOR_NAME)?.spawn()?;
        let messages = json_lines::receive(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        std::thread::Builder::new().spawn(move || {
            for message in messages {
                match message {
                    Message::Description(gpus) => collector.notes().gpus.merge(*gpus),
                    Message::Readings(time, gpus) => {
                        collector.emit(Event::Readings { time, gpus });
                        collector.notes().last_reading = Some(time);
                    }
                }
            }
            collector.notes().has_monitor_ended = true;
        })?;
        Ok(Self(child))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        // If the helper has been reaped, its pid may be another's by now. It is not waited for, since
        // SIGKILL does not end a process that is stuck in the driver.
        if matches!(self.0.try_wait(), Ok(None)) {
            drop(self.0.kill());
        }
    }
}

struct MonitoredGpu<'a> {
    device: Device<'a>,
    last: Reading,
    shares_read: SystemTime,
    was_described_busy: bool,
}

/// The helper's main function. It ends when gpuwhy closes the pipe.
pub fn serve_monitor() -> io::Result<()> {
    process::become_helper(MONITOR_NAME);
    let Ok(nvml) = Nvml::start() else {
        log::debug!("NVML did not start, so no GPU is monitored");
        return Ok(());
    };
    let watch = |index| {
        let device = nvml.device(index).ok()?;
        let last = Reading { index, uuid: device.uuid().ok(), ..Reading::default() };
        let shares_read = SystemTime::now();
        Some(MonitoredGpu { device, last, shares_read, was_described_busy: false })
    };
    let mut gpus: Vec<MonitoredGpu> =
        (0..nvml.device_count().unwrap_or(0)).filter_map(watch).collect();
    let mut description = Evidence::default();
    description.driver.version = driver_query::driver_version(&nvml);
    for round in 0u64.. {
        let started = Instant::now();
        let readings = gpus.iter_mut().map(|gpu| gpu.read(&mut description)).collect();
        json_lines::send(&Message::Readings(protocol::now(), readings))?;
        let interval = (started.elapsed() * SLEEP_PER_WORK).clamp(INTERVAL, MAX_INTERVAL);
        if round == 0 {
            // Describing is slow, and the job's start waits for the first readings.
            gpus.iter().for_each(|gpu| gpu.describe(&mut description));
        }
        if !description.is_empty() {
            json_lines::send(&Message::Description(Box::new(std::mem::take(&mut description))))?;
        }
        std::thread::sleep(interval);
    }
    Ok(())
}

impl MonitoredGpu<'_> {
    fn describe(&self, description: &mut Evidence) {
        description.add_gpu(driver_query::describe(self.last.index, self.device));
    }

    fn read(&mut self, description: &mut Evidence) -> Reading {
        let (device, last) = (self.device, &mut self.last);
        let was_busy = last.clock.is_some();
        last.utilization_percent = device.utilization_percent().ok();
        last.used_bytes = device.memory().map_or(0, |memory| memory.used_bytes);
        let name = |pid| Stat::of(pid).map(|stat| stat.name);
        let process = |(pid, used_bytes)| GpuProcess { pid, used_bytes, name: name(pid) };
        last.processes = device.processes().unwrap_or_default().into_iter().map(process).collect();
        last.clock = (last.utilization_percent >= Some(Reading::BUSY_PERCENT))
            .then(|| device.read(Value::SmClockMhz).ok().zip(device.throttle_mask().ok()))
            .flatten();
        if last.processes.len() < 2 {
            (last.shares, self.shares_read) = (None, SystemTime::now());
        } else if !self.shares_read.elapsed().is_ok_and(|since| since < SHARES_INTERVAL) {
            let since = std::mem::replace(&mut self.shares_read, SystemTime::now());
            last.shares = device.process_utilization(since).ok();
        }
        // An idle GPU slows its PCIe link down, so the link is only worth reading under load.
        if was_busy && last.clock.is_some() && !self.was_described_busy {
            self.was_described_busy = true;
            self.describe(description);
        }
        self.last.clone()
    }
}
