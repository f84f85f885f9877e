//! Reads the tab-separated data files that are embedded at build time.

use std::any::type_name;

/// The rows of a table, without blank lines and `#` comments. Missing trailing cells are empty.
pub fn rows<const N: usize>(text: &str) -> impl Iterator<Item = [&str; N]> {
    text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(|line| {
        let mut cells = line.split('\t');
        std::array::from_fn(|_| cells.next().unwrap_or_default())
    })
}

/// Parses a cell that may be `-` or empty.
///
/// # Panics
/// On a malformed cell. Tables are part of the source, and a test loads each of them.
pub fn optional<T: std::str::FromStr>(cell: &str) -> Option<T> {
    (!matches!(cell, "" | "-")).then(|| required(cell))
}

/// Parses a cell, with the same contract as [`optional`].
pub fn required<T: std::str::FromStr>(cell: &str) -> T {
    cell.parse().unwrap_or_else(|_| panic!("{cell:?} in a data file is not a {}", type_name::<T>()))
}
