//! The time that tracing takes from the job's threads. The agent measures its own, and CUPTI's is
//! estimated from what it had to do. docs/performance.md says how well the two account for a slowdown.

use gpuwhy_profile_protocol::CallTotal;

/// For each kernel or copy that CUPTI records, also in a graph. Measured on an H100.
pub(super) const RECORD_SECONDS: f64 = 1.2e-6;
/// Beyond this, the agent's time for a call shows a deep stack, and not a slow host or cold caches.
const MAX_CALLBACK_SECONDS: f64 = 0.6e-6;

/// On fast hosts and slow ones, CUPTI takes about as long to deliver any call as the agent to note one.
pub(super) fn of_calls(calls: &CallTotal) -> f64 {
    let (own_seconds, count) = (calls.own_nanoseconds as f64 / 1e9, f64::from(calls.count));
    let each = (own_seconds / count.max(1.0)).min(MAX_CALLBACK_SECONDS);
    own_seconds + each * (count + f64::from(calls.other_calls))
}
