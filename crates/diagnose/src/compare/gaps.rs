//! What a comparison could not look at.

use gpuwhy_evidence::{Evidence, ExitStatus, FindingId, Run, Skipped};

use super::work::Doubt;
use super::{Change, Study, label, outputs};
use crate::analysis::metrics::{self, Reading, Weight};
use crate::analysis::{attributes, masked};
use crate::{Unit, words};

/// Why the figures of a side's job do not count.
pub(crate) fn untimed(evidence: &Evidence) -> Option<String> {
    if let Some(repeats) = &evidence.repeats {
        return match &repeats.failure {
            Some(failure) => {
                Some(format!("run {} {}", failure.number, words::exit_status(failure.exit_status)))
            }
            None => repeats.runs.is_empty().then(|| "it had no timed run".to_owned()),
        };
    }
    let exit_status = match &evidence.job {
        Some(job) if job.launcher.is_some() => return Some("its job ran elsewhere".to_owned()),
        Some(job) => job.exit_status,
        None => evidence.blas.as_ref()?.job.as_ref()?.exit_status,
    };
    match exit_status {
        Some(ExitStatus::Code(0)) => None,
        Some(_) => Some(format!("its job {}", words::exit_status(exit_status))),
        None => Some("its job was not watched from start to end".to_owned()),
    }
}

/// The outputs that were asked of a side or of its baseline, and that it cannot answer with.
fn unwritten(study: &Study, side: usize) -> String {
    let runs = |side: usize| metrics::runs(&study.sides[side].evidence);
    let (own, group) =
        (outputs::written(&runs(side)), study.groups.iter().find(|own| own.contains(&side)));
    let is_matched = |path: &&String| {
        group.into_iter().flatten().any(|other| {
            let theirs = outputs::written(&runs(*other));
            theirs.contains(path) && outputs::counterpart(path, &theirs, &own).is_some()
        })
    };
    let all = runs(side).into_iter().chain(study.baseline_of(side).into_iter().flat_map(runs));
    let asked = words::distinct(all.flat_map(|run| run.outputs).map(|own| own.path));
    words::list(
        asked.iter().filter(|path| *path != Run::STANDARD_OUTPUT).filter(|path| !is_matched(path)),
    )
}

/// The baseline's main figures that a side lacks. Those of another kind of report count only if the
/// two share none.
fn unmeasured(study: &Study, side: usize, baseline: usize) -> Vec<Reading> {
    let [theirs, own] = [baseline, side].map(|at| &study.sides[at].evidence);
    let shared: Vec<_> = study
        .figures
        .iter()
        .filter(|figure| figure.sides.contains(&side))
        .map(|figure| figure.quantity)
        .collect();
    let is_alike =
        theirs.job.is_some() && own.job.is_some() || theirs.probe.is_some() && own.probe.is_some();
    let is_main = |own: &Reading| {
        own.quantity.weight == Weight::Decides || *own.quantity == metrics::GPU_TIME
    };
    let mut all = metrics::of(theirs, false);
    all.retain(|own| {
        (is_alike || shared.is_empty()) && is_main(own) && !shared.contains(&own.quantity)
    });
    all
}

/// With whether it leaves the side's speed unknown. A wall time that moved with the work is what
/// the user waits for, and stays a verdict.
fn other_work(study: &Study, side: usize) -> Option<(Skipped, bool)> {
    let (_, doubt) =
        study.figures.iter().flat_map(|own| &own.doubts).find(|(own, _)| *own == side)?;
    let (own, baseline) = (label(side), label(study.baseline_of(side)?));
    let wall = study.wall_time(side).and_then(|wall| wall.verdict);
    let is_unknown = wall != Some(Change::Worse) && wall != Some(Change::Better);
    let advice =
        if is_unknown { "; give both the same number of steps, not the same time" } else { "" };
    let why = match doubt {
        Doubt::OtherWork(factor) => format!(
            "{own} launched the same kernels {factor:.2} times as often as {baseline}, so they did"
        ),
        Doubt::UnknownWork => format!(
            "{own} and {baseline} took about as long, and no kernels that they share show the number of steps, so they may have done"
        ),
    };
    let reason = format!("{why} different amounts of work, and GPU time is no verdict{advice}");
    Some((Skipped::new(FindingId::Slower, reason), is_unknown))
}

