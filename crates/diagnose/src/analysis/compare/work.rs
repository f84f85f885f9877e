//! Whether two jobs did the same work, in all and in each step. Jobs that run for a fixed time or
//! with another batch size do not. Pairs of sides have the baseline first.

use std::collections::HashMap;

use gpuwhy_evidence::{Kernel, Run};
use itertools::Itertools;

use crate::analysis::grouped;
use crate::analysis::statistics::median;

/// A change in a part of a job counts only from this share of the wall time.
pub(super) const PART_SHARE: f64 = 0.02;
/// Something else on the machine can delay any one run by this much.
pub(super) const JITTER_SECONDS: f64 = 0.1;
/// Launch counts are estimated from short traced windows, so a smaller factor may be noise.
const MIN_FACTOR: f64 = 1.25;
/// The factor when the sides run different kernels, since an upgrade may split or fuse them.
const MIN_FACTOR_OF_OTHER_KERNELS: f64 = 2.0;
const SAME_TIME_SHARE: f64 = 0.1;
/// Kernels that both sides run must take this much of each one's GPU time to stand for its work.
const MIN_SHARED: f64 = 0.5;
/// Only a kernel's longest launch is recorded, and which that is can vary, so this share of the
/// kernels may show another shape. Another batch size reshapes far more of them.
const MAX_RESHAPED: f64 = 0.25;
/// Gradient accumulation, or counting another loop, changes the launches of a step at least twofold.
const MAX_FACTOR_IN_A_STEP: f64 = 1.5;

#[derive(Clone, Copy)]
pub(crate) enum WorkMismatch {
    /// The side launched the same kernels this many times as often as the baseline.
    Measured(f64),
    /// Its GPU time or its launches changed, the job's time did not, and no kernels show that the
    /// work is the same.
    Suspected,
    /// It took longer because it did this many times the baseline's work.
    MoreWork(f64),
    /// Its steps are not known to be the same work as the baseline's.
    OtherStep { looks_worse: bool },
}

#[derive(PartialEq)]
pub(super) enum StepWork {
    Same,
    MayDiffer,
    /// A side has no traced kernels.
    Unknown,
}

/// Each kernel's median seconds and launches over the runs, by name.
type Kernels = HashMap<String, (f64, f64)>;

fn kernels(runs: &[Run]) -> Kernels {
    let all = runs.iter().flat_map(|run| &run.kernels);
    let timed = all.filter(|kernel| kernel.mean_microseconds > 0.0 && kernel.seconds > 0.0);
    let medians = |alike: Vec<&Kernel>| {
        let seconds = alike.iter().map(|kernel| kernel.seconds);
        let launches = alike.iter().map(|kernel| kernel.seconds / kernel.mean_microseconds * 1e6);
        Some((alike[0].name.clone(), (median(seconds)?, median(launches)?)))
    };
    grouped(timed, |kernel| &kernel.name).into_iter().filter_map(medians).collect()
}

/// The side's number of steps over the baseline's. More steps launch every kernel more often, but a
/// regression only some, so this is the time-weighted median of the kernels' factors.
fn factor(before: &Kernels, after: &Kernels) -> Option<f64> {
    let is_most = |kernels: &Kernels, other: &Kernels| {
        let shared = kernels.iter().filter(|(name, _)| other.contains_key(*name));
        shared.map(|(_, (seconds, _))| seconds).sum::<f64>()
            > MIN_SHARED * kernels.values().map(|(seconds, _)| seconds).sum::<f64>()
    };
    if !is_most(before, after) || !is_most(after, before) {
        return None;
    }
    let of_kernel = |(name, (seconds, launches)): (&String, &(f64, f64))| {
        let (new_seconds, new_launches) = after.get(name)?;
        Some((new_launches / launches, seconds.min(*new_seconds)))
    };
    let mut all = before.iter().filter_map(of_kernel).sorted_by(|a, b| a.0.total_cmp(&b.0));
    let mut half = all.clone().map(|(_, weight)| weight).sum::<f64>() / 2.0;
    all.find_map(|(factor, weight)| {
        half -= weight;
        (half <= 0.0).then_some(factor)
    })
}

/// How long a run worked, as far as that is known.
pub(super) fn seconds(run: &Run) -> f64 {
    run.steady_seconds.filter(|seconds| *seconds > 0.0).unwrap_or(run.wall_seconds)
}

fn launch_factor(sides: [&[Run]; 2]) -> Option<f64> {
    factor(&kernels(sides[0]), &kernels(sides[1]))
}

fn step_factor(sides: [&[Run]; 2]) -> Option<f64> {
    let steps = |run: &Run| Some(run.steps.as_ref()?.per_second * run.steady_seconds?);
    let [before, after] = sides.map(|runs| median(runs.iter().filter_map(steps)));
    Some(after? / before?).filter(|factor| factor.is_normal())
}

