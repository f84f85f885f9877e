//! What a GPU did for the job in each bin of the timeline. That comes from the trace where the trace
//! is complete. Elsewhere it is NVML's utilisation, divided as in the nearest tracing windows.

use std::ops::Range;

use super::timeline::{Gpu, Host, Span, Timeline, length};

/// Work launched before a window opens can run this many bins into it, unseen.
const QUEUE_BINS: usize = 5;
/// How many bins away to look for a window: first the usual gap between two, then the longest.
const SEARCH_DISTANCES: [usize; 2] = [25, 300];
/// NVML counts about this much more than a kernel's own time. Measured on an H200.
const NVML_SECONDS_PER_KERNEL: f64 = 1e-6;

/// NVML also counts the driver's work on new memory. So where allocating takes this share of the
/// time, the windows alone say how busy the GPU is.
const ALLOCATING_SHARE: f64 = 0.15;
/// Where launches were only counted, a thread that makes one this often does little else.
const MAX_SECONDS_PER_LAUNCH: f64 = 25e-6;

/// Seconds, which never overlap.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Activity {
    pub kernels: f64,
    pub pageable_copies: f64,
    /// From or to pinned memory or another GPU.
    pub direct_copies: f64,
    pub launch_gaps: f64,
    /// The part of `kernels` in which only NCCL's ran.
    pub collectives: f64,
    pub is_estimate: bool,
}

impl Activity {
    pub(super) fn busy(&self) -> f64 {
        self.kernels + self.pageable_copies + self.direct_copies
    }

    /// Cuts the parts down so that they add up to `room` seconds at most.
    fn within(mut self, mut room: f64) -> Self {
        let Self { pageable_copies, kernels, direct_copies, launch_gaps, .. } = &mut self;
        for part in [pageable_copies, kernels, direct_copies, launch_gaps] {
            *part = part.min(room).max(0.0);
            room -= *part;
        }
        Self { collectives: self.collectives.min(self.kernels), ..self }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            kernels: self.kernels + other.kernels,
            pageable_copies: self.pageable_copies + other.pageable_copies,
            direct_copies: self.direct_copies + other.direct_copies,
            launch_gaps: self.launch_gaps + other.launch_gaps,
            collectives: self.collectives + other.collectives,
            is_estimate: self.is_estimate || other.is_estimate,
        }
    }
}

/// The part of the timeline that is about one GPU.
pub(super) struct Track<'a> {
    pub timeline: &'a Timeline,
    pub bins: &'a [Span],
    pub number: usize,
    /// Whether any process was traced at all.
    pub was_traced: bool,
}

