//! Marks as unclear the changes that may only show that a side did other work than its baseline.

use gpuwhy_evidence::Run;

use super::throughput::Throughput;
use super::work::{self, StepWork, WorkMismatch};
use super::{Change, MetricResult};
use crate::analysis::metrics::{self, MetricSpec};
use crate::analysis::statistics::median;

fn find<'a>(results: &'a mut [MetricResult], metric: &MetricSpec) -> Option<&'a mut MetricResult> {
    results.iter_mut().find(|result| result.metric == metric)
}

fn mark_all_unclear(results: &mut [MetricResult], metric: &MetricSpec, side: usize) {
    let alike = results.iter_mut().filter(|result| result.metric == metric);
    alike.for_each(|result| result.mark_unclear(side));
}

/// `runs` are the baseline's and the side's.
pub(super) fn check(
    results: &mut [MetricResult],
    runs: [&[Run]; 2],
    side: usize,
    throughput: Option<Throughput>,
) {
    if let Some(throughput) = throughput {
        check_throughput(results, runs, side, throughput);
    }
    check_gpu_time(results, runs, side);
}

fn check_throughput(
    results: &mut [MetricResult],
    runs: [&[Run]; 2],
    side: usize,
    throughput: Throughput,
) -> Option<()> {
    let looks_worse = find(results, throughput.metric)?.verdict(side)? == Change::Worse;
    // A launch on a larger batch takes longer.
    if work::of_a_step(runs) == StepWork::MayDiffer {
        mark_all_unclear(results, &metrics::KERNEL, side);
    }
    if !throughput.is_comparable(runs) {
        find(results, throughput.metric)?.set_aside(side, WorkMismatch::OtherStep { looks_worse });
        return None;
    }
    let factor = throughput.work_factor(runs)?;
    let working = median(runs[1].iter().map(work::seconds));
    let on_gpu = median(runs[1].iter().filter_map(|run| run.gpu_seconds));
    for (metric, seconds) in [(&metrics::WALL, working), (&metrics::GPU_TIME, on_gpu)] {
        let Some((total, seconds)) = find(results, metric).zip(seconds) else { continue };
        let Some(growth) = total.of(side).and_then(|measured| measured.difference) else {
            continue;
        };
        let has_grown = growth > 0.0 && total.verdict(side) != Some(Change::Same);
        if has_grown && seconds * (1.0 - 1.0 / factor) > growth / 2.0 {
            total.set_aside(side, WorkMismatch::MoreWork(factor));
        }
    }
    Some(())
}

/// Total GPU time and new kernels are unclear if the sides did different amounts of work. New
/// kernels are also unclear when GPU time fell, since they may have replaced slower ones.
fn check_gpu_time(results: &mut [MetricResult], runs: [&[Run]; 2], side: usize) {
    let Some(gpu_time) = find(results, &metrics::GPU_TIME) else { return };
    let Some(change) = gpu_time.verdict(side) else { return };
    let has_changed = [Change::Worse, Change::Better].contains(&change);
    if let Some(mismatch) = work::mismatch(runs, has_changed) {
        gpu_time.set_aside(side, mismatch);
    }
    if gpu_time.mismatch(side).is_some() || change == Change::Better {
        mark_all_unclear(results, &metrics::NEW_KERNEL, side);
    }
}
