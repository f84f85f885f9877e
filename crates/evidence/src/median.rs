//! The median that measurements and rules share.

/// With an even count, the larger middle value, so that a slow half of a small group stands out.
pub fn upper_median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
