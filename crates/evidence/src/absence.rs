use crate::json::{apply, json_struct};

/// Why a node of a fleet gave no report.
#[apply(json_struct!)]
#[derive(Eq)]
pub struct Absence {
    pub reason: String,
    /// True if the node should have answered. False if it was busy, or was skipped on purpose.
    pub is_unreachable: bool,
}

impl Absence {
    pub fn unreachable(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), is_unreachable: true }
    }

    pub fn skipped(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), is_unreachable: false }
    }
}
