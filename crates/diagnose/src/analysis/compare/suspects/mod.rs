//! Finds the changes that go with a regression (the suspects), and those that are ruled out. A bad
//! side has the regression and a good side does not. Changes that came together all stay suspects.

mod experiment;
mod wording;

use gpuwhy_evidence::FindingId;

use super::differences::Row;
use super::{Context, Suspects, label};
use crate::analysis::attributes::{self, Layer};
use crate::analysis::{known_bugs, metrics};
use crate::finding::Draft;
use crate::knowledge::bugs::Impact;
use crate::words;

/// The most similar pair of a good and a bad side, and the changes between them.
struct Step<'a> {
    good: usize,
    bad: usize,
    suspects: Vec<&'a Row>,
    /// Each suspect also occurs on some good side, so only their combination can be the cause.
    is_joint: bool,
    /// The bad sides that these suspects account for.
    explained: Vec<usize>,
}

/// The suspects of one regression, and the changes that are ruled out.
pub(crate) struct Attribution<'a> {
    context: &'a Context<'a>,
    steps: Vec<Step<'a>>,
    cleared: Vec<&'a Row>,
    /// The search paths that changed along with libraries.
    search_paths: Vec<&'a Row>,
    /// Whether there are only two sides to go by.
    is_pair: bool,
}

/// How many of the versions that were seen lie between two sides.
fn distance(row: &Row, a: usize, b: usize) -> usize {
    let Some((a, b)) = row.version(a).zip(row.version(b)) else { return 1 };
    let range = a.clone().min(b.clone())..a.max(b);
    let all = (0..row.values.len()).filter_map(|side| row.version(side));
    words::distinct(all.filter(|version| range.contains(version))).len()
}

fn shows_no_gpu(row: &Row, side: usize) -> bool {
    row.name == attributes::GPUS_USED && row.of(side) == Some("0")
}

fn step<'a>(rows: &[&'a Row], good: &[usize], bad: &[usize]) -> Option<Step<'a>> {
    let changed =
        |from: usize, to: usize| rows.iter().copied().filter(move |row| row.differs(from, to));
    let is_only_bad = |row: &Row, side: usize| {
        row.of(side).is_some() && good.iter().all(|other| row.of(*other) != row.of(side))
    };
    let pairs = bad.iter().flat_map(|to| good.iter().map(move |from| (*from, *to)));
    let (from, to) = pairs.min_by_key(|&(from, to)| {
        // An attribute that only one side shows counts as a difference, or the side that shows
        // least would seem the most similar.
        let unlike = rows.iter().filter(|row| row.of(from) != row.of(to)).count();
        (unlike, changed(from, to).map(|row| distance(row, from, to)).sum::<usize>())
    })?;
    let mut suspects: Vec<&Row> = changed(from, to).filter(|row| is_only_bad(row, to)).collect();
    // Keep the suspects that account for the most bad sides.
    let reach = |row: &Row| {
        bad.iter().filter(|side| is_only_bad(row, **side) || row.of(**side).is_none()).count()
    };
    let widest = suspects.iter().map(|row| reach(row)).max();
    suspects.retain(|row| Some(reach(row)) == widest);
    // A job that used no GPU loaded no CUDA libraries either, and those are not the cause.
    if let Some(unused) = suspects.iter().find(|row| shows_no_gpu(row, to)) {
        suspects = vec![unused];
    }
    let is_joint = suspects.is_empty() && changed(from, to).next().is_some();
    let is_explained =
        |side: &usize| *side == to || suspects.iter().any(|row| is_only_bad(row, *side));
    let explained = bad.iter().copied().filter(is_explained).collect();
    let from = if is_joint { good[0] } else { from };
    if is_joint {
        suspects = changed(from, to).collect();
    }
    Some(Step { good: from, bad: to, suspects, is_joint, explained })
}

