//! A table that each format lays out in its own way.

pub(crate) struct Table {
    pub title: Option<String>,
    pub headings: Vec<String>,
    pub rows: Vec<Row>,
}

pub(crate) struct Row {
    pub cells: Vec<String>,
    /// Sentences under the row, or in a last column.
    pub details: Vec<String>,
}

pub(crate) fn headings<'a>(all: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    all.into_iter().map(str::to_owned).collect()
}

impl Row {
    /// It names the rows below it.
    pub(crate) fn heading(text: String) -> Self {
        Self { cells: vec![text], details: Vec::new() }
    }

    pub(crate) fn as_heading(&self) -> Option<&str> {
        self.cells.first().filter(|_| self.cells.len() == 1).map(String::as_str)
    }
}
