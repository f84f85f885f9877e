use crate::analysis::metrics::{self, Quantity};
use crate::compare::regression::{self, Regression};
use crate::compare::{Study, Suspects};
use crate::knowledge::bugs::Harm;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::MoreMemory,
    title: "A job needs more memory than on the baseline",
    detects: "In `compare`: a job's peak on the GPU or the host, or the memory of a process of the same name in nvidia-smi, that is larger by more than the threshold and 16 MiB. It says how much of that is fixed cost, and with --vary whether it grows with the input.",
    matters: "A fixed cost is paid once by each process. Memory that grows with the input lowers the largest size that still fits.",
    example: Example::Live(
        "The same job holds 1744 MiB after an upgrade, and held 1363 MiB before.",
    ),
    fix: "Undo the change that the finding names. If several came together, run the experiment that the finding proposes.",
    sources: &[sources::UPGRADE_CASE],
    causes: &[],
    check: crate::rule::needs_several,
};

/// Allocators round up, so that an equal cost differs a little from size to size.
const EQUAL_SHARE: f64 = 0.15;
const EQUAL_MIB: f64 = 16.0;

fn extra(study: &Study, quantity: &Quantity, side: usize) -> Option<f64> {
    let mut figures = study.figures.iter().filter(|own| own.quantity == quantity);
    figures.find_map(|own| own.of(side)?.difference)
}

fn is_equal(a: f64, b: f64) -> bool {
    (a - b).abs() <= EQUAL_MIB.max(EQUAL_SHARE * a.max(b))
}

/// By what the trace says of the two parts.
fn split(study: &Study, lead: &Regression) -> Option<String> {
    let [all, fixed, own] = [&metrics::PEAK, &metrics::FIXED, &metrics::ALLOCATED]
        .map(|quantity| extra(study, quantity, lead.side));
    let (all, fixed, own) = (all?, fixed?, own?);
    Some(if (all - fixed).abs() <= EQUAL_MIB {
        format!("The extra {all:.0} MiB is a fixed cost, taken by CUDA itself and its libraries")
    } else if (all - own).abs() <= EQUAL_MIB {
        format!("The extra {all:.0} MiB is allocated by the job")
    } else {
        format!(
            "The fixed cost changed by {fixed:+.0} MiB, and the job's allocations by {own:+.0} MiB"
        )
    })
}

/// By the same two commands under each condition.
fn growth(study: &Study, lead: &Regression) -> Option<String> {
    let place =
        study.groups.iter().find_map(|group| group.iter().position(|own| *own == lead.side))?;
    let mut points: Vec<(String, f64)> = Vec::new();
    let sides = || study.groups.iter().filter_map(|group| group.get(place));
    for side in sides() {
        let condition =
            study.sides[*side].evidence.repeats.as_ref().and_then(|own| own.condition());
        points.extend(condition.zip(extra(study, lead.figure.quantity, *side)));
    }
    let size = |condition: &str| condition.split_once('=')?.1.parse::<f64>().ok();
    let is_ordered = points.iter().all(|(condition, _)| size(condition).is_some());
    if is_ordered {
        points.sort_by(|a, b| {
            size(&a.0).partial_cmp(&size(&b.0)).unwrap_or(std::cmp::Ordering::Equal)
        });
    }
    let (first, last) = points.first().zip(points.last()).filter(|_| points.len() > 1)?;
    let is_flat = points.iter().all(|(_, a)| points.iter().all(|(_, b)| is_equal(*a, *b)));
    let is_fixed = |side: &usize| {
        extra(study, &metrics::ALLOCATED, *side).is_some_and(|mib| mib.abs() <= EQUAL_MIB)
    };
    let trend = match is_flat {
        true => "It is a fixed amount, whatever the input",
        // Another size can make cuDNN load another of its libraries.
        false if sides().all(is_fixed) && *lead.figure.quantity == metrics::PEAK => {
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

pub(crate) fn check(study: &Study, suspects: &mut Vec<Suspects>) -> Option<Draft> {
    let all = regression::all(study, true);
    let lead = all.first()?;
    let parts = [&metrics::PEAK, &metrics::FIXED, &metrics::ALLOCATED];
    let split = split(study, lead).filter(|_| *lead.figure.quantity == metrics::PEAK);
    let others =
        all.iter().copied().filter(|own| split.is_none() || !parts.contains(&own.figure.quantity));
    let mut details = lead.beside(others);
    details
        .extend(split.iter().chain(&growth(study, lead)).map(|sentence| format!(". {sentence}")));
    let draft = lead.draft(study, &details);
    Some(lead.attribute(study).complete(RULE.id.as_str(), Harm::Memory, draft, suspects))
}
