use crate::table;

/// The GPU-related environment variables, which are the only ones that a report records.
pub fn names() -> impl Iterator<Item = &'static str> {
    table::rows(include_str!("../data/variables.txt")).map(|[name]| name)
}
