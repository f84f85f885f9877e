//! Which changes go with a regression, and which are cleared. It never picks one of several that
//! came together.

use super::differences::Row;
use super::{Study, Suspects, label};
use crate::analysis::attributes::{self, Layer};
use crate::analysis::{known_bugs, metrics};
use crate::finding::Draft;
use crate::knowledge::bugs::Harm;
use crate::words;

mod experiment;
mod wording;

/// The smallest step from a good side to a bad one, and what it explains.
struct Step<'a> {
    good: usize,
    bad: usize,
    suspects: Vec<&'a Row>,
    /// Each of the suspects is also on some good side.
    is_joint: bool,
    explained: Vec<usize>,
}

pub(crate) struct Attribution<'a> {
    study: &'a Study<'a>,
    steps: Vec<Step<'a>>,
    cleared: Vec<&'a Row>,
    /// The search paths that changed along with libraries.
    routes: Vec<&'a Row>,
    /// Whether there are only two sides to go by.
    is_pair: bool,
}

/// How many of the versions that were seen lie between two sides.
fn distance(row: &Row, a: usize, b: usize) -> usize {
    let Some((a, b)) = row.version(a).zip(row.version(b)) else { return 1 };
    let range = a.clone().min(b.clone())..a.max(b);
    let all = (0..row.values.len()).filter_map(|side| row.version(side));
    words::distinct(all.filter(|own| range.contains(own))).len()
}

fn step<'a>(rows: &[&'a Row], good: &[usize], bad: &[usize]) -> Option<Step<'a>> {
    let changed =
        |from: usize, to: usize| rows.iter().copied().filter(move |row| row.differs(from, to));
    let is_only_bad = |row: &Row, side: usize| {
        row.of(side).is_some() && good.iter().all(|other| row.of(*other) != row.of(side))
    };
    let pairs = bad.iter().flat_map(|to| good.iter().map(move |from| (*from, *to)));
    let (from, to) = pairs.min_by_key(|&(from, to)| {
        // A side that shows less is not nearer for that.
        let unlike = rows.iter().filter(|row| row.of(from) != row.of(to)).count();
        (unlike, changed(from, to).map(|row| distance(row, from, to)).sum::<usize>())
    })?;
    let mut suspects: Vec<&Row> = changed(from, to).filter(|row| is_only_bad(row, to)).collect();
    let reach = |row: &Row| {
        bad.iter().filter(|side| is_only_bad(row, **side) || row.of(**side).is_none()).count()
    };
    let widest = suspects.iter().map(|row| reach(row)).max();
    suspects.retain(|row| Some(reach(row)) == widest);
    // Then its libraries are not loaded either, which is no cause.
    if let Some(unused) =
        suspects.iter().find(|row| row.name == attributes::GPUS_USED && row.of(to) == Some("0"))
    {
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

/// A path matters mostly through the libraries that it brings. So does another copy of one program.
fn is_route(row: &Row) -> bool {
    let programs =
        || words::distinct(row.values.iter().flatten().map(|own| metrics::program_name(own)));
    attributes::is_route(&row.name) && (row.name != attributes::PROGRAM || programs().len() == 1)
}

/// `good` starts with the baseline.
pub(crate) fn attribute<'a>(study: &'a Study, good: &[usize], bad: &[usize]) -> Attribution<'a> {
    let all = [good, bad].concat();
    let varies = |row: &&Row| all.iter().any(|a| all.iter().any(|b| row.differs(*a, *b)));
    let mut rows: Vec<&Row> = study.rows.iter().filter(varies).collect();
    let has_libraries =
        rows.iter().any(|row| [Layer::Toolkit, Layer::Library].contains(&row.layer));
    let routes = rows.extract_if(.., |row| has_libraries && is_route(row)).collect();
    let (mut steps, mut open) = (Vec::new(), bad.to_vec());
    while let Some(found) = step(&rows, good, &open) {
        open.retain(|side| !found.explained.contains(side));
        steps.push(found);
    }
    let is_suspect =
        |row: &Row| steps.iter().flat_map(|own| &own.suspects).any(|own| own.name == row.name);
    // Only sides that all show it can clear it.
    rows.retain(|row| !is_suspect(row) && all.iter().all(|side| row.of(*side).is_some()));
    Attribution { study, steps, cleared: rows, routes, is_pair: all.len() == 2 }
}

impl Attribution<'_> {
    /// Adds the suspects to the summary, the experiment to the fix, and any known bug that fits.
    pub(crate) fn complete(
        &self,
        id: &str,
        harm: Harm,
        mut draft: Draft,
        records: &mut Vec<Suspects>,
    ) -> Draft {
        let names = |rows: &[&Row]| rows.iter().map(|row| row.name.clone()).collect::<Vec<_>>();
        let mut sentences = vec![format!("{}.", draft.finding.summary)];
        let mut advice = Vec::new();
        for step in &self.steps {
            let whose = match self.steps.len() {
                1 => String::new(),
                _ => format!("{}: ", words::list(step.explained.iter().copied().map(label))),
            };
            let routes = self
                .routes
                .iter()
                .filter(|row| row.differs(step.good, step.bad))
                .map(|row| &row.name);
            let faults =
                if harm == Harm::Speed { step.new_faults(self.study) } else { String::new() };
            advice.push(experiment::propose(self.study, step, &faults));
            let caveats = step.caveats(self.study, &words::list(routes), &faults);
            sentences.push(whose + &step.sentence(self.is_pair && caveats.is_empty()));
            sentences.extend(caveats);
            let [good, bad] = [step.good, step.bad].map(|side| &self.study.sides[side].evidence);
            for bug in known_bugs::gained(good, bad).iter().filter(|own| own.harm() == Some(harm)) {
                sentences.push(format!(
                    "A known bug of {} may fit: {}.",
                    bug.subject(),
                    bug.effect()
                ));
                draft = draft.cite(bug.source());
            }
            draft = draft.subjects(names(&step.suspects));
            records.push(Suspects {
                id: id.to_owned(),
                sides: step.explained.iter().copied().map(label).collect(),
                goes_with: names(&step.suspects),
                cleared: names(&self.cleared),
            });
        }
        if !self.cleared.is_empty() {
            sentences.push(format!("Ruled out: {}.", words::list(names(&self.cleared))));
        }
        draft.finding.summary = sentences.join(" ");

        let fix = [draft.finding.fix.clone()].into_iter().chain(words::distinct(advice));
        let fix = fix.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n");
        draft.fix(fix)
    }
}
