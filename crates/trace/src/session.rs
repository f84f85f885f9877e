//! Starts tracing, opens and closes its windows from a thread of our own, and stops it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use gpuwhy_wire::{Message, Settings, Time};

use crate::budget::{self, Budget};
use crate::cupti::{self, Cupti, Library, Subscription, kind};
use crate::{HAS_PANICKED, callbacks, channel, contained, handover, locate, lock, maps, records};

/// Graphs are traced node by node. CUPTI's kind for whole graphs would be cheaper, but switching it
/// on after a graph was instantiated crashes that graph's next launch.
const WINDOW_KINDS: [u32; 4] = [kind::KERNEL, kind::COPY, kind::PEER_COPY, kind::MEMSET];
const TICKS_PER_FLUSH: u64 = 4;
/// How long an exiting job waits for our thread to come out of CUPTI.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

pub static CUPTI: OnceLock<Cupti> = OnceLock::new();
/// Empty before and after tracing. Whoever holds it may switch CUPTI.
static SESSION: Mutex<Option<Session>> = Mutex::new(None);

struct Session {
    cupti: &'static Cupti,
    subscription: Subscription,
    jit_kind: u32,
    is_open: bool,
    /// Absent when everything is traced.
    budget: Option<Budget>,
}

unsafe extern "C" {
    // Plain atexit is not in the shared C library.
    fn __cxa_atexit(
        handler: extern "C" fn(cupti::Pointer),
        argument: cupti::Pointer,
        library: cupti::Pointer,
    ) -> i32;
}

/// The error is the reason to show the user.
pub fn start(settings: &Settings, since: Time) -> Result<(), String> {
    let (file, library, cupti, subscription) = subscribe(settings)?;
    let cupti = CUPTI.get_or_init(|| cupti);
    let budget = (!settings.full).then(Budget::new);
    let mut session = Session { cupti, subscription, jit_kind: kind::JIT, is_open: false, budget };
    let mut slot = lock(&SESSION);
    if let Err(reason) = session.begin(library, since) {
        session.end();
        return Err(reason);
    }
    *slot = Some(session);
    channel::send(Message::Tracing { cupti: file });
    // SAFETY: the handler ignores its argument, and the library is never unloaded.
    unsafe { __cxa_atexit(at_exit, std::ptr::null_mut(), std::ptr::null_mut()) };
    Ok(())
}

fn subscribe(settings: &Settings) -> Result<(String, Library, Cupti, Subscription), String> {
    let mut reason =
        "no CUPTI was found; it comes with the CUDA toolkit, and as a wheel of NVIDIA's".to_owned();
    for file in locate::candidates(&maps::current(), &settings.cupti_files)? {
        let Some(library) = Library::open(&file) else { continue };
        let Some(cupti) = Cupti::of(library) else { continue };
        match cupti.subscribe(callbacks::receive) {
            Ok(subscription) => return Ok((file, library, cupti, subscription)),
            Err(cupti::OTHER_SUBSCRIBER) => return Err(locate::PROFILER.to_owned()),
            Err(status) => reason = format!("{file} does not work here (CUPTI error {status})"),
        }
    }
    Err(reason)
}

impl Session {
    fn begin(&mut self, library: Library, since: Time) -> Result<(), String> {
        let refused = |status| format!("CUPTI refused to trace (error {status})");
        handover::install(library)
            .ok_or("a profiler that the job started later could not have been given way")?;
        callbacks::enable(self.cupti, &self.subscription, since);
        self.cupti.register_buffers(records::requested, records::completed).map_err(refused)?;
        if self.cupti.switch(kind::JIT, true).is_err() {
            // Older releases report a compilation only as an overhead.
            self.jit_kind = kind::OVERHEAD;
            self.cupti.switch(kind::OVERHEAD, true).map_err(refused)?;
        }
        self.set_window(true).map_err(refused)?;
        spawn_without_signals().map_err(|error| format!("no thread could be started: {error}"))
    }

    fn set_window(&mut self, is_open: bool) -> Result<(), cupti::Status> {
        if is_open != self.is_open {
            self.is_open = is_open;
            let results = WINDOW_KINDS.map(|kind| self.cupti.switch(kind, is_open));
            // Kernels are what matters; a GPU without peers may refuse their copies.
            results[0]?;
            channel::send(Message::Window { is_open });
        }
        Ok(())
    }

    fn tick(&mut self, number: u64) -> Result<(), String> {
        if HAS_PANICKED.load(Relaxed) || channel::is_closed() {
            return Err("gpuwhy's library met a fault of its own".to_owned());
        }
        callbacks::report();
        let is_open = self.is_open;
        let wanted = self.budget.as_mut().is_none_or(|left| left.tick(is_open, records::made()));
        self.set_window(wanted).map_err(|status| format!("CUPTI failed (error {status})"))?;
        if number.is_multiple_of(TICKS_PER_FLUSH) {
            self.cupti.flush(false);
        }
        Ok(())
    }

    /// Leaves CUPTI as a profiler expects to find it.
    fn end(mut self) {
        let _ = self.set_window(false);
        let _ = self.cupti.switch(self.jit_kind, false);
        records::flush_for_good(self.cupti);
        self.cupti.unsubscribe(self.subscription);
    }
}

pub fn stop(reason: &str) {
    // The lock is kept to the end, so that a second caller also finds CUPTI free.
    let mut slot = lock(&SESSION);
    if let Some(session) = slot.take() {
        session.end();
        channel::send(Message::Untraced { reason: reason.to_owned() });
    }
}

/// The job's signals must reach the job's threads.
fn spawn_without_signals() -> std::io::Result<()> {
    // SAFETY: both sets are filled before they are read, and this thread's mask is put back.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = std::thread::Builder::new().name("gpuwhy-trace".to_owned()).spawn(control);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned.map(drop)
    }
}

fn control() {
    for number in 1.. {
        std::thread::sleep(budget::TICK);
        let mut goes_on = true;
        contained(|| {
            let result = lock(&SESSION).as_mut().map(|session| session.tick(number));
            goes_on = result == Some(Ok(()));
            result.and_then(Result::err).inspect(|reason| stop(reason));
        });
        if !goes_on {
            break;
        }
    }
}

extern "C" fn at_exit(_: cupti::Pointer) {
    contained(|| {
        let deadline = Instant::now() + EXIT_PATIENCE;
        while Instant::now() < deadline {
            let Ok(mut slot) = SESSION.try_lock() else {
                std::thread::sleep(Duration::from_millis(1));
                continue;
            };
            // Taking it keeps our thread out of a CUPTI that is being torn down.
            if let Some(session) = slot.take() {
                callbacks::report();
                records::flush_for_good(session.cupti);
                channel::send(Message::Finished);
            }
            return;
        }
    });
}
