//! Splits the job's GPU memory: what NVML counts beyond its allocations is the fixed cost.

use gpuwhy_evidence::{FailedAllocation, JobMemory};

/// NVML and the trace are compared only when neither has changed for this long.
const SETTLED_SECONDS: f64 = 0.2;

#[derive(Default)]
pub struct MemoryLog {
    held_bytes: u64,
    peak_held_bytes: u64,
    allocated_bytes: u64,
    peak_allocated_bytes: u64,
    changed: f64,
    fixed_bytes: Option<u64>,
    failed: Option<FailedAllocation>,
}

impl MemoryLog {
    pub fn add_reading(&mut self, held_bytes: u64, now: f64) {
        if std::mem::replace(&mut self.held_bytes, held_bytes) != held_bytes {
            self.changed = now;
        } else if held_bytes > 0 && now - self.changed > SETTLED_SECONDS {
            self.fixed_bytes = self.fixed_bytes.max(held_bytes.checked_sub(self.allocated_bytes));
        }
        self.peak_held_bytes = self.peak_held_bytes.max(held_bytes);
    }

    /// One process's allocations have gone from `before` over `peak` to `after`.
    pub fn add_change(&mut self, before: u64, peak: u64, after: u64, now: f64) {
        let others = self.allocated_bytes.saturating_sub(before);
        self.peak_allocated_bytes = self.peak_allocated_bytes.max(others.saturating_add(peak));
        (self.allocated_bytes, self.changed) = (others.saturating_add(after), now);
    }

    pub fn add_failure(&mut self, bytes: Option<u64>, at_seconds: f64) {
        let held_bytes = self.allocated_bytes;
        self.failed =
            Some(FailedAllocation { bytes, held_bytes, at_seconds, ..Default::default() });
    }

    /// The split is known only if every allocation was seen.
    pub fn summary(&self, saw_everything: bool) -> JobMemory {
        let by_peaks = self.peak_held_bytes.checked_sub(self.peak_allocated_bytes);
        let fixed = self.fixed_bytes.or(by_peaks).filter(|bytes| saw_everything && *bytes > 0);
        // NVML misses a peak that falls between two readings.
        let by_trace = self.peak_allocated_bytes.saturating_add(fixed.unwrap_or(0));
        let peak_mib = Some(self.peak_held_bytes.max(by_trace) >> 20).filter(|mib| *mib > 0);
        let fixed_mib = fixed.map(|bytes| bytes >> 20);
        JobMemory {
            peak_mib,
            fixed_mib,
            allocated_mib: peak_mib.zip(fixed_mib).map(|(peak, fixed)| peak - fixed),
            failed_allocation: self.failed.clone(),
            ..JobMemory::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peak_between_two_readings_does_not_shrink_the_fixed_cost() {
        let mut log = MemoryLog::default();
        log.add_change(0, 9000 << 20, 1000 << 20, 0.0);
        [0.1, 0.2, 0.4].into_iter().for_each(|now| log.add_reading(1600 << 20, now));
        let JobMemory { peak_mib, fixed_mib, allocated_mib, .. } = log.summary(true);
        assert_eq!([peak_mib, fixed_mib, allocated_mib], [9600, 600, 9000].map(Some));
        assert_eq!(log.summary(false).fixed_mib, None);
    }
}
