//! Spin backoff: a waiting thread yields instead of sleeping, unless other processes want its core.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A yield that takes this long has handed the core to a busy process for a whole time slice.
const SLOW_YIELD: Duration = Duration::from_micros(1500);
const BACKOFF: Duration = Duration::from_millis(100);

thread_local! {
    static BACK_OFF_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Yields and returns true, or returns false if the caller should sleep instead. On a busy machine
/// a woken thread runs at once, whereas one that yielded waits behind all the others.
pub fn try_yield() -> bool {
    let started = Instant::now();
    if BACK_OFF_UNTIL.get().is_some_and(|end| started < end) {
        return false;
    }
    std::thread::yield_now();
    if started.elapsed() > SLOW_YIELD {
        BACK_OFF_UNTIL.set(Some(started + BACKOFF));
    }
    true
}