/// What a side that ran lacks, and so cannot pass a gate with.
pub(crate) fn lacking(study: &Study, side: usize) -> Vec<Skipped> {
    let (own, mut all) = (label(side), Vec::new());
    if untimed(&study.sides[side].evidence).is_some() {
        return all;
    }
    if let Some(baseline) = study.baseline_of(side) {
        let missing = unmeasured(study, side, baseline);
        let titles =
            words::list(missing.iter().map(|own| own.quantity.title.trim_end_matches(" of")));
        let reason = format!("{own} does not show {titles}, as {} does", label(baseline));
        let check = |own: &Reading| {
            if own.quantity.unit == Unit::Mib { FindingId::MoreMemory } else { FindingId::Slower }
        };
        all.extend(missing.iter().map(|own| Skipped::new(check(own), &reason)));
    }
    all.extend(other_work(study, side).filter(|(_, is_unknown)| *is_unknown).map(|(gap, _)| gap));
    let files = unwritten(study, side);
    all.extend((!files.is_empty()).then(|| {
        Skipped::new(FindingId::OutputDiffers, format!("not every run of {own} wrote {files}"))
    }));
    all
}

/// Why a side cannot be compared at all.
fn obstacle(study: &Study, side: usize) -> Option<String> {
    if let Some(reason) = untimed(&study.sides[side].evidence) {
        return Some(format!("{} is not measured, since {reason}", label(side)));
    }
    let baseline = study.baseline_of(side).filter(|_| !study.has_common_ground(side))?;
    Some(
        match [baseline, side].into_iter().find(|own| !study.sides[*own].evidence.is_informative())
        {
            Some(blank) => format!(
                "nothing was recognised in {}; give the output of `nvidia-smi`, or a saved report",
                label(blank)
            ),
            None => format!("{} shows nothing that {} shows too", label(side), label(baseline)),
        },
    )
}

fn doubts(study: &Study, side: usize) -> Vec<Skipped> {
    let job = study.sides[side].evidence.job.as_ref();
    let elsewhere = job.and_then(|job| job.launcher.as_ref()).map(|own| {
        Skipped::new(
            FindingId::MoreMemory,
            format!("{} starts the job where its GPU cannot be watched", own.name),
        )
    });
    let wall =
        study.wall_time(side).filter(|own| own.verdict == Some(Change::Unclear) && own.runs > 1);
    let unclear = wall.map(|own| {
        let most = own.change_interval_percent.map(|[_, high]| format!(" by up to {high:.0}%"));
        Skipped::new(
            FindingId::Slower,
            format!("{} may be slower{}; more runs would tell", own.side, most.unwrap_or_default()),
        )
    });
    let evidence = |side: usize| &study.sides[side].evidence;
    let hidden = study
        .baseline_of(side)
        .filter(|baseline| masked::may_differ_unseen(evidence(*baseline), evidence(side)));
    let hidden = hidden.map(|baseline| {
        let reason = format!(
            "{} and {} may differ in masked values, which can be compared only between reports of one user; `--identify` keeps them",
            label(baseline),
            label(side)
        );
        Skipped::new(attributes::ARGUMENTS, reason)
    });
    let work = other_work(study, side).filter(|(_, is_unknown)| !is_unknown).map(|(gap, _)| gap);
    elsewhere.into_iter().chain(unclear).chain(hidden).chain(work).collect()
}

pub(crate) fn skipped(study: &Study) -> Vec<Skipped> {
    let everything = [FindingId::Slower, FindingId::MoreMemory, FindingId::OutputDiffers];
    let mut all = Vec::new();
    for side in 0..study.sides.len() {
        match obstacle(study, side) {
            Some(reason) => all.extend(everything.map(|check| Skipped::new(check, &reason))),
            None => all.extend([lacking(study, side), doubts(study, side)].concat()),
        }
    }
    let has = |is_memory| {
        study.figures.iter().any(|own| {
            (own.quantity.unit == Unit::Mib) == is_memory && *own.quantity != metrics::HOST
        })
    };
    let has_run = study.sides.iter().all(|side| side.evidence.job.is_some());
    for (check, is_seen) in
        everything.into_iter().zip([has(false), has(true), !study.outputs.is_empty()])
    {
        let reason = match check {
            FindingId::MoreMemory if has_run => "no GPU memory was seen in use",
            _ => {
                "the sides share no such figure; save a report on each with `gpuwhy run --report FILE.json --output-file RESULT -- COMMAND`"
            }
        };
        if !is_seen && all.iter().all(|own: &Skipped| own.check != check) {
            all.push(Skipped::new(check, reason));
        }
    }
    all
}
