use std::cmp::Ordering;

use crate::analysis::compare::regression::{self, Regression};
use crate::analysis::compare::{Context, Suspects};
use crate::analysis::metrics::{self, MetricSpec};
use crate::knowledge::bugs::Impact;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::MoreMemory,
    title: "A job needs more memory than on the baseline",
    detects: "In `compare`: a job's peak on the GPU or the host, or the memory of a process of the same name in nvidia-smi, that is larger by more than the threshold and 16 MiB. It says how much of that is fixed cost, and with --vary whether it grows with the input.",
    matters: "A fixed cost is paid once by each process. Memory that grows with the input lowers the largest size that still fits.",
    example: Live("The same job holds 1744 MiB after an upgrade, and held 1363 MiB before."),
    fix: "Undo the change that the finding names. If several came together, run the experiment that the finding proposes.",
    sources: &[sources::UPGRADE_CASE],
    check: Check::Comparison(check),
};

/// Allocators round up, so two amounts within this share, or this many MiB, count as equal.
const EQUAL_SHARE: f64 = 0.15;
const EQUAL_MIB: f64 = 16.0;

/// How much more of a metric a side has than its baseline.
fn extra(context: &Context, metric: &MetricSpec, side: usize) -> Option<f64> {
    let mut results = context.metrics.iter().filter(|result| result.metric == metric);
    results.find_map(|result| result.of(side)?.difference)
}

fn is_equal(a: f64, b: f64) -> bool {
    (a - b).abs() <= EQUAL_MIB.max(EQUAL_SHARE * a.max(b))
}

/// Says whether the extra memory is CUDA's fixed cost or the job's allocations.
fn split(context: &Context, worst: &Regression) -> Option<String> {
    let [all, fixed, job] = [&metrics::PEAK, &metrics::FIXED, &metrics::ALLOCATED]
        .map(|metric| extra(context, metric, worst.side));
    let (all, fixed, job) = (all?, fixed?, job?);
    Some(if (all - fixed).abs() <= EQUAL_MIB {
        format!("The extra {all:.0} MiB is a fixed cost, taken by CUDA itself and its libraries")
    } else if (all - job).abs() <= EQUAL_MIB {
        format!("The extra {all:.0} MiB is allocated by the job")
    } else {
        format!(
            "The fixed cost changed by {fixed:+.0} MiB, and the job's allocations by {job:+.0} MiB"
        )
    })
}

/// Says how the extra memory depends on the values of `--vary`.
fn growth(context: &Context, worst: &Regression) -> Option<String> {
    let position = |group: &Vec<usize>| group.iter().position(|side| *side == worst.side);
    let position = context.groups.iter().find_map(position)?;
    // The same command in every group.
    let sides = || context.groups.iter().filter_map(|group| group.get(position));
    let point =
        |side: &usize| context.sides[*side].condition().zip(extra(context, worst.metric, *side));
    let mut points: Vec<(String, f64)> = sides().filter_map(point).collect();
    let size = |condition: &str| condition.split_once('=')?.1.parse::<f64>().ok();
    let is_ordered = points.iter().all(|(condition, _)| size(condition).is_some());
    if is_ordered {
        points.sort_by(|a, b| size(&a.0).partial_cmp(&size(&b.0)).unwrap_or(Ordering::Equal));
    }
    let (first, last) = points.first().zip(points.last()).filter(|_| points.len() > 1)?;
    let is_flat = points.iter().all(|(_, a)| points.iter().all(|(_, b)| is_equal(*a, *b)));
    let is_fixed = |side: &usize| {
        extra(context, &metrics::ALLOCATED, *side).is_some_and(|mib| mib.abs() <= EQUAL_MIB)
    };
    let trend = match is_flat {
        true => "It is a fixed amount, whatever the input",
        // Another size can make cuDNN load another of its libraries.
        false if sides().all(is_fixed) && *worst.metric == metrics::PEAK => {
            "The job itself allocates no more, whatever the input, but the libraries' extra varies"
        }
        false if is_ordered && last.1 > first.1 && !is_equal(last.1, first.1) => {
            "It grows with the input"
        }
        false => "It depends on the input",
    };
    let each = points.iter().map(|(condition, mib)| format!("{mib:+.0} MiB at {condition}"));
    Some(format!("{trend}: {}", words::list(each)))
}

fn check(context: &Context, suspects: &mut Vec<Suspects>) -> Option<Draft> {
    let all = regression::all(context, true);
    let worst = all.first()?;
    let parts = [&metrics::PEAK, &metrics::FIXED, &metrics::ALLOCATED];
    let split = split(context, worst).filter(|_| *worst.metric == metrics::PEAK);
    let others = all.iter().filter(|other| split.is_none() || !parts.contains(&other.metric));
    let mut details = worst.mention(others);
    details += &words::optional(". ", split, "");
    details += &words::optional(". ", growth(context, worst), "");
    let draft = worst.draft(context, &details);
    Some(worst.suspects(context).complete(RULE.id, Impact::Memory, draft, suspects))
}
