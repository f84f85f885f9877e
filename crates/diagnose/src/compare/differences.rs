//! The sides' stacks as one table.

use std::collections::HashMap;

use gpuwhy_evidence::Version;

use super::{Difference, Side};
use crate::analysis::attributes::{self, Attribute, Layer};

pub(crate) const MACHINE: &str = "machine";

pub(crate) struct Row {
    pub name: String,
    pub layer: Layer,
    /// `None` where a side does not show it.
    pub values: Vec<Option<String>>,
}

impl Row {
    pub(crate) fn of(&self, side: usize) -> Option<&str> {
        self.values[side].as_deref()
    }

    pub(crate) fn both(&self, a: usize, b: usize) -> Option<(&str, &str)> {
        self.of(a).zip(self.of(b))
    }

    pub(crate) fn differs(&self, a: usize, b: usize) -> bool {
        self.both(a, b).is_some_and(|(a, b)| a != b)
    }

    pub(crate) fn version(&self, side: usize) -> Option<Version> {
        self.of(side)?.parse().ok()
    }

    pub(crate) fn difference(&self) -> Option<Difference> {
        let first = self.values.iter().position(Option::is_some)?;
        let varies = (first..self.values.len()).any(|side| self.differs(first, side));
        varies.then(|| Difference { name: self.name.clone(), values: self.values.clone() })
    }

    /// Of long command lines, only the words that differ and one before them.
    fn drop_shared_words(&mut self) {
        let lines: Vec<Vec<&str>> =
            self.values.iter().flatten().map(|own| own.split(' ').collect()).collect();
        let Some(first) = lines.first() else { return };
        let shared = (0..first.len())
            .take_while(|at| lines.iter().all(|own| own.get(*at) == first.get(*at)))
            .count();
        let dropped = shared.saturating_sub(1);
        let length: usize = first[..dropped].iter().map(|word| word.len() + 1).sum();
        for value in self.values.iter_mut().flatten().filter(|_| dropped > 0) {
            value.replace_range(..length, "… ");
        }
    }

    /// One source says 12.4 where another says 12.4.131, and that is no change.
    fn complete_versions(&mut self) {
        let all: Vec<Version> =
            (0..self.values.len()).filter_map(|side| self.version(side)).collect();
        for side in (0..self.values.len()).filter(|_| self.layer < Layer::Variable) {
            let Some(own) = self.version(side) else { continue };
            let is_fuller =
                |other: &&Version| other.precision() > own.precision() && other.agrees_with(&own);
            let mut fuller = all.iter().filter(is_fuller);
            if let Some(first) = fuller.next() {
                self.values[side] = fuller.all(|other| other == first).then(|| first.to_string());
            }
        }
    }
}

pub(crate) fn rows(sides: &[Side]) -> Vec<Row> {
    let (mut rows, mut places) = (Vec::<Row>::new(), HashMap::new());
    let stacks = attributes::of_each(&sides.iter().map(|side| &side.evidence).collect::<Vec<_>>());
    for (position, (side, stack)) in sides.iter().zip(stacks).enumerate() {
        let node = side.node.as_deref().map(gpuwhy_evidence::redact::printable);
        let node =
            node.map(|value| Attribute { name: MACHINE.to_owned(), layer: Layer::Machine, value });
        // A container has a new name each time.
        let node = node.filter(|_| !side.evidence.in_container());
        for Attribute { name, layer, value } in stack.into_iter().chain(node) {
            let place = *places.entry(name.clone()).or_insert(rows.len());
            if place == rows.len() {
                rows.push(Row { name, layer, values: vec![None; sides.len()] });
            }
            rows[place].values[position] = Some(value);
        }
    }
    for row in &mut rows {
        row.complete_versions();
        if row.name == attributes::ARGUMENTS {
            row.drop_shared_words();
        }
        // Beside a paste, or a library that is only installed, an absence says nothing.
        let absent = |side: &Side| attributes::when_absent(&side.evidence, row.layer);
        let is_meaningful = (sides.iter().zip(&row.values))
            .any(|(side, value)| value.is_some() && absent(side).is_some());
        let is_recorded = row.layer == Layer::Variable;
        for (side, value) in sides.iter().zip(&mut row.values) {
            if value.is_none() && (is_meaningful || is_recorded) {
                *value = absent(side).map(str::to_owned);
            }
        }
    }
    rows.sort_by_key(|row| row.layer);
    rows
}
