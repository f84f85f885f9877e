use crate::rules::prelude::*;
use gpuwhy_evidence::Run;

use crate::compare::outputs::Judged;
use crate::compare::{Hashed, Study, Suspects, label, suspects};
use crate::knowledge::bugs::Harm;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::OutputDiffers,
    title: "A job's output is not the baseline's",
    detects: "In `compare`: the hashes of standard output and of each --output-file. It is a warning when each side repeats itself and they differ, when only the baseline repeats itself, or when single runs differ. A job that differs from itself on the baseline too gets a note.",
    matters: "Another library or GPU may add numbers in another order, so the same seed gives another result. That is expected, but a real fault looks the same.",
    example: Example::Live("The same seed gives another picture after cuDNN is upgraded."),
    fix: "Look at how far apart the results are: a change in the last digits is normal between versions and GPUs.",
    sources: &[sources::REPRODUCIBILITY],
    causes: &[],
    check: crate::rule::needs_several,
};

const MAKE_REPEATABLE: &str = "Fix every seed, keep times and dates out of the output, and in PyTorch call torch.use_deterministic_algorithms(True).";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// The job differs from itself, so nothing follows.
    Unsteady,
    /// The baseline repeats itself, and this side mostly does not.
    NoLongerSteady,
    Different,
}

fn kind(baseline: &Hashed, own: &Hashed) -> Option<Kind> {
    match (baseline.is_steady(), own.is_steady()) {
        _ if baseline.is_mostly_steady() && own.is_mostly_steady() && !own.ever_matches => {
            Some(Kind::Different)
        }
        (true, true) => (baseline.sha256 != own.sha256).then_some(Kind::Different),
        (true, false) if baseline.runs >= 4 && !own.is_mostly_steady() => {
            Some(Kind::NoLongerSteady)
        }
        _ => Some(Kind::Unsteady),
    }
}

fn those(output: &Judged, wanted: Option<Kind>) -> Vec<usize> {
    let all = output.sides.iter().zip(&output.record.sides);
    let is_wanted = |own: &Hashed| kind(&output.record.sides[0], own) == wanted;
    all.filter(|(_, own)| is_wanted(own)).map(|(side, _)| *side).collect()
}

fn quotes(study: &Study, output: &Judged, side: usize, gravest: Kind) -> Vec<Quote> {
    let repeats = study.sides[side].evidence.repeats.as_ref();
    let repeats = repeats.filter(|_| output.record.path == Run::STANDARD_OUTPUT);
    let lines = repeats.map(|own| match gravest {
        Kind::Different => own.unlike_baseline.clone(),
        _ => own.unlike_itself.clone(),
    });
    let hashes = output.sides.iter().zip(&output.record.sides).map(|(side, own)| {
        let hash = words::shortened(&own.sha256, 13);
        let text = format!(
            "{}: SHA-256 {hash} in {} of {}",
            own.side,
            own.equal_runs,
            words::count(own.runs, "run")
        );
        Quote::new(study.source(*side), text)
    });
    lines.into_iter().flatten().chain(hashes).collect()
}

pub(crate) fn check(study: &Study, records: &mut Vec<Suspects>) -> Option<Draft> {
    let kinds = [Kind::Different, Kind::NoLongerSteady, Kind::Unsteady];
    let having =
        |wanted| study.outputs.iter().filter(move |own| !those(own, Some(wanted)).is_empty());
    let (gravest, output) = kinds.into_iter().find_map(|own| Some((own, having(own).next()?)))?;
    let paths = words::distinct(having(gravest).map(|own| &own.record.path));
    let renamed = words::list(output.record.sides.iter().filter_map(|own| own.path.as_ref()));
    let renamed = if renamed.is_empty() { renamed } else { format!(", compared with {renamed},") };
    let what = format!(
        "{}{renamed} {}",
        words::list(&paths),
        if paths.len() == 1 { "differs" } else { "differ" }
    );
    let mut bad = those(output, Some(gravest));
    if gravest == Kind::Unsteady {
        let all = output.sides.iter().zip(&output.record.sides);
        bad = all.filter(|(_, own)| !own.is_steady()).map(|(side, _)| *side).collect();
    }
    let (baseline, sides) = (label(output.sides[0]), words::list(bad.iter().copied().map(label)));
    let is_repeated = output.record.sides.iter().all(|own| own.runs > 1);
    let draft = match gravest {
        Kind::Unsteady => {
            let summary = format!(
                "{what} from run to run in {sides}, so it cannot show whether the change affects results"
            );
            Draft::new(Note, Certain, summary).fix(MAKE_REPEATABLE)
        }
        Kind::NoLongerSteady => {
            let summary =
                format!("{what} from run to run in {sides}, and is repeatable in {baseline}");
            Draft::new(Warning, Likely, summary).fix(MAKE_REPEATABLE)
        }
        Kind::Different if !output.record.sides.iter().all(Hashed::is_steady) => {
            let summary = format!(
                "{what} in {sides} from {baseline} in every run, although each mostly repeats itself"
            );
            Draft::new(Warning, Likely, summary).fix(RULE.fix)
        }
        Kind::Different if is_repeated => {
            let summary = format!(
                "{what} in {sides} from {baseline}, although each is repeatable from run to run"
            );
            Draft::new(Warning, Certain, summary).fix(RULE.fix)
        }
        Kind::Different => {
            let summary = format!(
                "{what} in {sides} from {baseline}; single runs do not show whether the job is repeatable"
            );
            Draft::new(Warning, Possible, summary).fix("Run it twice on one side, and compare those. If they are equal, the difference comes from what changed between the sides.")
        }
    };
    let draft = draft.quotes(quotes(study, output, *bad.first()?, gravest)).subjects(paths);
    if gravest == Kind::Unsteady {
        return Some(draft);
    }
    let mut good = those(output, None);
    good.extend(good.is_empty().then_some(output.sides[0]));
    let attribution = suspects::attribute(study, &good, &bad);
    let job = study.sides[*bad.first()?].evidence.job.as_ref();
    let source = job.filter(|job| job.uses("torch")).map(|_| sources::REPRODUCIBILITY);
    Some(attribution.complete(RULE.id.as_str(), Harm::Results, draft.cite_only(source), records))
}
