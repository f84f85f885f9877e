//! Works out whose each report in one file or stream is, and who is missing from it.

use std::collections::{BTreeMap, BTreeSet};

use gpuwhy_evidence::Absence;

use super::stream::Piece;
use super::{Collected, INTERRUPTED, NO_REPORT, Parsed, Source, rubbish};
use gpuwhy_logs::InputError;

type Label = Option<String>;

pub(crate) enum Event<T> {
    /// With the name that one that cannot be used still shows.
    Value {
        label: Label,
        parsed: Parsed<T>,
        named: Option<String>,
    },
    Other(Piece),
    Failed(InputError),
    Done,
}

pub(crate) struct Input<T> {
    reports: Vec<(Option<String>, T)>,
    greeted: BTreeMap<Label, Vec<String>>,
    answered: BTreeSet<Label>,
    silent: BTreeMap<Label, Absence>,
    named: Vec<(String, Absence)>,
    unreadable: Option<String>,
    pub is_done: bool,
}

impl<T> Input<T> {
    pub(crate) fn new() -> Self {
        let (reports, greeted, answered, silent, named) = Default::default();
        Self { reports, greeted, answered, silent, named, unreadable: None, is_done: false }
    }

    fn add_value(&mut self, label: Label, parsed: Parsed<T>, named: Option<String>) {
        match (parsed, named) {
            (Parsed::Rubbish(reason), None) => {
                return drop(self.silent.insert(label, Absence::unreachable(reason)));
            }
            (Parsed::Rubbish(reason), Some(name)) => {
                self.named.push((name, Absence::unreachable(reason)))
            }
            (Parsed::Refused(reason), name) => {
                self.named
                    .extend(name.map(|name| (name, Absence::excused("its report cannot be read"))));
                self.unreadable = Some(reason);
            }
            (Parsed::Report(name, report), _) => {
                self.reports.push((name.or(label.clone()), report))
            }
        }
        self.answered.insert(label);
    }

    pub(crate) fn add(&mut self, event: Event<T>) {
        match event {
            Event::Value { label, parsed, named } => self.add_value(label, parsed, named),
            Event::Other(Piece::Greeting { label, node }) => {
                self.greeted.entry(label).or_default().push(node)
            }
            Event::Other(Piece::Text { label, line }) => {
                self.silent.entry(label).or_insert_with(|| rubbish(NO_REPORT, &line));
            }
            Event::Other(Piece::Json { .. } | Piece::TooLong { .. }) => {}
            Event::Failed(InputError::Unreadable(error)) => {
                self.unreadable = Some(error.to_string())
            }
            Event::Failed(error) => {
                self.silent.insert(None, Absence::unreachable(format!("{NO_REPORT}: {error}")));
            }
            Event::Done => self.is_done = true,
        }
    }

    /// The nodes that greeted, or have a label, and gave no report. Returns whether there are any.
    fn add_silent(&mut self, into: &mut Collected<T>) -> bool {
        let before = into.absent.len();
        for (label, nodes) in &self.greeted {
            let absence = match self.silent.remove(label).filter(|_| label.is_some()) {
                Some(absence) => absence,
                None if self.is_done => Absence::unreachable("it started, and has not finished"),
                None => Absence::excused("it had not finished when gpuwhy was interrupted"),
            };
            into.absent.extend(nodes.iter().map(|node| (node.clone(), absence.clone())));
        }
        // In plain text, what looks like a label is more likely a time or a line number.
        let has_labels = self.answered.iter().chain(self.greeted.keys()).any(Option::is_some);
        for (label, absence) in
            self.silent.iter().filter(|(label, _)| !self.answered.contains(label))
        {
            let label = label.clone().filter(|own| has_labels || own.starts_with("pod/"));
            into.absent.extend(label.map(|own| (own, absence.clone())));
        }
        into.absent.len() > before
    }

    pub(crate) fn has_answers(&self) -> bool {
        !self.answered.is_empty()
    }

    pub(crate) fn finish(
        mut self,
        source: &Source,
        is_among_reports: bool,
        into: &mut Collected<T>,
    ) {
        let file = source.node_name();
        into.absent.append(&mut self.named);
        if !self.add_silent(into) && self.answered.is_empty() && self.unreadable.is_none() {
            let said = self.silent.into_values().next();
            match self.is_done {
                false => into.absent.push((file.clone(), Absence::excused(INTERRUPTED))),
                true if source.is_stream() => {
                    self.unreadable = Some("it holds no report".to_owned())
                }
                true if !source.is_a_nodes(is_among_reports) => {
                    into.strays.push((source.shown(), "it holds no report".to_owned()))
                }
                true => into
                    .absent
                    .push((file.clone(), said.unwrap_or_else(|| Absence::unreachable(NO_REPORT)))),
            }
        }
        into.unreadable.extend(self.unreadable.map(|reason| (source.shown(), reason)));
        into.aliases.extend((self.answered.len() == 1).then(|| file.clone()));
        into.aliases.extend(self.answered.into_iter().chain(self.greeted.into_keys()).flatten());
        let is_one = self.reports.iter().filter(|(name, _)| name.is_none()).count() == 1;
        for (number, (name, report)) in (1..).zip(self.reports) {
            let fallback = || if is_one { file.clone() } else { format!("{file}#{number}") };
            into.reports.push((name.unwrap_or_else(fallback), report));
        }
    }
}
