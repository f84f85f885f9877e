//! Turns NVML's readings, which are of whole GPUs, into the job's share and that of others.

use std::collections::BTreeMap;
use std::time::Instant;

use gpuwhy_evidence::{Clocks, Evidence, Process, Throttle};

use super::monitor::{Event, Reading};
use super::owners::{Owner, Owners};
use crate::log::Log;
use crate::timeline::{Gpu, Span};
use gpuwhy_sys::procfs::Stat;

/// A reading is of the driver's last whole period of 0.2 s, which on average ended 0.1 s ago.
pub(crate) const LAG_SECONDS: f64 = 0.15;
/// After a longer silence, a reading says nothing about the time before.
const LONGEST_READING_SECONDS: f64 = 1.5;
/// Less than any context takes.
const CONTEXT_BYTES: u64 = 64 << 20;
const ACTIVE_PERCENT: u32 = 10;
/// Of two processes that take turns, one reading often shows only one.
const ACTIVE_SECONDS: f64 = 2.5;
/// Less than a stall of the JIT compiler may last, so that one stray reading does not end it.
const NAMED_SECONDS: f64 = 1.0;
/// A reason that holds the clock down for less of the busy time is a blip.
const LASTING_SHARE: f64 = 0.1;
const MAX_OTHERS: usize = 16;

#[derive(Default)]
pub(crate) struct Devices {
    /// A GPU's place here is its track in the timeline.
    pub list: Vec<Device>,
    pub described: Evidence,
    pub owners: Owners,
    /// Under MPS a server runs everyone's work, so NVML cannot say whose it is.
    pub uses_mps: bool,
    pub last_heard: Option<Instant>,
    pub last_reading: f64,
    pub has_monitor_ended: bool,
}

#[derive(Default)]
pub(crate) struct Device {
    pub index: Option<u32>,
    uuid: Option<String>,
    /// When the job was first seen to have a context here.
    pub first_held: Option<f64>,
    pub peak_bytes: u64,
    pub others: BTreeMap<u32, Process>,
    pub others_peak_bytes: u64,
    pub contending_processes: u32,
    /// When each of the job's processes was last seen at work.
    last_active: BTreeMap<u32, f64>,
    /// When NVML last laid any work on the job, however little.
    last_named: Option<f64>,
    /// The last reading from before the job's context.
    before: Reading,
    /// For each set of reasons, the busy seconds and the clock's cycles in them.
    clocks: BTreeMap<u64, (f64, f64)>,
}

impl Device {
    /// Also processes that NVML does not list, which show by their memory.
    pub(crate) fn had_others(&self) -> bool {
        !self.others.is_empty() || self.others_peak_bytes > CONTEXT_BYTES
    }
}

impl Devices {
    pub(crate) fn new(may_be_on_host: bool, uses_mps: bool) -> Self {
        Self { owners: Owners::new(may_be_on_host), uses_mps, ..Self::default() }
    }

    /// Each GPU on which the job has had a context: its track, since when, and the GPU.
    pub(crate) fn held(&self) -> impl Iterator<Item = (usize, f64, &Device)> {
        let tracks = self.list.iter().enumerate();
        tracks.filter_map(|(track, device)| Some((track, device.first_held?, device)))
    }

    /// NVML has the index, and the trace may have only the UUID.
    pub(crate) fn track(&mut self, uuid: Option<&str>, index: Option<u32>) -> usize {
        let is_same = |device: &Device| match device.uuid.as_deref().zip(uuid) {
            Some((known, uuid)) => known == uuid,
            None => device.index == index,
        };
        let track = self.list.iter().position(is_same).unwrap_or(self.list.len());
        if track == self.list.len() {
            self.list.push(Device { uuid: uuid.map(str::to_owned), ..Device::default() });
        }
        self.list[track].index = self.list[track].index.or(index);
        track
    }
}

impl Log {
    pub(super) fn receive_event(&mut self, event: Event) {
        self.devices.last_heard = Some(Instant::now());
        let (time, readings) = match event {
            Event::Saw(evidence) => return self.devices.described.merge(*evidence),
            Event::Readings(time, readings) => (time, readings),
        };
        let now = self.seconds(time);
        let before = std::mem::replace(&mut self.devices.last_reading, now);
        let span = before.max(now - LONGEST_READING_SECONDS)..now;
        let present = readings.iter().flat_map(|gpu| &gpu.processes).map(|(pid, _)| *pid).collect();
        self.devices.owners.update(&present, now, &self.facts, self.is_attached);
        let held =
            readings.into_iter().map(|reading| self.add_reading(reading, span.clone())).sum();
        self.memory.add_reading(held, now);
    }

