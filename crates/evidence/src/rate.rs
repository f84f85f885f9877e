//! The throughput that a job printed.

use crate::json::{apply, json_enum, json_struct};

/// The median of a rate that the job printed. None of the job's text is kept.
#[apply(json_struct!)]
#[derive(Copy)]
pub struct Rate {
    pub per_second: f64,
    pub unit: RateUnit,
}

#[apply(json_enum!)]
#[derive(Default)]
pub enum RateUnit {
    Samples,
    Images,
    Tokens,
    Frames,
    Requests,
    /// Iterations, steps or batches. Unlike the others, this depends on the batch size.
    Iterations,
    #[default]
    #[serde(other)]
    Unknown,
}
