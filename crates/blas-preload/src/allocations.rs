//! Watches the large allocations of R and of NumPy's linalg module.
//!
//! Both copy a matrix into new memory before and after a call. Beside a GPU, the page faults of
//! those copies take longer than the call, and huge pages avoid them. Both fill what they allocate,
//! so that costs no memory.

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gpuwhy_blas_core::loader::{self, Object};

use crate::{got, strided};

const R: &str = "libR.so";
const NUMPY: &str = "_umath_linalg.";
/// From this size glibc gives a block a mapping of its own, so the advice ends with the block.
const LARGE_BYTES: usize = 32 << 20;

static USES_HUGE_PAGES: AtomicBool = AtomicBool::new(false);

/// Speeds up their copies from now on. A program that never uses the GPU is left as it is.
pub(crate) fn speed_up() {
    if !USES_HUGE_PAGES.swap(true, Relaxed) {
        let objects = loader::objects();
        objects.iter().filter(|object| object.is_named(&[R, NUMPY])).for_each(watch);
        objects.iter().filter(|object| object.is_named(&[NUMPY])).for_each(strided::take_over);
    }
}

/// R makes its matrices well before its first call, which leaves time to start CUDA.
pub(crate) fn watch_r() {
    loader::objects().iter().filter(|object| object.is_named(&[R])).for_each(watch);
}

extern "C" fn watched_malloc(bytes: usize) -> *mut c_void {
    strided::note_allocation(bytes);
    // SAFETY: it has no preconditions.
    let block = unsafe { libc::malloc(bytes) };
    if bytes < LARGE_BYTES || block.is_null() {
        return block;
    }
    if USES_HUGE_PAGES.load(Relaxed) {
        let offset = block as usize % rustix::param::page_size();
        // SAFETY: the advice changes no contents.
        unsafe { libc::madvise(block.byte_sub(offset), bytes + offset, libc::MADV_HUGEPAGE) };
    } else {
        drop(std::panic::catch_unwind(crate::process::start_early));
    }
    block
}

fn watch(object: &Object) {
    // SAFETY: the replacement has malloc's signature, and returns its blocks.
    unsafe { got::redirect(object, c"malloc", watched_malloc as *const () as usize) };
}
