//! The preloaded BLAS. It passes each call on to the program's own library, unless the GPU is
//! expected to be faster. docs/blas-engine.md describes the design.
//!
//! Shells and every other child inherit it, so until there is a large call it starts no thread,
//! loads nothing and prints nothing.
#![allow(unsafe_code, reason = "this crate is the edge to C and Fortran callers")]

mod arguments;
mod binding;
mod choice;
mod copy;
mod dispatch;
mod entry;
mod link;
mod log;
mod model;
mod settings;
mod starter;
mod transfer;
mod workers;

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use gpuwhy_blas_core::loader::{self, Object};
use gpuwhy_blas_core::record::{Event, Record};
use gpuwhy_blas_core::settings as variables;
use once_cell::race::OnceBox;

/// They have a BLAS built in, or look its routines up in a library of their choice.
const BYPASSING: [&str; 5] =
    ["libtorch_cpu.", "libblastrampoline.", "libtensorflow_", "libjax_common.", "libonnxruntime."];

static PROCESS: AtomicU32 = AtomicU32::new(0);
/// How many files the program started with.
static FILES_AT_START: AtomicUsize = AtomicUsize::new(0);
static RECORD: OnceBox<Record> = OnceBox::new();
static OWN_FILE: OnceBox<Object> = OnceBox::new();

// SAFETY: the loader calls each entry of these two sections as a C function, which may ignore its
// arguments.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_load() {
    extern "C" fn in_child() {
        link::close_socket();
    }
    PROCESS.store(std::process::id(), Relaxed);
    // SAFETY: the handler calls only fstat and close, which are safe after a fork.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    loader::guard_forks();
    FILES_AT_START.store(loader::objects().len(), Relaxed);
    log::note_standard_error();
    // The program may leave the folder that a relative LD_PRELOAD starts from.
    own_file();
    settings::note_starting_folder();
    if let Some(record) = variables::path(variables::RECORD).and_then(|at| Record::open(&at).ok()) {
        record.count_process();
        drop(RECORD.set(Box::new(record)));
    }
}

extern "C" fn at_exit() {
    let Some(record) = record().filter(|_| !is_forked()) else { return };
    for file in loaded(&BYPASSING) {
        record.add(&Event::Bypass(file.display().to_string()));
    }
}

/// Present under `blas run`.
#[inline]
fn record() -> Option<&'static Record> {
    RECORD.get()
}

/// Each worker of `mclapply` or `multiprocessing` would take a GPU context of its own.
fn is_forked() -> bool {
    PROCESS.load(Relaxed) != std::process::id()
}

fn uses_cuda() -> bool {
    loaded(&["libcuda.so", "libcudart"]).next().is_some()
}

fn loaded(names: &[&str]) -> impl Iterator<Item = PathBuf> {
    loader::objects().into_iter().map(|object| object.path).filter(move |file| {
        let own = file.file_name().unwrap_or_default().as_encoded_bytes();
        names.iter().any(|name| own.starts_with(name.as_bytes()))
    })
}

fn own_file() -> &'static Object {
    OWN_FILE.get_or_init(|| {
        let found = loader::object_at(at_load as *const () as usize).unwrap_or_default();
        Box::new(Object { path: std::path::absolute(&found.path).unwrap_or_default(), ..found })
    })
}

fn own_folder() -> &'static Path {
    own_file().path.parent().unwrap_or(Path::new("/"))
}
