//! Labelled lines and tables, which each format draws in its own way.

use gpuwhy_diagnose::analysis::grouped;

/// Pairs of a label and its text, such as `Driver` and `550.90.07`.
#[derive(Default)]
pub(crate) struct Lines(pub Vec<(String, String)>);

impl Lines {
    /// Adds a line for each text that is not empty. `texts` may be an `Option`.
    pub(crate) fn add(&mut self, label: &str, texts: impl IntoIterator<Item = String>) {
        let texts = texts.into_iter().filter(|text| !text.is_empty());
        self.0.extend(texts.map(|text| (label.to_owned(), text)));
    }
}

/// Groups the values by their key, with the keys in order of first appearance.
pub(crate) fn group<K: Ord + Clone, V>(pairs: impl Iterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let split = |all: Vec<(K, V)>| (all[0].0.clone(), all.into_iter().map(|pair| pair.1).collect());
    grouped(pairs, |(key, _)| key.clone()).into_iter().map(split).collect()
}

pub(crate) struct Table {
    pub title: Option<String>,
    pub headings: Vec<String>,
    pub rows: Vec<Row>,
}

impl Table {
    pub(crate) fn new(title: Option<String>, headings: &[impl ToString], rows: Vec<Row>) -> Self {
        Self { title, headings: headings.iter().map(ToString::to_string).collect(), rows }
    }

    pub(crate) fn remove_column_if_empty(&mut self, column: usize) {
        if self.rows.iter().filter_map(|row| row.cells.get(column)).all(String::is_empty) {
            let rows = self.rows.iter_mut().map(|row| &mut row.cells).chain([&mut self.headings]);
            rows.filter(|cells| column < cells.len()).for_each(|cells| drop(cells.remove(column)));
        }
    }
}

pub(crate) struct Row {
    pub cells: Vec<String>,
    /// Sentences under the row, or in a last column.
    pub details: Vec<String>,
}

impl Row {
    pub(crate) fn new(name: String, cells: impl IntoIterator<Item = String>) -> Self {
        Self { cells: [name].into_iter().chain(cells).collect(), details: Vec::new() }
    }

    /// A row with only a name is a heading for the rows below it.
    pub(crate) fn as_heading(&self) -> Option<&str> {
        self.cells.first().filter(|_| self.cells.len() == 1).map(String::as_str)
    }
}
