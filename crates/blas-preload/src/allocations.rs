//! Watches the large allocations of R and of NumPy's linalg module.
//!
//! Both copy a matrix into new memory before and after a call. Beside a GPU, the page faults of
//! those copies take longer than the call, and huge pages avoid them. Both fill what they allocate,
//! so that costs no memory.

use std::ffi::{CStr, c_void};
use std::mem::transmute;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use gpuwhy_blas_core::loader::{self, Object, Scope};

use crate::{got, strided};

const R: &str = "libR.so";
const NUMPY: &str = "_umath_linalg.";
/// From this size glibc gives a block a mapping of its own, so the advice ends with the block.
const LARGE_BYTES: usize = 32 << 20;
/// Newer releases of NumPy use the second.
const ALLOCATORS: [&CStr; 2] = [c"malloc", c"PyMem_RawMalloc"];

static ORIGINALS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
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
pub(crate) fn watch_r(objects: &[Object]) {
    objects.iter().filter(|object| object.is_named(&[R])).for_each(watch);
}

extern "C" fn watched<const ALLOCATOR: usize>(bytes: usize) -> *mut c_void {
    type Allocate = extern "C" fn(usize) -> *mut c_void;
    strided::note_allocation(bytes);
    // SAFETY: `watch` has stored that function's address.
    let block = unsafe { transmute::<usize, Allocate>(ORIGINALS[ALLOCATOR].load(Relaxed)) }(bytes);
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
    let (program, watchers) = (Scope::of(&Object::default()), [watched::<0>, watched::<1>]);
    for (index, name) in
        ALLOCATORS.into_iter().enumerate().filter(|(_, it)| got::imports(object, it))
    {
        let Some(original) = program.as_ref().and_then(|all| all.find(name.to_str().ok()?)) else {
            continue;
        };
        ORIGINALS[index].store(original, Relaxed);
        // SAFETY: the replacement has the same signature, and returns the original's blocks.
        unsafe { got::redirect(object, name, watchers[index] as usize) };
    }
}
