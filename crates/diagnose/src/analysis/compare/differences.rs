//! The sides' attributes as one table, with a row for each attribute and a column for each side.

use gpuwhy_evidence::{Version, redact};

use super::{Difference, Side};
use crate::analysis::attributes::{self, Attribute, Layer};
use crate::analysis::grouped;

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

    /// Replaces the words with which all sides' arguments start by `…`, except for the last.
    fn drop_shared_words(&mut self) {
        let lines: Vec<Vec<&str>> =
            self.values.iter().flatten().map(|line| line.split(' ').collect()).collect();
        let Some(first) = lines.first() else { return };
        let is_shared = |at: &usize| lines.iter().all(|line| line.get(*at) == first.get(*at));
        let shared = (0..first.len()).take_while(is_shared).count();
        let dropped = shared.saturating_sub(1);
        let length: usize = first[..dropped].iter().map(|word| word.len() + 1).sum();
        for value in self.values.iter_mut().flatten().filter(|_| dropped > 0) {
            value.replace_range(..length, "… ");
        }
    }

    /// Makes 12.4 read 12.4.131 if another side says so, since that is no change. If it could be
    /// either of two such versions, it becomes unknown.
    fn complete_versions(&mut self) {
        let sides = 0..self.values.len();
        let all: Vec<Version> = sides.clone().filter_map(|side| self.version(side)).collect();
        for side in sides.filter(|_| self.layer < Layer::Variable) {
            let Some(version) = self.version(side) else { continue };
            let is_fuller = |other: &&Version| {
                other.precision() > version.precision() && other.agrees_with(&version)
            };
            let mut fuller = all.iter().filter(is_fuller);
            if let Some(first) = fuller.next() {
                self.values[side] = fuller.all(|other| other == first).then(|| first.to_string());
            }
        }
    }
}

pub(super) fn rows(sides: &[Side]) -> Vec<Row> {
    let mut all = attributes::of_each(&Vec::from_iter(sides.iter().map(|side| &side.evidence)));
    for (side, attributes) in sides.iter().zip(&mut all) {
        // A container's host name is new each time, and so says nothing.
        if let Some(node) = side.node.as_ref().filter(|_| !side.evidence.in_container()) {
            let value = redact::printable(node);
            attributes.push(Attribute { name: MACHINE.to_owned(), layer: Layer::Machine, value });
        }
    }
    let cells = (0..sides.len()).flat_map(|side| all[side].iter().map(move |cell| (side, cell)));
    let mut rows = Vec::new();
    for cells in grouped(cells, |(_, cell)| &cell.name) {
        let Attribute { name, layer, .. } = cells[0].1.clone();
        let mut row = Row { name, layer, values: vec![None; sides.len()] };
        cells.iter().for_each(|(side, cell)| row.values[*side] = Some(cell.value.clone()));
        row.complete_versions();
        if row.name == attributes::ARGUMENTS {
            row.drop_shared_words();
        }
        // "Not loaded" is a difference only if another profiled job did load the library. A paste
        // may list one that is merely installed. "Unset" always counts.
        let absent = |side: usize| attributes::when_absent(&sides[side].evidence, layer);
        let is_loaded = (0..sides.len()).any(|side| row.of(side).and(absent(side)).is_some());
        for side in (0..sides.len()).filter(|_| is_loaded || layer == Layer::Variable) {
            row.values[side] = row.of(side).or(absent(side)).map(str::to_owned);
        }
        rows.push(row);
    }
    rows.sort_by_key(|row| row.layer);
    rows
}
