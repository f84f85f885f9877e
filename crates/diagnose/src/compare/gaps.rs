//! What a comparison could not look at.

use gpuwhy_evidence::{Ending, Evidence, Skipped};

use super::{Change, Study, label, outputs};
use crate::quantities::{self, WALL};
use crate::{Unit, words};

/// Why the figures of a side's job do not count.
pub fn untimed(evidence: &Evidence) -> Option<String> {
    if let Some(repeats) = &evidence.repeats {
        return match &repeats.failure {
            Some(failure) => {
                Some(format!("run {} {}", failure.number, words::ending(failure.ending)))
            }
            None => repeats.runs.is_empty().then(|| "it had no timed run".to_owned()),
        };
    }
    let ending = match &evidence.job {
        Some(job) if job.launcher.is_some() => return Some("its job ran elsewhere".to_owned()),
        Some(job) => job.ending,
        None => evidence.blas.as_ref()?.job.as_ref()?.ending,
    };
    match ending {
        Some(Ending::ExitStatus(0)) => None,
        Some(_) => Some(format!("its job {}", words::ending(ending))),
        None => Some("its job was not watched from start to end".to_owned()),
    }
}

pub fn unwritten(study: &Study, side: usize) -> Option<String> {
    let runs = quantities::runs(&study.sides[side].evidence);
    let own = outputs::written(&runs);
    let asked = words::distinct(runs.iter().flat_map(|run| &run.outputs).map(|own| &own.path));
    let group = study.groups.iter().find(|group| group.contains(&side))?;
    let is_matched = |path: &&String| {
        group.iter().any(|other| {
            let theirs = outputs::written(&quantities::runs(&study.sides[*other].evidence));
            theirs.contains(path) && outputs::counterpart(path, &theirs, &own).is_some()
        })
    };
    let missing = words::list(asked.iter().filter(|path| !is_matched(path)));
    (!missing.is_empty()).then(|| format!("not every run of {} wrote {missing}", label(side)))
}

pub fn skipped(study: &Study) -> Vec<Skipped> {
    let mut all = Vec::new();
    let mut skip = |checks: &[&str], reason: String| {
        all.extend(checks.iter().map(|check| Skipped::new(*check, &reason)));
    };
    let everything = ["slower", "more-memory", "output-differs"];
    let mut any_untimed = false;
    for (position, side) in study.sides.iter().enumerate() {
        let (own, baseline) = (label(position), study.baseline_of(position));
        if let Some(reason) = untimed(&side.evidence) {
            any_untimed = true;
            skip(&everything, format!("{own} is not measured, since {reason}"));
        } else if let Some(baseline) = baseline.filter(|_| !study.has_common_ground(position)) {
            let blank = [baseline, position]
                .into_iter()
                .find(|own| !study.sides[*own].evidence.is_informative());
            skip(
                &everything,
                match blank {
                    Some(blank) => format!(
                        "nothing was recognised in {}; give the output of `nvidia-smi`, or a saved report",
                        label(blank)
                    ),
                    None => format!("{own} shows nothing that {} shows too", label(baseline)),
                },
            );
        }
        unwritten(study, position).into_iter().for_each(|reason| skip(&["output-differs"], reason));
        if let Some(launcher) = side.evidence.job.as_ref().and_then(|job| job.launcher.as_ref()) {
            let reason =
                format!("{} starts the job where its GPU cannot be watched", launcher.name);
            skip(&["more-memory"], reason);
        }
    }
    for figure in study.figures.iter().filter(|own| *own.quantity == WALL) {
        for own in figure
            .record
            .sides
            .iter()
            .filter(|own| own.verdict == Some(Change::Unclear) && own.runs > 1)
        {
            let most = own.change_interval_percent.map(|[_, high]| format!(" by up to {high:.0}%"));
            let reason = format!(
                "{} may be slower{}; more --runs would tell",
                own.side,
                most.unwrap_or_default()
            );
            skip(&["slower"], reason);
        }
    }
    let has =
        |is_memory| study.figures.iter().any(|own| (own.quantity.unit == Unit::Mib) == is_memory);
    if !any_untimed && (0..study.sides.len()).any(|side| study.has_common_ground(side)) {
        let unseen = [!has(false), !has(true), study.outputs.is_empty()];
        let checks: Vec<&str> =
            everything.into_iter().zip(unseen).filter(|own| own.1).map(|own| own.0).collect();
        skip(&checks, "the sides share no such figure; save a report on each with `gpuwhy run --report FILE.json --output-file RESULT -- COMMAND`".to_owned());
    }
    all
}
