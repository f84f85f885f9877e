//! When to trace kernels and copies. Tracing costs microseconds for each of them, so a job that
//! launches few is traced all the time, and one that launches many in short windows.

use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(50);
/// Enough to see all of a short job.
const FIRST_RECORDS: i64 = 10_000;
const RECORDS_PER_TICK: i64 = 100;
/// After two minutes there is less to learn.
const LATE_TICKS: u64 = 2400;
const LATE_RECORDS_PER_TICK: i64 = 25;
/// A window opens with this much to spend. It may overspend as much; the rest is forgiven, so that
/// even the busiest job is seen every few seconds.
const WINDOW_RECORDS: i64 = 2000;

pub struct Budget {
    credit: i64,
    spent: u64,
    ticks: u64,
}

impl Budget {
    pub const fn new() -> Self {
        Self { credit: FIRST_RECORDS, spent: 0, ticks: 0 }
    }

    /// Whether a window should be open for the next tick, given all the records made so far.
    pub fn tick(&mut self, is_open: bool, records: u64) -> bool {
        self.ticks += 1;
        let earned = if self.ticks < LATE_TICKS { RECORDS_PER_TICK } else { LATE_RECORDS_PER_TICK };
        let cost = records as i64 - self.spent as i64;
        self.spent = records;
        self.credit = (self.credit + earned - cost).clamp(-WINDOW_RECORDS, FIRST_RECORDS);
        self.credit >= if is_open { 0 } else { WINDOW_RECORDS }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of a minute that is traced, and the number of windows.
    fn traced(launches_per_second: u64) -> (f64, usize) {
        let (mut budget, mut records, mut open) = (Budget::new(), 0, vec![true]);
        for tick in 0..1200 {
            records += u64::from(open[tick]) * launches_per_second / 20;
            open.push(budget.tick(open[tick], records));
        }
        let windows = 1 + open.windows(2).filter(|pair| pair[1] && !pair[0]).count();
        (open.iter().filter(|is_open| **is_open).count() as f64 / open.len() as f64, windows)
    }

    #[test]
    fn few_launches_are_all_traced() {
        assert_eq!(traced(1000), (1.0, 1));
    }

    #[test]
    fn many_launches_are_traced_briefly_but_regularly() {
        for (rate, most) in [(30_000, 0.08), (100_000, 0.03), (1_000_000, 0.03)] {
            let (share, windows) = traced(rate);
            assert!(share < most && windows >= 25, "{rate}: {share} in {windows} windows");
        }
    }
}
