//! Follows what the injected library says in each of the job's processes.

use std::collections::{BTreeMap, BTreeSet};

use gpuwhy_cuda::uuid_text;
use gpuwhy_profile_protocol::{self as wire, Message, Work};

use super::kernels::Kernels;
use super::operations::{self, Operation};
use crate::log::Log;
use crate::timeline::{Gpu, Host};

/// Operations wait this long for earlier ones of other threads and streams.
const REORDER_SECONDS: f64 = 3.0;
const MAX_PENDING: usize = 200_000;
/// What a process that did not say goodbye may have left unsent.
const UNSENT_SECONDS: f64 = 1.0;

#[derive(Default)]
pub(crate) struct Traces {
    processes: BTreeMap<u32, Process>,
    pub first_started: Option<f64>,
    /// As the first process had them in cuInit.
    pub variables: Option<Vec<(String, String)>>,
    pub cupti: Option<String>,
    /// Why the first process that was not traced to its end was not.
    pub fallback: Option<String>,
    pub kernels: Kernels,
    /// A process was not heard to its end.
    pub is_cut_short: bool,
}

#[derive(Default)]
struct Process {
    last_heard: f64,
    is_tracing: bool,
    has_finished: bool,
    /// By the process's own numbers for them.
    devices: BTreeMap<u32, Device>,
    allocated_bytes: u64,
    window: Window,
}

#[derive(Default)]
struct Device {
    track: Option<usize>,
    since: f64,
    has_worked: bool,
    pending: Vec<Operation>,
}

#[derive(Default)]
struct Window {
    /// When the one before it closed.
    stands_for_since: f64,
    opened: f64,
    closed: Option<f64>,
    kernels: Kernels,
}

impl Traces {
    pub(crate) fn pids(&self) -> BTreeSet<u32> {
        self.processes.keys().copied().collect()
    }

    pub(crate) fn is_tracing(&self, pid: u32) -> bool {
        self.processes.get(&pid).is_some_and(|process| process.is_tracing)
    }

    pub(crate) fn has_context_on(&self, track: usize) -> bool {
        let running = self.processes.values().filter(|process| !process.has_finished);
        running.flat_map(|process| process.devices.values()).any(|own| own.track == Some(track))
    }
}

impl Log {
    /// `ptx_bytes` is that of the cache entry which the message names, if it does.
    pub(super) fn receive(
        &mut self,
        pid: u32,
        time: wire::Time,
        message: Message,
        ptx_bytes: Option<u64>,
    ) {
        let now = self.seconds(time);
        if matches!(message, Message::Started { .. }) {
            // The same id again means that the process has started another program.
            self.end_trace(pid, now);
        }
        let mut process = self.traces.processes.remove(&pid).unwrap_or_default();
        process.last_heard = now;
        match message {
            Message::Started { variables } => {
                self.traces.first_started.get_or_insert(now);
                self.traces.variables.get_or_insert(variables);
                // Until it says otherwise, which takes milliseconds.
                process.is_tracing = true;
                process.window = Window { stands_for_since: now, opened: now, ..Window::default() };
            }
            Message::Tracing { cupti } => drop(self.traces.cupti.get_or_insert(cupti)),
            Message::Untraced { reason } => {
                process.is_tracing = false;
                self.traces.fallback.get_or_insert(reason);
            }
            Message::SetUp { since } => {
                self.timeline.hold(Host::SetUp, self.seconds(since)..now, 1.0)
            }
            Message::Context { device } => {
                process.devices.entry(device).or_insert(Device { since: now, ..Device::default() });
            }
            Message::Device { device, uuid } => {
                let track = self.devices.track(Some(&uuid_text("GPU", uuid)), None);
                process.devices.entry(device).or_default().track = Some(track);
            }
            Message::Window { is_open: false } => process.window.closed = Some(now),
            Message::Window { is_open: true } => self.next_window(&mut process, now),
            Message::Launches { since, count } => {
                let working: Vec<_> =
                    process.devices.iter().filter(|(_, own)| own.has_worked).collect();
                for (number, device) in &working {
                    let (track, span) = (self.track_of(**number, device), self.seconds(since)..now);
                    self.timeline.hold((track, Gpu::Counted), span.clone(), 1.0);
                    self.timeline.spread(
                        (track, Gpu::Launches),
                        span,
                        count as f64 / working.len() as f64,
                    );
                }
            }
            Message::Operations { names, operations } => {
                self.add_operations(&mut process, &names, &operations)
            }
            Message::Jit(jit) => {
                let span = self.seconds(jit.start)..self.seconds(jit.end);
                self.jit.add((pid, jit.id), &jit.step, span.end - span.start, ptx_bytes);
                self.jit.last_end = self.jit.last_end.max(span.end);
                self.timeline.hold(Host::Jit, span, 1.0);
            }
            Message::Memory { bytes, peak_bytes } => {
                let before = std::mem::replace(&mut process.allocated_bytes, bytes);
                self.memory.add_change(before, peak_bytes, bytes, now);
            }
            Message::Managed => self.memory.has_managed = true,
            Message::OutOfMemory { bytes } => self.memory.add_failure(bytes, now),
            Message::Finished => process.has_finished = true,
        }
        if process.devices.values().any(|device| device.pending.len() > MAX_PENDING) {
            self.settle(&mut process, f64::INFINITY);
        }
        self.traces.processes.insert(pid, process);
    }

