//! The time that tracing takes from the job's threads. The agent measures its own, and CUPTI's is
//! estimated from what it had to do. docs/performance.md says how well the two account for a slowdown.

use gpuwhy_profile_protocol::CallTotal;

/// For each kernel or copy that CUPTI records, also in a graph.
pub(super) const RECORD_SECONDS: f64 = 1.2e-6;
/// For the two callbacks of a driver call.
const CALL_SECONDS: f64 = 0.3e-6;

pub(super) fn of_calls(calls: &CallTotal) -> f64 {
    let count = f64::from(calls.count) + f64::from(calls.other_calls);
    calls.own_nanoseconds as f64 / 1e9 + count * CALL_SECONDS
}