impl Track<'_> {
    pub(super) fn sum(&self, series: Gpu, indices: &Range<usize>) -> f64 {
        self.timeline.sum((self.number, series), indices.clone())
    }

    fn around(&self, index: usize, before: usize, after: usize) -> Range<usize> {
        index.saturating_sub(before)..(index + after + 1).min(self.bins.len())
    }

    fn untraced_seconds(&self, indices: &Range<usize>) -> f64 {
        self.sum(Gpu::Untraced, indices) + self.timeline.sum(Host::Untraced, indices.clone())
    }

    pub(super) fn traced_seconds(&self, indices: &Range<usize>) -> f64 {
        let in_bin = |at: usize| length(&self.bins[at]) - self.untraced_seconds(&(at..at + 1));
        let traced = indices.clone().filter(|_| self.was_traced);
        traced.fold(0.0, |sum, index| sum + in_bin(index).max(0.0))
    }

    /// The time in which several processes took turns on the GPU. Each is traced separately, so their
    /// kernels then add up to more than the time that passed.
    pub(super) fn overlap(&self, indices: &Range<usize>) -> f64 {
        let is_overfull = |index: &usize| {
            self.timeline.at((self.number, Gpu::Kernels), *index) > 1.5 * length(&self.bins[*index])
        };
        indices.clone().filter(is_overfull).fold(0.0, |sum, index| sum + length(&self.bins[index]))
    }

    fn traced(&self, indices: &Range<usize>) -> Activity {
        let [kernels, with_pageable, any] = [Gpu::Kernels, Gpu::KernelsOrPageable, Gpu::AnyWork]
            .map(|kind| self.sum(kind, indices));
        Activity {
            kernels,
            pageable_copies: with_pageable - kernels,
            direct_copies: any - with_pageable,
            launch_gaps: self.sum(Gpu::LaunchGaps, indices),
            collectives: kernels - self.sum(Gpu::Computing, indices),
            is_estimate: false,
        }
    }

    fn utilization(&self, indices: &Range<usize>) -> Option<f64> {
        let sampled = self.sum(Gpu::Sampled, indices);
        (sampled > 1e-6).then(|| self.sum(Gpu::Utilization, indices) / sampled)
    }

    fn is_traced(&self, index: usize) -> bool {
        // A kernel that has not ended is in no record, and records can be lost.
        let nearby = self.around(index, 10, 10);
        let has_missed = self.sum(Gpu::AnyWork, &nearby) + self.sum(Gpu::Others, &nearby) == 0.0
            && self.utilization(&nearby).is_some_and(|share| share > 0.1);
        self.was_traced
            && self.untraced_seconds(&self.around(index, QUEUE_BINS, 0)) == 0.0
            && !has_missed
    }

    /// For a bin that was not traced: scales the nearest windows to NVML's utilisation, or else uses
    /// the nearest count of launches, or else the utilisation alone.
    fn estimate(&self, index: usize) -> Activity {
        let seconds = length(&self.bins[index]);
        // The last moments of a job are not sampled.
        let utilization =
            [0, 3].into_iter().find_map(|back| self.utilization(&self.around(index, back, 0)));
        let nearest = |series| {
            (SEARCH_DISTANCES.into_iter().map(|distance| self.around(index, distance, distance)))
                .find(|indices| self.sum(series, indices) > 0.0)
                .filter(|_| utilization != Some(0.0))
        };
        let busy = utilization.unwrap_or(0.0) * seconds;
        let windows = match (nearest(Gpu::AnyWork), nearest(Gpu::Launches)) {
            (Some(windows), None) => windows,
            (Some(windows), Some(counted)) if windows.len() <= counted.len() => windows,
            (_, Some(counted)) => {
                let launches =
                    seconds * self.sum(Gpu::Launches, &counted) / self.sum(Gpu::Counted, &counted);
                let kernels = busy - (launches * NVML_SECONDS_PER_KERNEL).min(busy / 2.0);
                let launch_gaps = launches * MAX_SECONDS_PER_LAUNCH;
                return Activity { kernels, launch_gaps, is_estimate: true, ..Activity::default() };
            }
            (None, None) => {
                return Activity { kernels: busy, is_estimate: true, ..Activity::default() };
            }
        };
        let seen = self.traced(&windows);
        let by_time = seconds / self.traced_seconds(&windows).max(seen.busy() + seen.launch_gaps);
        // NVML counts copies from pinned memory in full, and those from pageable memory hardly.
        let margins = self.sum(Gpu::KernelCount, &windows) * NVML_SECONDS_PER_KERNEL;
        let counted = seen.kernels + seen.direct_copies + margins.min(seen.launch_gaps);
        let nearby = self.around(index, 10, 10);
        let allocating = self.timeline.sum(Host::Allocating, nearby.clone());
        let is_allocating = allocating > ALLOCATING_SHARE * seconds * nearby.len() as f64;
        let scale = match utilization {
            Some(share) if is_allocating => by_time.min(share * seconds / counted),
            Some(share) if counted > seen.pageable_copies => share * seconds / counted,
            _ => by_time,
        };
        Activity {
            kernels: seen.kernels * scale,
            pageable_copies: seen.pageable_copies * scale.min(by_time),
            direct_copies: seen.direct_copies * scale,
            launch_gaps: seen.launch_gaps * scale,
            collectives: seen.collectives * scale,
            is_estimate: true,
        }
    }

    /// `used_since` is when the job got its context on this GPU.
    pub(super) fn activity(&self, used_since: f64) -> Vec<Activity> {
        let of_bin = |(index, bin): (usize, &Span)| match () {
            () if self.is_traced(index) => self.traced(&(index..index + 1)).within(length(bin)),
            () if bin.end < used_since => Activity::default(),
            () => self.estimate(index).within(length(bin) - self.timeline.at(Host::Stopped, index)),
        };
        self.bins.iter().enumerate().map(of_bin).collect()
    }
}

/// One process may use its GPUs `in_turn`, as a model split by layers does, so their times add up.
/// Several work side by side, and the busiest stands for them.
pub(super) fn combine(gpus: &[Vec<Activity>], bins: &[Span], in_turn: bool) -> Vec<Activity> {
    let of_bin = |(index, bin): (usize, &Span)| {
        let all = gpus.iter().map(|gpu| gpu[index]);
        let combined = match in_turn {
            true => all.reduce(Activity::plus),
            false => all.max_by(|a, b| a.busy().total_cmp(&b.busy())),
        };
        combined.unwrap_or_default().within(length(bin))
    };
    bins.iter().enumerate().map(of_bin).collect()
}
