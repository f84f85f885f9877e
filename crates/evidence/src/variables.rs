use crate::table;

/// The GPU-related environment variables.
pub fn names() -> impl Iterator<Item = &'static str> {
    table::rows(include_str!("../data/variables.txt")).map(|[name]| name)
}
