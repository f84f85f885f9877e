//! Amounts over time, in bounded memory. The first minutes stay fine, since start-up is in them;
//! later slices double in width whenever there are too many.

use std::collections::BTreeMap;
use std::ops::Range;

/// Seconds since the job started.
pub(crate) type Span = Range<f64>;

pub(crate) const FINE_SECONDS: f64 = 0.1;
const FINE_SLICES: usize = 6000;
const MAX_LATER_SLICES: usize = 2048;

/// What is known of the job's processes. Each is in seconds, or a level times seconds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Host {
    Cpu,
    /// The part of `Cpu` that was spent in the kernel.
    SystemCpu,
    MainCpu,
    WorkerCpu,
    BusyWorkers,
    Runnable,
    IoWait,
    ReadBytes,
    Sleep,
    Terminal,
    Throttled,
    CpuPressure,
    IoPressure,
    Importing,
    Compiling,
    ReadingWeights,
    Stopped,
    /// A command such as docker was running.
    Launcher,
    SetUp,
    Jit,
    /// A process that uses CUDA was not being traced.
    Untraced,
}

/// What is known of one GPU, in seconds unless it is a count.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Gpu {
    /// NVML was heard, and the job had a context.
    Sampled,
    /// The job's share of NVML's utilisation.
    Utilization,
    /// The same, but on a shared GPU only while NVML names the job among those at work.
    Claimed,
    Others,
    OwnRivalry,
    /// A window was closed.
    Untraced,
    /// Launches were counted, and how many there were.
    Counted,
    Launches,
    /// At least one kernel ran.
    Kernels,
    KernelsOrPageable,
    AnyWork,
    LaunchGaps,
    /// At least one kernel ran that was not NCCL's.
    Computing,
    KernelCount,
    /// Unlike `Kernels`, it counts those that overlap in full.
    KernelTotal,
    CopyCount,
    CopyBytes,
    CopyTotal,
    CopyToHostTotal,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Column {
    Host(Host),
    Gpu(usize, Gpu),
}

impl From<Host> for Column {
    fn from(measure: Host) -> Self {
        Self::Host(measure)
    }
}

impl From<(usize, Gpu)> for Column {
    fn from((track, measure): (usize, Gpu)) -> Self {
        Self::Gpu(track, measure)
    }
}

pub(crate) struct Timeline {
    later_seconds: f64,
    columns: BTreeMap<Column, Vec<f64>>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { later_seconds: 2.0 * FINE_SECONDS, columns: BTreeMap::new() }
    }
}

impl Timeline {
    pub(crate) fn index(&self, time: f64) -> usize {
        match time - self.start(FINE_SLICES) {
            ..0.0 => (time / FINE_SECONDS) as usize,
            later => FINE_SLICES + (later / self.later_seconds) as usize,
        }
    }

    fn start(&self, index: usize) -> f64 {
        index.min(FINE_SLICES) as f64 * FINE_SECONDS
            + index.saturating_sub(FINE_SLICES) as f64 * self.later_seconds
    }

    fn make_room(&mut self, time: f64) {
        while self.index(time) >= FINE_SLICES + MAX_LATER_SLICES {
            self.later_seconds *= 2.0;
            for cells in self.columns.values_mut().filter(|cells| cells.len() > FINE_SLICES) {
                let later = cells.split_off(FINE_SLICES);
                cells.extend(later.chunks(2).map(|pair| pair.iter().sum::<f64>()));
            }
        }
    }

    /// Divides an amount evenly over a span. What lies before the start is dropped.
    pub(crate) fn spread(&mut self, column: impl Into<Column>, span: Span, amount: f64) {
        if amount == 0.0 || span.end < span.start.max(0.0) {
            return;
        }
        self.make_room(span.end);
        let (first, last) = (self.index(span.start), self.index(span.end));
        let column = column.into();
        for index in first..=last {
            let part = span.end.min(self.start(index + 1)) - span.start.max(self.start(index));
            let share = if span.is_empty() { 1.0 } else { part.max(0.0) / (span.end - span.start) };
            let cells = self.columns.entry(column).or_default();
            cells.resize(cells.len().max(index + 1), 0.0);
            cells[index] += amount * share;
        }
    }

    /// Records that a level held throughout a span.
    pub(crate) fn hold(&mut self, column: impl Into<Column>, span: Span, level: f64) {
        let seconds = span.end - span.start;
        self.spread(column, span, level * seconds);
    }

    /// The slices of a job of this length. The last is cut short.
    pub(crate) fn slices(&mut self, seconds: f64) -> Vec<Span> {
        self.make_room(seconds);
        let all = (0..=self.index(seconds)).map(|i| self.start(i)..self.start(i + 1).min(seconds));
        all.filter(|slice| !slice.is_empty()).collect()
    }

    pub(crate) fn at(&self, column: impl Into<Column>, index: usize) -> f64 {
        self.cells(column).get(index).copied().unwrap_or(0.0)
    }

    pub(crate) fn sum(&self, column: impl Into<Column>, indices: Range<usize>) -> f64 {
        let cells = self.cells(column).iter().take(indices.end).skip(indices.start);
        cells.fold(0.0, |sum, cell| sum + cell)
    }

    pub(crate) fn cells(&self, column: impl Into<Column>) -> &[f64] {
        self.columns.get(&column.into()).map_or(&[], Vec::as_slice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_of_a_month_keeps_its_totals_in_bounded_memory() {
        let (mut timeline, month) = (Timeline::default(), 30 * 86_400);
        for second in (0..month).step_by(20).map(f64::from) {
            timeline.hold(Host::Cpu, second..second + 10.0, 2.0);
        }
        let slices = timeline.slices(month.into());
        assert!(timeline.cells(Host::Cpu).len() <= FINE_SLICES + MAX_LATER_SLICES);
        assert!((timeline.sum(Host::Cpu, 0..slices.len()) - f64::from(month)).abs() < 1e-3);
        assert!((timeline.at(Host::Cpu, 5) - 0.2).abs() < 1e-9 && slices[5].end < 0.61);
    }
}
