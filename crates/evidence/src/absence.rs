use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Why a node of a fleet gave no report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Absence {
    pub reason: String,
    /// Whether it should have answered. Otherwise it was busy, or set aside on purpose.
    pub is_unreachable: bool,
}

impl Absence {
    pub fn unreachable(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), is_unreachable: true }
    }

    pub fn excused(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), is_unreachable: false }
    }
}