/// Whether the row is a search path, or different copies of one program. Those matter through the
/// libraries that they select, so they are no suspects if a library changed too.
fn is_search_path(row: &Row) -> bool {
    let programs =
        || words::distinct(row.values.iter().flatten().map(|path| metrics::program_name(path)));
    attributes::is_search_path(&row.name)
        && (row.name != attributes::PROGRAM || programs().len() == 1)
}

/// `good` starts with the baseline.
pub(crate) fn find<'a>(context: &'a Context, good: &[usize], bad: &[usize]) -> Attribution<'a> {
    let all = [good, bad].concat();
    let varies = |row: &&Row| all.iter().any(|a| all.iter().any(|b| row.differs(*a, *b)));
    let mut rows: Vec<&Row> = context.rows.iter().filter(varies).collect();
    let has_libraries =
        rows.iter().any(|row| [Layer::Toolkit, Layer::Library].contains(&row.layer));
    let search_paths = rows.extract_if(.., |row| has_libraries && is_search_path(row)).collect();
    let (mut steps, mut unexplained) = (Vec::new(), bad.to_vec());
    while let Some(found) = step(&rows, good, &unexplained) {
        unexplained.retain(|side| !found.explained.contains(side));
        steps.push(found);
    }
    let suspects = || steps.iter().flat_map(|step| &step.suspects);
    let is_suspect = |row: &Row| suspects().any(|suspect| suspect.name == row.name);
    // An attribute is ruled out only if every side shows it.
    rows.retain(|row| !is_suspect(row) && all.iter().all(|side| row.of(*side).is_some()));
    // Any change may be why a job used no GPU.
    if steps.iter().any(|step| step.suspects.iter().any(|row| shows_no_gpu(row, step.bad))) {
        rows.clear();
    }
    Attribution { context, steps, cleared: rows, search_paths, is_pair: all.len() == 2 }
}

impl Attribution<'_> {
    /// Adds the suspects to the summary, the experiment to the fix, and any known bug that fits.
    pub(crate) fn complete(
        &self,
        id: FindingId,
        impact: Impact,
        mut draft: Draft,
        reported: &mut Vec<Suspects>,
    ) -> Draft {
        let names = |rows: &[&Row]| rows.iter().map(|row| row.name.clone()).collect::<Vec<_>>();
        let mut sentences = vec![format!("{}.", draft.finding.summary)];
        let mut advice = Vec::new();
        for step in &self.steps {
            let sides: Vec<String> = step.explained.iter().copied().map(label).collect();
            let prefix = (self.steps.len() > 1).then(|| words::list(&sides) + ": ");
            let paths = self.search_paths.iter().filter(|row| row.differs(step.good, step.bad));
            let paths = words::list(paths.map(|row| &row.name));
            let faults =
                if impact == Impact::Speed { step.new_faults(self.context) } else { String::new() };
            advice.push(experiment::propose(self.context, step, &faults));
            let caveats = step.caveats(self.context, &paths, &faults);
            let is_only_change = self.is_pair && caveats.is_empty();
            sentences.push(prefix.unwrap_or_default() + &step.sentence(is_only_change));
            sentences.extend(caveats);
            let [good, bad] = [step.good, step.bad].map(|side| &self.context.sides[side].evidence);
            for exposure in known_bugs::gained(good, bad) {
                if exposure.bug.impact == Some(impact) {
                    let (subject, effect) = (exposure.subject(), exposure.bug.effect);
                    sentences.push(format!("A known bug of {subject} may fit: {effect}."));
                    draft = draft.cite(exposure.bug.source.clone());
                }
            }
            let (goes_with, cleared) = (names(&step.suspects), names(&self.cleared));
            draft = draft.subjects(&goes_with);
            reported.push(Suspects { id: id.into(), sides, goes_with, cleared });
        }
        if !self.cleared.is_empty() {
            sentences.push(format!("Ruled out: {}.", words::list(names(&self.cleared))));
        }
        draft.finding.summary = sentences.join(" ");

        let fix = [draft.finding.fix.clone()].into_iter().chain(words::distinct(advice));
        let fix = words::join(fix.filter(|text| !text.is_empty()), "\n");
        draft.fix(fix)
    }
}
