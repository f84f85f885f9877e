//! Waiting for another thread without sleeping, as long as nobody else wants the core.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A yield that takes this long has handed the core to a busy process for a whole time slice.
const SLOW_YIELD: Duration = Duration::from_micros(1500);
const CROWDED_FOR: Duration = Duration::from_millis(100);

thread_local! {
    static CROWDED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Returns false if the machine is so busy that the thread should sleep instead: a thread that is
/// woken runs at once, and one that has yielded goes to the back of the queue.
pub fn try_yield() -> bool {
    let started = Instant::now();
    if CROWDED_UNTIL.get().is_some_and(|end| started < end) {
        return false;
    }
    std::thread::yield_now();
    if started.elapsed() > SLOW_YIELD {
        CROWDED_UNTIL.set(Some(started + CROWDED_FOR));
    }
    true
}
