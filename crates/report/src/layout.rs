//! Labelled lines and tables, which each format draws in its own way.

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
pub(crate) fn group<K: PartialEq, V>(pairs: impl Iterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let mut groups: Vec<(K, Vec<V>)> = Vec::new();
    for (key, value) in pairs {
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, values)) => values.push(value),
            None => groups.push((key, vec![value])),
        }
    }
    groups
}

pub(crate) struct Table {
    pub title: Option<String>,
    pub headings: Vec<String>,
    pub rows: Vec<Row>,
}

impl Table {
    pub(crate) fn new(
        title: Option<String>,
        headings: &[impl ToString],
        rows: impl IntoIterator<Item = Row>,
    ) -> Self {
        let headings = headings.iter().map(ToString::to_string).collect();
        Self { title, headings, rows: rows.into_iter().collect() }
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
