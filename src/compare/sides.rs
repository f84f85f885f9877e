//! One argument of `compare`, as the sides that it shows.

use std::path::Path;

use anyhow::Context;
use gpuwhy_diagnose::compare::{self, Side};
use gpuwhy_evidence::Repeats;
use gpuwhy_report::Report;

use crate::explain::Inputs;
use crate::inputs;
use crate::output::Output;

/// Reports of one command on one stack are repeats of it. Any other job is a side of its own.
fn joined(reports: Vec<(String, Report)>, name: &str) -> Vec<(String, Report)> {
    let is_one_run = |report: &Report| {
        let is_single = report.other_snapshots.is_empty() && report.evidence.repeats.is_none();
        let job = report.evidence.job.as_ref();
        is_single && job.is_some_and(|job| job.has_succeeded() && job.launcher.is_none())
    };
    let stacks =
        compare::stacks_of(&reports.iter().map(|(_, own)| &own.evidence).collect::<Vec<_>>());
    let mut groups: Vec<(_, Vec<(String, Report)>)> = Vec::new();
    for (own, stack) in reports.into_iter().zip(stacks) {
        let key = is_one_run(&own.1).then_some(stack);
        match groups.iter_mut().find(|(other, _)| key.is_some() && *other == key) {
            Some((_, group)) => group.push(own),
            None => groups.push((key, vec![own])),
        }
    }
    let is_one = groups.len() == 1;
    let join = |(_, mut all): (_, Vec<(String, Report)>)| {
        if all.len() == 1 {
            return all.remove(0);
        }
        let name = if is_one {
            name.to_owned()
        } else {
            format!("{} and {} more", all[0].0, all.len() - 1)
        };
        let node = all[0].1.node.clone();
        let runs = all.into_iter().map(|(_, report)| report.evidence).collect();
        (name, Report { node, ..Report::new("run", vec![Repeats::default().with_runs(runs)]) })
    };
    groups.into_iter().map(join).collect()
}

pub fn read(path: &Path, output: &Output) -> anyhow::Result<Vec<Side>> {
    let (name, mut rest, mut jobs) = (inputs::name(path), Inputs::default(), Vec::new());
    for file in inputs::files_in(path.to_owned()) {
        let own = inputs::name(&file);
        let set_aside = |report: Report| {
            if report.evidence.job.is_none() && report.comparison.is_none() {
                return Some(report);
            }
            jobs.push((own.clone(), report));
            None
        };
        rest.read(&file, output, set_aside).with_context(|| format!("cannot read {own}"))?;
    }
    let mut jobs = joined(jobs, &name);
    // A job's report beside other files, such as its log, describes one machine with them.
    if let Some((own, report)) = jobs.pop_if(|_| rest.progress() > 0) {
        rest.add_report(report, &own);
    }
    let mut sides: Vec<Side> =
        jobs.into_iter().flat_map(|(own, report)| report.into_sides(&own)).collect();
    if sides.is_empty() || rest.progress() > 0 {
        sides.extend(rest.into_report().into_sides(&name));
    }
    Ok(sides)
}
