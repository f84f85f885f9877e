//! Which changes go with a regression, and which are cleared. It never picks one of several that
//! came together.

use super::differences::{MACHINE, Row};
use super::{Study, Suspects, label};
use crate::finding::Draft;
use crate::knowledge::bugs::Harm;
use crate::traits::{self, Layer};
use crate::{bugs, words};

mod experiment;

/// The smallest step from a good side to a bad one, and what it explains.
struct Step<'a> {
    good: usize,
    bad: usize,
    suspects: Vec<&'a Row>,
    /// Each of the suspects is also on some good side.
    is_joint: bool,
    explained: Vec<usize>,
}

pub struct Attribution<'a> {
    study: &'a Study<'a>,
    steps: Vec<Step<'a>>,
    cleared: Vec<&'a Row>,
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

/// `good` starts with the baseline.
pub fn attribute<'a>(study: &'a Study, good: &[usize], bad: &[usize]) -> Attribution<'a> {
    let all = [good, bad].concat();
    let varies = |row: &&Row| all.iter().any(|a| all.iter().any(|b| row.differs(*a, *b)));
    let mut rows: Vec<&Row> = study.rows.iter().filter(varies).collect();
    // A path matters through the libraries that it brings.
    if rows.iter().any(|row| [Layer::Toolkit, Layer::Library].contains(&row.layer)) {
        rows.retain(|row| !traits::is_route(&row.name));
    }
    let (mut steps, mut open) = (Vec::new(), bad.to_vec());
    while let Some(found) = step(&rows, good, &open) {
        open.retain(|side| !found.explained.contains(side));
        steps.push(found);
    }
    let is_suspect =
        |row: &Row| steps.iter().flat_map(|own| &own.suspects).any(|own| own.name == row.name);
    // Only sides that all show it can clear it.
    rows.retain(|row| !is_suspect(row) && all.iter().all(|side| row.of(*side).is_some()));
    Attribution { study, steps, cleared: rows, is_pair: all.len() == 2 }
}

/// `driver 384.90`, `CUDA_MODULE_LOADING=EAGER`.
fn state(row: &Row, side: usize) -> String {
    match (row.layer, row.of(side).unwrap_or_default()) {
        (Layer::Variable, traits::UNSET) => format!("{} unset", row.name),
        (Layer::Variable, value) => format!("{}={}", row.name, words::shortened(value, 80)),
        (Layer::Command, value) => format!("{} \"{}\"", row.name, words::shortened(value, 80)),
        (_, value) => format!("{} {value}", row.name),
    }
}

impl Step<'_> {
    fn states(&self, rows: &[&Row]) -> String {
        words::list(rows.iter().map(|row| state(row, self.bad)))
    }

    fn sentence(&self, is_pair: bool) -> String {
        let all = self.states(&self.suspects);
        let is_constant =
            |row: &&Row| self.explained.iter().all(|side| !row.differs(self.bad, *side));
        let (constant, moving): (Vec<&Row>, Vec<&Row>) =
            self.suspects.iter().copied().partition(is_constant);
        let mut text = match self.suspects.as_slice() {
            [] => format!(
                "Nothing that was seen differs between {} and {}.",
                label(self.good),
                label(self.bad)
            ),
            _ if self.is_joint => format!("No change does it alone; it takes {all} together."),
            [only] if only.name == MACHINE => {
                "It goes with the machine; nothing else that was seen differs.".to_owned()
            }
            [_] if is_pair => format!("It goes with {all}, the only change that was seen."),
            [_] => format!("It goes with {all}."),
            _ if !constant.is_empty() && !moving.is_empty() => format!(
                "It goes with {}, but the data cannot separate that from {}, which came at the same time.",
                self.states(&constant),
                self.states(&moving)
            ),
            several => {
                let change = |row: &&Row| {
                    let (from, to) = row.both(self.good, self.bad).unwrap_or_default();
                    format!(
                        "{} ({} to {})",
                        row.name,
                        words::shortened(from, 40),
                        words::shortened(to, 40)
                    )
                };
                let how_many = if several.len() == 2 { "both" } else { "all" };
                format!(
                    "The {} {how_many} changed, and the data cannot separate them.",
                    words::list(several.iter().map(change))
                )
            }
        };
        let later = moving.iter().flat_map(|row| {
            let is_later = |side: &&usize| {
                row.version(self.bad).is_some_and(|own| row.version(**side) > Some(own))
            };
            self.explained.iter().filter(is_later).map(|side| state(row, *side))
        });
        let later = words::list(later);
        if !later.is_empty() {
            text += &format!(" It was already there before {later}.");
        }
        text
    }
}

impl Attribution<'_> {
    /// Adds the suspects to the summary, the experiment to the fix, and any known bug that fits.
    pub fn complete(
        &self,
        id: &str,
        harm: Harm,
        mut draft: Draft,
        records: &mut Vec<Suspects>,
    ) -> Draft {
        let names = |rows: &[&Row]| rows.iter().map(|row| row.name.clone()).collect::<Vec<_>>();
        let mut sentences = vec![format!("{}.", draft.finding.summary)];
        for step in &self.steps {
            let whose = match self.steps.len() {
                1 => String::new(),
                _ => format!("{}: ", words::list(step.explained.iter().copied().map(label))),
            };
            sentences.push(whose + &step.sentence(self.is_pair));
            let [good, bad] = [step.good, step.bad].map(|side| &self.study.sides[side].evidence);
            for bug in bugs::gained(good, bad).iter().filter(|own| own.harm() == Some(harm)) {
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
            sentences.push(format!("Cleared: {}.", words::list(names(&self.cleared))));
        }
        draft.finding.summary = sentences.join(" ");
        let advice = self.steps.iter().map(|step| experiment::propose(self.study, step));
        let fix = [draft.finding.fix.clone()].into_iter().chain(words::distinct(advice));
        let fix = fix.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n");
        draft.fix(fix)
    }
}
