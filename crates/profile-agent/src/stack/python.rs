//! The Python stack at a driver call. A thread's frames stand still while it is in C, so they can be
//! read without the GIL, which a callback must never wait for.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};

use gpuwhy_profile_protocol::{self as protocol, NO_STACK, StackId, Time};
use gpuwhy_stacks::python::Interpreter;
use gpuwhy_stacks::{Snapshot, StackTable};

use super::OwnMemory;
use crate::cupti::{Library, Pointer};

/// Reading another thread's stack takes system calls, so the result is used for this long.
const BORROWED_FOR: Time = 1_000_000;

thread_local! {
    /// The thread is a library's, as autograd's and XLA's are, and works for a Python thread.
    static IS_LIBRARY_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// The Python thread that last gave the GPU work. Library threads take its stack for theirs.
#[derive(Default)]
struct Feeder {
    pthread: u64,
    state: u64,
    stack: StackId,
    read_at: Time,
}

pub(super) struct Walker {
    interpreter: Interpreter,
    thread_state: unsafe extern "C" fn() -> Pointer,
    is_initialized: unsafe extern "C" fn() -> c_int,
    feeder: Feeder,
}

/// A program may link Python, and never start it.
pub(super) fn is_running() -> bool {
    // SAFETY: that is the signature in Python's C API, and it only reads a flag.
    unsafe {
        let is_initialized =
            Library::PROGRAM.function::<unsafe extern "C" fn() -> c_int>(c"Py_IsInitialized");
        is_initialized.is_some_and(|is_initialized| is_initialized() != 0)
    }
}

impl Walker {
    pub(super) fn new() -> Option<Self> {
        let program = Library::PROGRAM;
        // SAFETY: those are the signatures of Python's C API, and none of them needs the GIL.
        let (version, thread_state, is_initialized) = unsafe {
            let version: unsafe extern "C" fn() -> *const c_char =
                program.function(c"Py_GetVersion")?;
            let thread_state = program.function(c"PyGILState_GetThisThreadState")?;
            (CStr::from_ptr(version()), thread_state, program.function(c"Py_IsInitialized")?)
        };
        let minor = version.to_str().ok()?.strip_prefix("3.")?.split('.').next()?.parse().ok()?;
        let runtime = program.address(c"_PyRuntime")?.addr() as u64;
        let interpreter = Interpreter::new(minor, runtime, &mut Snapshot::of(std::process::id()))?;
        let mut walker =
            Self { interpreter, thread_state, is_initialized, feeder: Feeder::default() };
        walker.feeder = walker.this_thread();
        Some(walker)
    }

    fn this_thread(&self) -> Feeder {
        // SAFETY: both only read thread-local storage.
        let (pthread, state) = unsafe { (libc::pthread_self(), (self.thread_state)()) };
        Feeder { pthread, state: state.addr() as u64, ..Feeder::default() }
    }

    /// `None` if this thread's own frames could not be read.
    pub(super) fn stack(
        &mut self,
        is_work: bool,
        memory: &mut OwnMemory,
        table: &mut StackTable,
    ) -> Option<(u64, StackId)> {
        // An interpreter that is exiting frees the frames of its daemon threads.
        // SAFETY: it only reads a flag.
        if unsafe { (self.is_initialized)() } == 0 {
            return Some((0, NO_STACK));
        }
        let this = self.this_thread();
        if this.state != 0 && !IS_LIBRARY_THREAD.get() {
            let found = (this.pthread, self.interpreter.stack(this.state, memory, table)?);
            if self.interpreter.had_frames() {
                if is_work {
                    self.feeder = this;
                }
                return Some(found);
            }
        }
        IS_LIBRARY_THREAD.set(this.pthread != self.feeder.pthread);
        let (feeder, now) = (&mut self.feeder, protocol::now());
        if now - feeder.read_at > BORROWED_FOR {
            let memory = &mut Snapshot::of(std::process::id());
            feeder.stack = self.interpreter.stack(feeder.state, memory, table).unwrap_or(NO_STACK);
            feeder.read_at = now;
        }
        Some((feeder.pthread, feeder.stack))
    }
}
