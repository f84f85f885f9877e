//! What got worse between the sides of `compare`.

pub(crate) mod more_memory;
pub(crate) mod output_differs;
pub(crate) mod slower;