    /// Returns the memory that the job holds on that GPU.
    fn add_reading(&mut self, reading: Reading, span: Span) -> u64 {
        let track = self.devices.track(reading.uuid.as_deref(), Some(reading.index));
        let Devices { list, owners, uses_mps, .. } = &mut self.devices;
        let device = &mut list[track];
        let of = |owner: Owner| {
            let owners = &*owners;
            reading.processes.iter().filter(move |(pid, _)| owners.of(*pid) == Some(owner))
        };
        let growth = reading.used_bytes.saturating_sub(device.before.used_bytes);
        // WSL and some containers list no processes. Then the job is what was not there before.
        let is_unlisted = reading.processes.is_empty() || *uses_mps;
        let has_cuda = !self.facts.with_cuda.is_empty();
        let holds = of(Owner::Job).next().is_some()
            || is_unlisted && has_cuda && growth > CONTEXT_BYTES
            || self.traces.has_context_on(track);
        if !holds {
            let is_undecided = of(Owner::Other).count() < reading.processes.len();
            if span.end < 0.0 && !self.is_attached || !has_cuda && !is_undecided && span.end > 1.0 {
                device.before = reading;
            }
            return 0;
        }
        device.first_held.get_or_insert(span.start.max(0.0));
        let listed: Option<u64> = of(Owner::Job).map(|(_, bytes)| *bytes).sum();
        let own_bytes = listed.filter(|_| !is_unlisted).unwrap_or(growth);
        device.peak_bytes = device.peak_bytes.max(own_bytes);

        let mut others_bytes = if is_unlisted { device.before.used_bytes } else { 0 };
        for &(pid, bytes) in of(Owner::Other).filter(|_| !*uses_mps) {
            others_bytes += bytes.unwrap_or(0);
            if device.others.len() < MAX_OTHERS || device.others.contains_key(&pid) {
                let name = || Stat::of(pid).filter(|_| owners.ids_match).map(|stat| stat.name);
                let process = || Process { pid: Some(pid), name: name(), memory_mib: None };
                let known = &mut device.others.entry(pid).or_insert_with(process).memory_mib;
                *known = (*known).max(bytes.map(|bytes| bytes >> 20));
            }
        }
        device.others_peak_bytes = device.others_peak_bytes.max(others_bytes);

        let Some(all) = reading.utilization_percent else { return own_bytes };
        let shares = |owner| {
            Some(mean_shares(reading.shares.as_ref()?, |pid| owners.of(pid) == Some(owner)))
        };
        let has_others = of(Owner::Other).next().is_some() || others_bytes > CONTEXT_BYTES;
        let others = match shares(Owner::Other) {
            _ if *uses_mps || !has_others => 0,
            Some(shares) => shares.values().sum(),
            // Two that want all of a GPU get half of it each.
            None => device.before.utilization_percent.unwrap_or(0).min(all / 2),
        };
        let own_shares = shares(Owner::Job).unwrap_or_default();
        let active = own_shares.iter().filter(|(_, share)| **share >= ACTIVE_PERCENT);
        device.last_active.extend(active.map(|(pid, _)| (*pid, span.end)));
        device
            .last_active
            .retain(|pid, when| span.end - *when < ACTIVE_SECONDS && owners.of(*pid).is_some());
        let rivals = device.last_active.len() as u32;
        let own = all.saturating_sub(others).max(own_shares.values().sum::<u32>().min(all));
        // Others also keep the GPU busy in ways that NVML lays on nobody.
        let is_listed = !is_unlisted && of(Owner::Job).next().is_some();
        let can_tell = has_others && is_listed && reading.shares.is_some();
        if own_shares.values().any(|share| *share > 0) {
            device.last_named = Some(span.end);
        }
        let is_named = device.last_named.is_some_and(|when| span.end - when < NAMED_SECONDS);
        let period = span.start - LAG_SECONDS..span.end - LAG_SECONDS;
        for (measure, percent) in [
            (Gpu::Sampled, 100),
            (Gpu::Utilization, own),
            (Gpu::Claimed, if can_tell && !is_named { 0 } else { own }),
            (Gpu::Others, others.min(all)),
            (Gpu::OwnRivalry, if rivals > 1 { all } else { 0 }),
        ] {
            self.timeline.hold((track, measure), period.clone(), f64::from(percent) / 100.0);
        }
        device.contending_processes = device.contending_processes.max(rivals);
        if let Some((mhz, reasons)) = reading.clock {
            let (seconds, cycles) = device.clocks.entry(reasons & 0xff).or_default();
            *seconds += span.end - span.start;
            *cycles += (span.end - span.start) * f64::from(mhz);
        }
        own_bytes
    }
}

/// Some drivers give one sample for each process, and others several.
fn mean_shares(samples: &[(u32, u32)], is_wanted: impl Fn(u32) -> bool) -> BTreeMap<u32, u32> {
    let mut sums: BTreeMap<u32, (u32, u32)> = BTreeMap::new();
    for (pid, percent) in samples.iter().filter(|(pid, _)| is_wanted(*pid)) {
        let (sum, count) = sums.entry(*pid).or_default();
        (*sum, *count) = (*sum + percent.min(&100), *count + 1);
    }
    sums.into_iter().map(|(pid, (sum, count))| (pid, sum / count)).collect()
}

impl Device {
    /// Puts what lasted under the job's load in place of one moment's reading. Returns for how long
    /// the clock was held down.
    pub(crate) fn describe_clocks(&self, clocks: &mut Clocks) -> f64 {
        let total = |wanted: &dyn Fn(u64) -> bool| {
            let parts = self.clocks.iter().filter(|(reasons, _)| wanted(**reasons));
            parts.fold((0.0, 0.0), |sum, (_, part)| (sum.0 + part.0, sum.1 + part.1))
        };
        let (busy_seconds, _) = total(&|_| true);
        if busy_seconds < 1.0 {
            return 0.0;
        }
        // The first bit only says that the GPU is idle.
        let bits = (1..u64::BITS).map(|bit| 1u64 << bit);
        let lasting: u64 = bits
            .filter(|bit| total(&|reasons| reasons & bit != 0).0 >= LASTING_SHARE * busy_seconds)
            .sum();
        let (seconds, cycles) = total(&|reasons| lasting == 0 || reasons & lasting != 0);
        clocks.reasons = Some(Throttle::from_mask(lasting));
        clocks.sm_mhz = Some((cycles / seconds).round() as u32);
        clocks.utilization_percent =
            clocks.utilization_percent.max(Some(super::monitor::BUSY_PERCENT));
        if lasting == 0 { 0.0 } else { seconds }
    }
}
