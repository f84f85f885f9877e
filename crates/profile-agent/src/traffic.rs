//! Knows which driver calls are under way, so that CUPTI is never switched off in the middle of one.
//!
//! CUPTI pairs each call's entry with its exit. If it misses the exit, it takes that thread to be
//! inside the call for ever: its kernels go unrecorded, and a later torch.profiler fails an
//! assertion. So every call is watched while a window is open, new work is held back for the moment
//! of closing, and each function's callback is then retired at one of its own exits.

use std::cell::Cell;
use std::sync::{Condvar, LazyLock, Mutex};
use std::time::Duration;

use crate::cupti::DRIVER_API;
use crate::{lock, session};

/// More than the ids of cupti_driver_cbid.h.
const FUNCTIONS: usize = 1536;
/// How long closing waits for work that is being submitted, and how long new work waits for it.
const DRAIN_PATIENCE: Duration = Duration::from_millis(2);
const HOLD_PATIENCE: Duration = Duration::from_millis(100);
/// A function that several threads are calling stays watched, as one may be entering it unseen.
const CALLS_BY_ONE_THREAD: u32 = 16;

#[derive(Clone, Copy)]
struct Function {
    is_wanted: bool,
    is_retired: bool,
    under_way: u32,
    last_thread: usize,
    streak: u32,
}

struct Traffic {
    functions: [Function; FUNCTIONS],
    work_under_way: u32,
    is_held: bool,
    launches: u64,
}

static TRAFFIC: Mutex<Traffic> = Mutex::new(Traffic {
    functions: [Function {
        is_wanted: false,
        is_retired: true,
        under_way: 0,
        last_thread: 0,
        streak: 0,
    }; FUNCTIONS],
    work_under_way: 0,
    is_held: false,
    launches: 0,
});
static CHANGED: Condvar = Condvar::new();

thread_local! {
    /// The ids of the calls that this thread was seen to enter, the innermost in the low 16 bits.
    static ENTERED: Cell<u128> = const { Cell::new(0) };
}

fn switch(id: u32, on: bool) {
    session::CLIENT
        .get()
        .inspect(|client| client.cupti.switch_callback(&client.subscription, DRIVER_API, id, on));
}

/// Starts to watch the wanted functions at once, which is safe, and lets the others retire.
pub(crate) fn watch(is_wanted: impl Fn(u32) -> bool) {
    let mut traffic = lock(&TRAFFIC);
    for (id, function) in (0..).zip(&mut traffic.functions).skip(1) {
        (function.is_wanted, function.streak) = (is_wanted(id), 0);
        if function.is_wanted && std::mem::take(&mut function.is_retired) {
            switch(id, true);
        }
    }
}

/// Launches, copies and memsets, in all their forms.
pub(crate) fn is_work(id: u32) -> bool {
    static IS_WORK: LazyLock<Vec<bool>> = LazyLock::new(|| {
        let starts = [&b"cuLaunch"[..], b"cuGraphLaunch", b"cuMemcpy", b"cuMemset"];
        let name = |id| session::CLIENT.get()?.cupti.function_name(id);
        let is_work =
            |id| name(id).is_some_and(|name| starts.iter().any(|start| name.starts_with(start)));
        (0..FUNCTIONS as u32).map(is_work).collect()
    });
    IS_WORK.get(id as usize) == Some(&true)
}

pub(crate) fn enter(id: u32) {
    let thread = ENTERED.with(|own| std::ptr::from_ref(own).addr());
    let mut traffic = lock(&TRAFFIC);
    let Some(function) = traffic.functions.get_mut(id as usize) else { return };
    ENTERED.set(ENTERED.get() << 16 | u128::from(id));
    // Another thread has retired it while this one was on its way in.
    if std::mem::take(&mut function.is_retired) {
        switch(id, true);
    }
    function.under_way += 1;
    function.streak =
        if function.last_thread == thread { function.streak.saturating_add(1) } else { 0 };
    function.last_thread = thread;
    if is_work(id) {
        traffic.launches += 1;
        let waited = CHANGED.wait_timeout_while(traffic, HOLD_PATIENCE, |traffic| traffic.is_held);
        waited.unwrap_or_else(|poisoned| poisoned.into_inner()).0.work_under_way += 1;
    }
}

/// Returns whether the call's entry was seen.
pub(crate) fn exit(id: u32) -> bool {
    if ENTERED.get() as u16 as u32 != id {
        return false;
    }
    ENTERED.set(ENTERED.get() >> 16);
    let mut traffic = lock(&TRAFFIC);
    traffic.work_under_way -= u32::from(is_work(id));
    if traffic.is_held {
        CHANGED.notify_all();
    }
    let function = &mut traffic.functions[id as usize];
    function.under_way -= 1;
    if !function.is_wanted && function.under_way == 0 && function.streak >= CALLS_BY_ONE_THREAD {
        function.is_retired = true;
        switch(id, false);
    }
    true
}

/// Runs `close` while no work is being submitted, unless some takes too long to get out of the way.
pub(crate) fn between_work<T>(close: impl FnOnce() -> T) -> Option<T> {
    let mut traffic = lock(&TRAFFIC);
    traffic.is_held = true;
    let waited =
        CHANGED.wait_timeout_while(traffic, DRAIN_PATIENCE, |traffic| traffic.work_under_way > 0);
    let is_clear = waited.is_ok_and(|(_, wait)| !wait.timed_out());
    let result = is_clear.then(close);
    lock(&TRAFFIC).is_held = false;
    CHANGED.notify_all();
    result
}

/// Those that were seen since the last call.
pub(crate) fn take_launches() -> u64 {
    std::mem::take(&mut lock(&TRAFFIC).launches)
}