    fn add_operations(
        &mut self,
        process: &mut Process,
        names: &[String],
        batch: &[wire::Operation],
    ) {
        let mut totals = vec![(0, 0.0); names.len()];
        for &wire::Operation { device, start, end, in_graph, work } in batch {
            let span = self.seconds(start)..self.seconds(end);
            let mut is_collective = false;
            if let Work::Kernel { name } = work
                && let Some((launches, seconds)) = totals.get_mut(name as usize)
            {
                (*launches, *seconds) = (*launches + 1, *seconds + span.end - span.start);
                let name = &names[name as usize];
                is_collective = name.contains("ncclKernel") || name.contains("ncclDevKernel");
            }
            let device = process.devices.entry(device).or_default();
            device.has_worked = true;
            device.pending.push(Operation { span, work, in_graph, is_collective });
        }
        for (name, (launches, seconds)) in names.iter().zip(totals) {
            process.window.kernels.add(name, launches, seconds);
        }
    }

    fn track_of(&mut self, number: u32, device: &Device) -> usize {
        let track = device.track.unwrap_or_else(|| self.devices.track(None, Some(number)));
        let first_held = &mut self.devices.list[track].first_held;
        *first_held = Some(first_held.map_or(device.since, |known| known.min(device.since)));
        track
    }

    /// Ends the gap after the last window, or the last window itself.
    fn next_window(&mut self, process: &mut Process, now: f64) {
        let closed = process.window.closed.unwrap_or(now);
        let next = Window { stands_for_since: closed, opened: now, ..Window::default() };
        let Window { stands_for_since, opened, kernels, .. } =
            std::mem::replace(&mut process.window, next);
        let weight = (closed - stands_for_since) / (closed - opened).max(1e-3);
        self.traces.kernels.absorb(kernels, weight.max(1.0));
        for (number, device) in process.devices.iter().filter(|(_, device)| device.has_worked) {
            let track = self.track_of(*number, device);
            self.timeline.hold((track, Gpu::Untraced), closed..now, 1.0);
        }
    }

    fn settle(&mut self, process: &mut Process, until: f64) {
        for (number, device) in &mut process.devices {
            device.pending.sort_by(|a, b| a.span.start.total_cmp(&b.span.start));
            let count = device.pending.partition_point(|one| one.span.start < until);
            if count > 0 || until.is_infinite() {
                let track = self.track_of(*number, device);
                operations::add(&device.pending[..count], track, &mut self.timeline);
                device.pending.drain(..count);
            }
        }
    }

    fn end_trace(&mut self, pid: u32, now: f64) {
        let Some(mut process) = self.traces.processes.remove(&pid) else { return };
        if process.is_tracing && !process.has_finished {
            self.traces.is_cut_short = true;
            process.window.closed.get_or_insert(process.window.opened.max(now - UNSENT_SECONDS));
            process.devices.values_mut().for_each(|device| device.has_worked = true);
        }
        self.next_window(&mut process, now);
        self.settle(&mut process, f64::INFINITY);
        self.memory.add_change(process.allocated_bytes, 0, 0, now);
    }

    /// Puts on the timeline what has waited long enough, and forgets the processes that are gone.
    pub(crate) fn settle_traces(&mut self, now: f64, is_the_end: bool) {
        for pid in self.traces.pids() {
            let Some(mut process) = self.traces.processes.remove(&pid) else { continue };
            let is_due = |one: &Operation| now - one.span.start > 2.0 * REORDER_SECONDS;
            if process.devices.values().any(|device| device.pending.first().is_some_and(is_due)) {
                self.settle(&mut process, now - REORDER_SECONDS);
            }
            let last_seen =
                self.facts.members.get(&pid).map_or(0.0, |seen| *seen).max(process.last_heard);
            let is_gone = !self.facts.with_cuda.contains(&pid) && now - last_seen > 0.5;
            self.traces.processes.insert(pid, process);
            if is_gone || is_the_end {
                self.end_trace(pid, if is_gone { last_seen } else { now });
            }
        }
    }
}
