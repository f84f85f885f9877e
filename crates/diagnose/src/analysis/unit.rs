//! The unit of a metric, and how its values are shown.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Seconds,
    Microseconds,
    Mib,
    GbPerSecond,
    Tflops,
    PerSecond,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Unit {
    /// 1 where more is worse, and -1 where less is worse.
    pub(crate) fn worse_sign(self) -> f64 {
        if matches!(self, Self::GbPerSecond | Self::Tflops | Self::PerSecond) { -1.0 } else { 1.0 }
    }

    pub fn symbol(self) -> &'static str {
        match self {
            Self::Seconds => "s",
            Self::Microseconds => "µs",
            Self::Mib => "MiB",
            Self::GbPerSecond => "GB/s",
            Self::Tflops => "TFLOPS",
            Self::PerSecond => "/s",
            Self::Unknown => "",
        }
    }

    /// Three significant digits, which is enough to show a change of 1%.
    pub fn number(self, value: f64) -> String {
        let limits = [99.95, 9.995, 0.9995].into_iter().filter(|limit| value.abs() < *limit);
        let decimals = if self == Self::Mib || value == 0.0 { 0 } else { limits.count() };
        format!("{value:.decimals$}")
    }

    pub fn show(self, value: f64) -> String {
        let space = if self == Self::PerSecond { "" } else { " " };
        format!("{}{space}{}", self.number(value), self.symbol())
    }
}
