use gpuwhy_evidence::table;

/// The GPU-related environment variables.
pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    table::rows(include_str!("../data/variables.txt")).map(|[name]| name)
}
