//! The library that the CUDA driver loads into a watched job, in cuInit.
//!
//! It passes CUPTI's records on to gpuwhy, and analyses nothing. It prints nothing, and whatever
//! goes wrong, it stops tracing and lets the job go on.
#![allow(unsafe_code, reason = "this crate is an edge to C")]

mod budget;
mod callbacks;
mod channel;
mod cupti;
mod handover;
mod locate;
mod maps;
mod records;
mod session;

use std::ffi::c_int;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use gpuwhy_wire::{self as wire, Message, Settings};

/// The process that the library was started in. A forked child has neither our thread nor CUDA.
static OWNER: AtomicU32 = AtomicU32::new(0);
static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

/// The driver's entry point. 1 is success, and nothing here is the job's failure.
#[unsafe(no_mangle)]
pub extern "C" fn InitializeInjection() -> c_int {
    if OWNER.compare_exchange(0, std::process::id(), Relaxed, Relaxed).is_ok() {
        // The hook belongs to this library's own copy of the standard library.
        panic::set_hook(Box::new(|_| {}));
        contained(|| start().unwrap_or_default());
    }
    1
}

/// Stands in for the functions that old C libraries lack; see build.rs.
#[unsafe(no_mangle)]
extern "C" fn gpuwhy_unavailable() -> c_int {
    -1
}

fn start() -> Option<()> {
    let library = std::env::var_os(wire::INJECTION_VARIABLE)?;
    let folder = Path::new(&library).parent()?;
    let settings: Settings = wire::decode(&maps::read(&folder.join(wire::SETTINGS_FILE))?)?;
    channel::connect(folder.join(wire::SOCKET_FILE));
    let since = wire::now();
    let value = |name: &String| Some((name.clone(), std::env::var(name).ok()?));
    channel::send(Message::Started {
        variables: settings.variables.iter().filter_map(value).collect(),
    });
    if !channel::is_closed()
        && let Err(reason) = session::start(&settings, since)
    {
        channel::send(Message::Untraced { reason });
    }
    Some(())
}

/// Every way into the library leads through here.
fn contained(work: impl FnOnce()) {
    if !is_forked_child() && panic::catch_unwind(AssertUnwindSafe(work)).is_err() {
        HAS_PANICKED.store(true, Relaxed);
    }
}

fn is_forked_child() -> bool {
    OWNER.load(Relaxed) != std::process::id()
}

/// Goes on after a panic that held the lock, since stopping needs the same locks.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_does_not_cross_into_the_job() {
        extern "C" fn called_by_the_driver() -> c_int {
            contained(|| panic!("a fault of ours"));
            1
        }
        OWNER.store(std::process::id(), Relaxed);
        assert_eq!(called_by_the_driver(), 1);
        assert!(HAS_PANICKED.load(Relaxed));
    }
}
