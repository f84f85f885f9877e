//! One argument of `compare`, as the sides that it shows.

use std::path::Path;

use anyhow::Context;
use gpuwhy_diagnose::compare::Side;
use gpuwhy_evidence::{Job, Repeats};
use gpuwhy_report::Report;

use crate::explain::Inputs;
use crate::inputs;

fn single_job(report: &Report) -> Option<&Job> {
    let is_single = report.other_snapshots.is_empty() && report.evidence.repeats.is_none();
    report.evidence.job.as_ref().filter(|_| is_single)
}

/// Reports of one command under one driver are repeats of it. Any other job is a side of its own.
fn of_jobs(reports: Vec<(String, Report)>, name: &str) -> Vec<(String, Report)> {
    let key = |report: &Report| {
        let job = single_job(report).filter(|job| job.ending.is_some() && !job.has_failed())?;
        let driver = report.evidence.driver.version.as_ref().map(|own| own.value.clone());
        Some((job.command.clone(), driver, job.launcher.is_none().then_some(())?))
    };
    let first = reports.first().and_then(|(_, report)| key(report));
    if reports.len() < 2 || first.is_none() || reports.iter().any(|(_, own)| key(own) != first) {
        return reports;
    }
    let node = reports[0].1.node.clone();
    let runs = reports.into_iter().map(|(_, report)| report.evidence).collect();
    let joined = Report::new("run", vec![Repeats::default().with_runs(runs)]);
    vec![(name.to_owned(), Report { node, ..joined })]
}

pub fn read(path: &Path) -> anyhow::Result<Vec<Side>> {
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
        rest.read(&file, set_aside).with_context(|| format!("cannot read {own}"))?;
    }
    let mut jobs = of_jobs(jobs, &name);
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