/// The grids and blocks that each kernel had in any run.
fn shapes(runs: &[Run]) -> HashMap<&String, Vec<[[u32; 3]; 2]>> {
    let all = runs.iter().flat_map(|run| &run.kernels).filter_map(|kernel| {
        let launch = kernel.longest_launch.as_ref()?;
        Some((&kernel.name, [launch.grid, launch.block]))
    });
    all.into_group_map()
}

fn is_within(factor: f64, limit: f64) -> bool {
    factor.max(1.0 / factor) < limit
}

/// A step is the same if most of the baseline's GPU time is in kernels that the side launches in the
/// same shape and about as often a step. The side may add kernels, as a regression does.
pub(super) fn of_a_step(sides: [&[Run]; 2]) -> StepWork {
    let [before, after] = sides.map(shapes);
    if before.is_empty() || after.is_empty() {
        return StepWork::Unknown;
    }
    let (kept, reshaped): (Vec<&String>, Vec<&String>) = (before.keys().copied())
        .filter(|name| after.contains_key(name))
        .partition(|name| before[name].iter().any(|shape| after[name].contains(shape)));
    let [times, new_times] = sides.map(kernels);
    let seconds = |name: &String| times.get(name).map_or(0.0, |(seconds, _)| *seconds);
    let each =
        |all: &Kernels, name: &str| all.get(name).map(|(seconds, launches)| seconds / launches);
    // Many kernels size their grid by the GPU and not by the batch, as cuBLAS's do on Hopper. So once
    // any kernel has changed its shape, the others must also have kept their time.
    let is_unchanged = |name: &&String| {
        let both = each(&times, name).zip(each(&new_times, name));
        reshaped.is_empty() || both.is_some_and(|(old, new)| is_within(new / old, MIN_FACTOR))
    };
    let kept_seconds: f64 = kept.iter().copied().filter(is_unchanged).map(seconds).sum();
    let in_a_step = launch_factor(sides).zip(step_factor(sides)).map(|(all, steps)| all / steps);
    let is_same = kept_seconds > MIN_SHARED * before.keys().copied().map(seconds).sum::<f64>()
        && reshaped.len() as f64 <= MAX_RESHAPED * (kept.len() + reshaped.len()) as f64
        && in_a_step.is_none_or(|factor| is_within(factor, MAX_FACTOR_IN_A_STEP));
    if is_same { StepWork::Same } else { StepWork::MayDiffer }
}

/// The side's amount of work over the baseline's, if their steps are the same and can be counted.
pub(super) fn counted_factor(sides: [&[Run]; 2]) -> Option<f64> {
    step_factor(sides)
        .or_else(|| launch_factor(sides))
        .filter(|_| of_a_step(sides) == StepWork::Same)
}

/// `has_changed` says whether GPU time would be called worse or better.
pub(super) fn mismatch(runs: [&[Run]; 2], has_changed: bool) -> Option<WorkMismatch> {
    let medians = |get: fn(&Run) -> Option<f64>| {
        let [before, after] = runs.map(|runs| median(runs.iter().filter_map(get)));
        before.zip(after)
    };
    let (gpu_before, gpu_after) = medians(|run| run.gpu_seconds)?;
    // Whether this factor in launches accounts for over half of the change in GPU time.
    let explains_it =
        |factor: f64| has_changed && factor.ln() / (gpu_after / gpu_before).ln() > 0.5;
    let [before, after] = runs.map(kernels);
    let floor = JITTER_SECONDS.max(PART_SHARE * medians(|run| Some(run.wall_seconds))?.0);
    let is_beyond = |factor: f64, least: f64| {
        !is_within(factor, least) && (factor - 1.0).abs() * gpu_before >= floor
    };
    let shared = factor(&before, &after);
    if let Some(factor) = shared.filter(|it| is_beyond(*it, MIN_FACTOR) || explains_it(*it)) {
        return Some(WorkMismatch::Measured(factor));
    }
    let launches = |kernels: &Kernels| kernels.values().map(|(_, launches)| launches).sum::<f64>();
    let factor = launches(&after) / launches(&before);
    let kernels_differ = match before.is_empty() || after.is_empty() {
        true => has_changed,
        false => is_beyond(factor, MIN_FACTOR_OF_OTHER_KERNELS) || explains_it(factor),
    };
    // An autotuner's launches can make up for those of the steps that it held up.
    let steps_differ = step_factor(runs).is_some_and(explains_it);
    let may_differ = steps_differ || shared.is_none() && kernels_differ;
    let (steady_before, steady_after) =
        medians(|run| Some(run.wall_seconds - run.start_up_seconds?))?;
    let shows_in_the_job = match has_changed {
        true => (steady_after - steady_before) / (gpu_after - gpu_before) > 0.5,
        false => (steady_after - steady_before).abs() > SAME_TIME_SHARE * steady_before,
    };
    (may_differ && !shows_in_the_job).then_some(WorkMismatch::Suspected)
}
