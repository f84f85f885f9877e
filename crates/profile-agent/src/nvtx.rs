//! Reports when the job enters and leaves the NVTX range that the user chose as the window. The
//! tables and structures are those of nvtxTypes.h and nvToolsExt.h.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpuwhy_profile_protocol::{self as protocol, Message, Time};

use crate::cupti::Pointer;
use crate::{catch_panics, channel, settings};

const CALLBACKS_TABLE: u32 = 1;
const CORE: u32 = 1;
const CORE_WITH_DOMAINS: u32 = 5;
/// The values of nvtxMessageType_t.
const ASCII: i32 = 1;
const REGISTERED: i32 = 3;
/// The handles that ranges and registered names get. NVTX takes 0 for a failure.
const WANTED: u64 = 2;
const OTHER: u64 = 1;
/// A range that is left more often is not reported each time.
const MIN_INTERVAL: Time = 10_000_000;

/// When the range was last reported, or 0.
static REPORTED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// A bit for each range that this thread has pushed, set if it is the wanted one.
    static PUSHED: Cell<u128> = const { Cell::new(0) };
}

#[repr(C)]
struct Callbacks {
    size: usize,
    functions_of: unsafe extern "C" fn(u32, *mut *const *mut Pointer, *mut u32) -> c_int,
}

#[repr(C)]
struct Attributes {
    unused: [u64; 4],
    message_type: i32,
    message: *const c_char,
}

/// NVTX's entry point. Each library that uses NVTX has a copy of it, and calls this once.
///
/// # Safety
/// Only for NVTX to call.
// SAFETY: NVTX looks the name up in this file alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn InitializeInjectionNvtx2(
    export_table: unsafe extern "C" fn(u32) -> *const Pointer,
) -> c_int {
    let all = [
        (CORE, 4, start_ex as Pointer),
        (CORE, 5, start_text as Pointer),
        (CORE, 7, end as Pointer),
        (CORE, 8, push_ex as Pointer),
        (CORE, 9, push_text as Pointer),
        (CORE, 10, push_wide as Pointer),
        (CORE, 11, pop as Pointer),
        (CORE_WITH_DOMAINS, 2, domain_start as Pointer),
        (CORE_WITH_DOMAINS, 3, domain_end as Pointer),
        (CORE_WITH_DOMAINS, 4, domain_push as Pointer),
        (CORE_WITH_DOMAINS, 5, pop as Pointer),
        (CORE_WITH_DOMAINS, 10, register as Pointer),
    ];
    // SAFETY: the table is NVTX's. Its entries point to function pointers, of the signatures below.
    unsafe {
        let Some(callbacks) = export_table(CALLBACKS_TABLE).cast::<Callbacks>().as_ref() else {
            return 0;
        };
        for (module, id, function) in all {
            let (mut table, mut last) = (std::ptr::null(), 0);
            if (callbacks.functions_of)(module, &mut table, &mut last) != 0 && id <= last {
                **table.add(id as usize) = function;
            }
        }
    }
    1
}

fn report(handle: u64, is_open: bool) -> u64 {
    if handle == WANTED {
        let (now, last) = (protocol::now(), REPORTED.load(Relaxed));
        if last == 0 || !is_open && now.saturating_sub(last) > MIN_INTERVAL {
            REPORTED.store(now, Relaxed);
            catch_panics(|| channel::send(Message::Range { is_open }));
        }
    }
    handle
}

fn push(handle: u64) -> c_int {
    PUSHED.set(PUSHED.get() << 1 | u128::from(report(handle, true) == WANTED));
    0
}

extern "C" fn pop() -> c_int {
    end(if PUSHED.replace(PUSHED.get() >> 1) & 1 == 1 { WANTED } else { OTHER });
    0
}

extern "C" fn end(handle: u64) {
    report(handle, false);
}

extern "C" fn domain_end(_: Pointer, handle: u64) {
    end(handle);
}

extern "C" fn register(_: Pointer, name: *const c_char) -> u64 {
    let wanted = settings().and_then(|settings| settings.range.as_ref());
    // SAFETY: NVTX's callers pass a C string, or null.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_bytes());
    if name.is_some() && name == wanted.map(String::as_bytes) { WANTED } else { OTHER }
}

fn handle_of(attributes: Option<&Attributes>) -> u64 {
    match attributes.map(|found| (found.message_type, found.message)) {
        Some((ASCII, name)) => register(std::ptr::null_mut(), name),
        Some((REGISTERED, handle)) => handle.addr() as u64,
        _ => OTHER,
    }
}

extern "C" fn start_text(name: *const c_char) -> u64 {
    report(register(std::ptr::null_mut(), name), true)
}

extern "C" fn start_ex(attributes: Option<&Attributes>) -> u64 {
    report(handle_of(attributes), true)
}

extern "C" fn domain_start(_: Pointer, attributes: Option<&Attributes>) -> u64 {
    start_ex(attributes)
}

extern "C" fn push_text(name: *const c_char) -> c_int {
    push(register(std::ptr::null_mut(), name))
}

/// Names in wide characters are not compared, but their pops must still be paired.
extern "C" fn push_wide(_: Pointer) -> c_int {
    push(OTHER)
}

extern "C" fn push_ex(attributes: Option<&Attributes>) -> c_int {
    push(handle_of(attributes))
}

extern "C" fn domain_push(_: Pointer, attributes: Option<&Attributes>) -> c_int {
    push_ex(attributes)
}
