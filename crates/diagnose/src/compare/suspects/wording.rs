//! Suspects in words.

use super::{Row, Step};
use crate::analysis::attributes::{self, Layer};
use crate::compare::differences::MACHINE;
use crate::compare::{Study, label, side_findings};
use crate::{Severity, words};
use gpuwhy_evidence::FindingId;

/// These say where a slower job's time went, and not what changed.
const SYMPTOMS: [FindingId; 7] = [
    FindingId::SlowStart,
    FindingId::GpuIdle,
    FindingId::CpuBound,
    FindingId::IoBound,
    FindingId::TransferBound,
    FindingId::LaunchBound,
    FindingId::CommunicationBound,
];

/// `driver 384.90`, `CUDA_MODULE_LOADING=EAGER`.
pub(super) fn state(row: &Row, side: usize) -> String {
    match (row.layer, row.of(side).unwrap_or_default()) {
        (Layer::Variable, attributes::UNSET) => format!("{} unset", row.name),
        (Layer::Variable, value) => format!("{}={}", row.name, words::shortened(value, 80)),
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
    /// The warnings and errors that came with it.
    pub(crate) fn new_faults(&self, study: &Study) -> String {
        let all = side_findings::beyond(&study.sides[self.bad], &study.sides[self.good]);
        let faults = all.iter().filter(|own| {
            own.severity > Severity::Note
                && !own.is_known_bug()
                && SYMPTOMS.iter().all(|symptom| own.id != *symptom)
        });
        words::list(faults.map(|own| &own.id))
    }

    /// Why the suspects may not be the whole story.
    pub(crate) fn caveats(&self, study: &Study, routes: &str, faults: &str) -> Vec<String> {
        let is_unseen =
            |name: &&str| study.row(name).is_none_or(|row| row.both(self.good, self.bad).is_none());
        let is_pasted =
            [self.good, self.bad].iter().any(|side| study.sides[*side].evidence.host.is_none());
        let unseen = words::list(
            [attributes::DRIVER, attributes::GPU]
                .into_iter()
                .filter(|_| is_pasted)
                .filter(is_unseen),
        );

        let all = [
            (!routes.is_empty())
                .then(|| format!("The {routes} changed too, and may have brought more than that.")),
            (!unseen.is_empty()).then(|| {
                format!("The {unseen} may differ too, since at least one side does not say.")
            }),
            (!faults.is_empty())
                .then(|| format!("{} also has {faults}, which may be the cause.", label(self.bad))),
        ];
        all.into_iter().flatten().collect()
    }

    pub(crate) fn states(&self, rows: &[&Row]) -> String {
        words::list(rows.iter().map(|row| state(row, self.bad)))
    }

    pub(crate) fn sentence(&self, is_only: bool) -> String {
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
            [only] if only.name == attributes::GPUS_USED && only.of(self.bad) == Some("0") => {
                format!("{} did not use a GPU at all.", label(self.bad))
            }
            [_] if !moving.is_empty() => format!("It starts with {all}, in {}.", label(self.bad)),
            [_] if is_only => format!("It goes with {all}, the only change that was seen."),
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
                        noun(row),
                        words::shortened(from, 40),
                        words::shortened(to, 40)
                    )
                };
                let how_many = if several.len() == 2 { "both" } else { "all" };
                let changes = words::list(several.iter().map(change));
                // A variable keeps its spelling.
                let changes = changes
                    .strip_prefix("the ")
                    .map_or(changes.clone(), |rest| format!("The {rest}"));
                format!("{changes} {how_many} changed, and the data cannot separate them.")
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
