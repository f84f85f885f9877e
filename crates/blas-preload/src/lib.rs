//! The preloaded BLAS library. It forwards each call to the program's own library, unless the GPU
//! is expected to be faster. docs/blas-engine.md describes the design.
//!
//! Shells and all other children inherit LD_PRELOAD, so until there is a large call the library
//! starts no thread, loads nothing and prints nothing. Its statics use `OnceBox`, which has no lock
//! that a fork could leave held.
#![allow(unsafe_code, reason = "this crate is the edge to C and Fortran callers")]

mod allocations;
mod arguments;
mod binding;
mod connection;
mod copy;
mod device_memory;
mod dispatch;
mod entry;
mod floating_point;
mod got;
mod log;
mod model;
mod offload;
mod process;
mod settings;
mod spawn;
mod strided;
mod transfer;
mod unoptimised;
mod workers;

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use gpuwhy_blas_core::loader::{self, Object};
use gpuwhy_blas_core::record::{Event, Record};
use gpuwhy_blas_core::settings::{RECORD as RECORD_VARIABLE, path};
use once_cell::race::OnceBox;

/// Libraries whose BLAS calls cannot be intercepted: theirs is built in, or found by `dlsym`.
const BYPASSING: [&str; 5] =
    ["libtorch_cpu.", "libblastrampoline.", "libtensorflow_", "libjax_common.", "libonnxruntime."];

static PID_AT_LOAD: AtomicU32 = AtomicU32::new(0);
/// The libraries that were loaded when the program started. Their symbols win over later ones.
static LIBRARIES_AT_START: AtomicUsize = AtomicUsize::new(0);
static RECORD: OnceBox<Record> = OnceBox::new();
static THIS_LIBRARY: OnceBox<Object> = OnceBox::new();

// SAFETY: the loader calls each entry of both sections as a C function, which may ignore arguments.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_load() {
    PID_AT_LOAD.store(std::process::id(), Relaxed);
    // SAFETY: the handler calls only fstat and close, which are safe after a fork.
    unsafe { libc::pthread_atfork(None, None, Some(connection::close_socket)) };
    loader::make_walks_fork_safe();
    let objects = loader::objects();
    LIBRARIES_AT_START.store(objects.len(), Relaxed);
    log::remember_stderr();
    // Resolve a relative LD_PRELOAD now, before the program can change its folder.
    this_library();
    settings::remember_starting_folder();
    if let Some(Ok(record)) = path(RECORD_VARIABLE).as_deref().map(Record::open) {
        record.count_process();
        drop(RECORD.set(Box::new(record)));
        allocations::watch_r(&objects);
    }
}

extern "C" fn at_exit() {
    let Some(record) = record().filter(|_| !is_forked()) else { return };
    for file in loaded(&BYPASSING) {
        record.add(&Event::Bypass(file.display().to_string()));
    }
}

/// The shared counters and event log from which `gpuwhy blas run` makes its report, if it is watching.
#[inline]
fn record() -> Option<&'static Record> {
    RECORD.get()
}

fn record_event(event: impl FnOnce() -> Event) {
    record().inspect(|record| record.add(&event()));
}

/// Forked children stay on the CPU, or each `multiprocessing` worker would take a GPU context.
fn is_forked() -> bool {
    PID_AT_LOAD.load(Relaxed) != std::process::id()
}

fn program_uses_cuda() -> bool {
    loaded(&["libcuda.so", "libcudart"]).next().is_some()
}

/// The loaded libraries whose file names start with one of `prefixes`.
fn loaded(prefixes: &[&str]) -> impl Iterator<Item = PathBuf> {
    let named = loader::objects().into_iter().filter(|object| object.is_named(prefixes));
    named.map(|object| object.path)
}

fn this_library() -> &'static Object {
    THIS_LIBRARY.get_or_init(|| {
        let found = loader::object_at(at_load as *const () as usize).unwrap_or_default();
        Box::new(Object { path: std::path::absolute(&found.path).unwrap_or_default(), ..found })
    })
}

fn library_folder() -> &'static Path {
    this_library().path.parent().unwrap_or(Path::new("/"))
}
