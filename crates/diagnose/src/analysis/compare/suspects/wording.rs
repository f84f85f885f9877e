//! Suspects in words.

use gpuwhy_evidence::FindingId::{self, *};

use super::{Row, Step, shows_no_gpu};
use crate::analysis::attributes::{self, Layer};
use crate::analysis::compare::differences::MACHINE;
use crate::analysis::compare::{Context, label, side_findings};
use crate::finding::{Finding, Severity};
use crate::words;

/// These say where a slower job's time went, and not what changed.
const SYMPTOMS: [FindingId; 7] =
    [SlowStart, GpuIdle, CpuBound, IoBound, TransferBound, LaunchBound, CommunicationBound];

/// `driver 384.90`, `CUDA_MODULE_LOADING=EAGER`.
pub(super) fn state(row: &Row, side: usize) -> String {
    match (row.layer, row.of(side).unwrap_or_default()) {
        (Layer::Variable, attributes::UNSET) => format!("{} unset", row.name),
        (Layer::Variable, value) => format!("{}={}", row.name, words::shortened(value, 80)),
        (Layer::Command, "") => format!("no {}", row.name),
        (Layer::Command, value) => format!("{} \"{}\"", row.name, words::shortened(value, 80)),
        (_, value) => format!("{} {value}", row.name),
    }
}

/// `the driver`, `CUDA_MODULE_LOADING`.
pub(super) fn noun(row: &Row) -> String {
    match row.layer {
        Layer::Variable => row.name.clone(),
        _ => format!("the {}", row.name),
    }
}

impl Step<'_> {
    /// The ids of the warnings and errors that are new on the bad side, and could be a cause.
    pub(super) fn new_faults(&self, context: &Context) -> String {
        let is_fault = |finding: &&Finding| {
            let is_symptom = SYMPTOMS.iter().any(|symptom| finding.id == *symptom);
            finding.severity > Severity::Note && !finding.is_known_bug() && !is_symptom
        };
        let all = side_findings::only_in(&context.sides[self.bad], &context.sides[self.good]);
        words::list(all.iter().filter(is_fault).map(|finding| &finding.id))
    }

    /// Why the suspects may not be the whole story.
    pub(super) fn caveats(&self, context: &Context, paths: &str, faults: &str) -> Vec<String> {
        let is_pasted =
            [self.good, self.bad].iter().any(|side| !context.sides[*side].evidence.is_live());
        let is_unseen = |name: &&str| {
            is_pasted && context.row(name).is_none_or(|row| row.both(self.good, self.bad).is_none())
        };
        let unseen =
            words::list([attributes::DRIVER, attributes::GPU].into_iter().filter(is_unseen));
        let caveats = [
            ("The ", paths, " changed too, and may have brought more than that."),
            ("The ", &unseen, " may differ too, since at least one side does not say."),
            (&format!("{} also has ", label(self.bad)), faults, ", which may be the cause."),
        ];
        let present = caveats.into_iter().filter(|(_, names, _)| !names.is_empty());
        present.map(|(before, names, after)| format!("{before}{names}{after}")).collect()
    }

    /// The bad side's values of these attributes.
    pub(super) fn states(&self, rows: &[&Row]) -> String {
        words::list(rows.iter().map(|row| state(row, self.bad)))
    }

    pub(super) fn sentence(&self, is_only_change: bool) -> String {
        let [good, bad] = [self.good, self.bad].map(label);
        let all = self.states(&self.suspects);
        // A suspect is constant if it has one value on all the bad sides that it explains.
        let is_constant =
            |row: &&Row| self.explained.iter().all(|side| !row.differs(self.bad, *side));
        let (constant, varying): (Vec<&Row>, Vec<&Row>) =
            self.suspects.iter().copied().partition(is_constant);
        let text = match self.suspects.as_slice() {
            [] => format!("Nothing that was seen differs between {good} and {bad}."),
            _ if self.is_joint => format!("No change does it alone; it takes {all} together."),
            [only] if only.name == MACHINE => {
                "It goes with the machine; nothing else that was seen differs.".to_owned()
            }
            [only] if shows_no_gpu(only, self.bad) => {
                format!("{bad} did not use a GPU at all.")
            }
            [_] if !varying.is_empty() => format!("It starts with {all}, in {bad}."),
            [_] if is_only_change => format!("It goes with {all}, the only change that was seen."),
            [_] => format!("It goes with {all}."),
            _ if !constant.is_empty() && !varying.is_empty() => format!(
                "It goes with {}, but the data cannot separate that from {}, which came at the same time.",
                self.states(&constant),
                self.states(&varying)
            ),
            several => {
                let change = |row: &&Row| {
                    let (from, to) = row.both(self.good, self.bad).unwrap_or_default();
                    let [from, to] = [from, to].map(|value| words::shortened(value, 40));
                    format!("{} ({from} to {to})", noun(row))
                };
                let how_many = if several.len() == 2 { "both" } else { "all" };
                let changes = words::list(several.iter().map(change));
                // Only "the" is capitalised, since a variable must keep its spelling.
                let opening = changes.strip_prefix("the ").map(|rest| format!("The {rest}"));
                let changes = opening.unwrap_or(changes);
                format!("{changes} {how_many} changed, and the data cannot separate them.")
            }
        };
        let later = varying.iter().flat_map(|row| {
            let is_later = |side: &&usize| {
                row.version(self.bad).is_some_and(|first| row.version(**side) > Some(first))
            };
            self.explained.iter().filter(is_later).map(|side| state(row, *side))
        });
        text + &words::optional(" It was already there before ", Some(words::list(later)), ".")
    }
}
