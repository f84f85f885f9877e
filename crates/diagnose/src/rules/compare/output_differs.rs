use crate::analysis::compare::outputs::OutputResult;
use crate::analysis::compare::{Context, Hashed, Suspects, label, suspects};
use crate::knowledge::bugs::Impact;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::OutputDiffers,
    title: "A job's output is not the baseline's",
    detects: "In `compare`: the hashes of standard output and of each --output-file. It is a warning when each side gives the same output in every run and the sides differ, when only the baseline is repeatable, or when single runs differ. Output that varies between runs on the baseline too is a note.",
    matters: "Another library or GPU may add numbers in another order, so the same seed gives another result. That is expected, but a real fault looks the same.",
    example: Live("The same seed gives another picture after cuDNN is upgraded."),
    fix: "Look at how far apart the results are: a change in the last digits is normal between versions and GPUs.",
    sources: &[sources::REPRODUCIBILITY],
    check: Check::Comparison(check),
};

const RUN_TWICE: &str = "Run it twice on one side, and compare those. If they are equal, the difference comes from what changed between the sides.";
const MAKE_REPEATABLE: &str = "Fix every seed, keep times and dates out of the output, and in PyTorch call torch.use_deterministic_algorithms(True).";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// The output varies from run to run, so the sides cannot be compared.
    Unrepeatable,
    /// The baseline is repeatable, and this side mostly is not.
    NoLongerRepeatable,
    Different,
}

fn kind(baseline: &Hashed, side: &Hashed) -> Option<Kind> {
    let never_match =
        baseline.is_mostly_repeatable() && side.is_mostly_repeatable() && !side.ever_matches;
    match (baseline.is_repeatable(), side.is_mostly_repeatable()) {
        _ if never_match => Some(Kind::Different),
        (true, _) if side.is_repeatable() => {
            (baseline.sha256 != side.sha256).then_some(Kind::Different)
        }
        (true, false) if baseline.runs >= 4 => Some(Kind::NoLongerRepeatable),
        _ => Some(Kind::Unrepeatable),
    }
}

/// The sides whose output differs from the baseline's in this way. `None` is for equal output.
fn sides_with(output: &OutputResult, wanted: Option<Kind>) -> Vec<usize> {
    let all = output.sides.iter().zip(&output.report.sides);
    let is_wanted = |hashed: &Hashed| kind(&output.report.sides[0], hashed) == wanted;
    all.filter(|(_, hashed)| is_wanted(hashed)).map(|(side, _)| *side).collect()
}

fn quotes(context: &Context, output: &OutputResult, side: usize, worst: Kind) -> Vec<Quote> {
    let repeats = context.sides[side].evidence.repeats.as_ref();
    let repeats = repeats.filter(|_| output.report.path == Run::STANDARD_OUTPUT);
    let lines = repeats.map(|repeats| match worst {
        Kind::Different => repeats.differs_from_baseline.clone(),
        _ => repeats.differs_between_runs.clone(),
    });
    let hashes = output.sides.iter().zip(&output.report.sides).map(|(side, hashed)| {
        let (hash, runs) = (words::shortened(&hashed.sha256, 13), words::count(hashed.runs, "run"));
        let text = format!("{}: SHA-256 {hash} in {} of {runs}", hashed.side, hashed.equal_runs);
        Quote::new(context.source(*side), text)
    });
    lines.into_iter().flatten().chain(hashes).collect()
}

fn check(context: &Context, reported: &mut Vec<Suspects>) -> Option<Draft> {
    let kinds = [Kind::Different, Kind::NoLongerRepeatable, Kind::Unrepeatable];
    let having = |kind| {
        context.outputs.iter().filter(move |output| !sides_with(output, Some(kind)).is_empty())
    };
    let (worst, output) = kinds.into_iter().find_map(|kind| Some((kind, having(kind).next()?)))?;
    let hashes = &output.report.sides;
    let paths = words::distinct(having(worst).map(|output| &output.report.path));
    let renamed = words::list(hashes.iter().filter_map(|hashed| hashed.path.as_ref()));
    let renamed = words::optional(", compared with ", Some(renamed), ",");
    let verb = if paths.len() == 1 { "differs" } else { "differ" };
    let mut bad = sides_with(output, Some(worst));
    if worst == Kind::Unrepeatable {
        let all = output.sides.iter().zip(hashes);
        bad = all.filter(|(_, hashed)| !hashed.is_repeatable()).map(|(side, _)| *side).collect();
    }
    let (baseline, sides) = (label(output.sides[0]), words::list(bad.iter().copied().map(label)));
    let varies = format!("from run to run in {sides}");
    let differs = format!("in {sides} from {baseline}");
    let (severity, confidence, fix, how) = match worst {
        Kind::Unrepeatable => {
            let how = varies + ", so it cannot show whether the change affects results";
            (Note, Certain, MAKE_REPEATABLE, how)
        }
        Kind::NoLongerRepeatable => {
            (Warning, Likely, MAKE_REPEATABLE, format!("{varies}, and is repeatable in {baseline}"))
        }
        Kind::Different if !hashes.iter().all(Hashed::is_repeatable) => {
            let how = differs + " in every run, although each is mostly repeatable";
            (Warning, Likely, RULE.fix, how)
        }
        Kind::Different if hashes.iter().all(|hashed| hashed.runs > 1) => {
            (Warning, Certain, RULE.fix, differs + ", although each is repeatable from run to run")
        }
        Kind::Different => {
            let how = differs + "; single runs do not show whether the job is repeatable";
            (Warning, Possible, RUN_TWICE, how)
        }
    };
    let summary = format!("{}{renamed} {verb} {how}", words::list(&paths));
    let draft = Draft::new(severity, confidence, summary).fix(fix).subjects(paths);
    let draft = draft.quotes(quotes(context, output, *bad.first()?, worst));
    if worst == Kind::Unrepeatable {
        return Some(draft);
    }
    let mut good = sides_with(output, None);
    good.extend(good.is_empty().then_some(output.sides[0]));
    let job = context.sides[bad[0]].evidence.job.as_ref();
    let draft =
        draft.cite_only(job.filter(|job| job.uses("torch")).map(|_| sources::REPRODUCIBILITY));
    Some(suspects::find(context, &good, &bad).complete(RULE.id, Impact::Results, draft, reported))
}
