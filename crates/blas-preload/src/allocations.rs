//! Watches the large allocations of R and of NumPy's linalg module.
//!
//! Both copy a matrix into new memory before and after a call. Beside a GPU, the page faults of
//! those copies take longer than the call, and huge pages avoid them. Both fill what they allocate,
//! so that costs no memory. Only their own calls of malloc are redirected, by their GOT entries.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use gpuwhy_blas_core::loader::{self, Object};
use libc::{Elf64_Rela, Elf64_Sym};

const R: &str = "libR.so";
const NUMPY: &str = "_umath_linalg.";
/// From this size glibc gives a block a mapping of its own, so the advice ends with the block.
const LARGE_BYTES: usize = 32 << 20;

static USES_HUGE_PAGES: AtomicBool = AtomicBool::new(false);

/// From now on. A program that never uses the GPU keeps its usual pages.
pub(crate) fn use_huge_pages() {
    if !USES_HUGE_PAGES.swap(true, Relaxed) {
        watch(&[R, NUMPY]);
    }
}

/// R makes its matrices well before its first call, which leaves time to start CUDA.
pub(crate) fn watch_r() {
    watch(&[R]);
}

extern "C" fn watched_malloc(bytes: usize) -> *mut c_void {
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

fn watch(names: &[&str]) {
    for object in loader::objects().iter().filter(|object| object.is_named(names)) {
        // SAFETY: neither is ever unloaded, and the replacement has malloc's signature.
        unsafe { redirect(object, c"malloc", watched_malloc as *const () as usize) };
    }
}

/// Makes an object's calls of a function go to `target`.
///
/// # Safety
/// The object must stay loaded, and `target` must be able to stand in for the function.
unsafe fn redirect(object: &Object, function: &CStr, target: usize) -> Option<()> {
    /// The tags of the dynamic section: the PLT's relocations and the others, each with their size.
    const RELOCATIONS: [[usize; 2]; 2] = [[23, 2], [7, 8]];
    const STRINGS: usize = 5;
    const SYMBOLS: usize = 6;
    let section = &object.dynamic_section;
    // SAFETY: the section is loaded, and consists of pairs of a tag and a value.
    let entries: &[[usize; 2]] =
        unsafe { std::slice::from_raw_parts(section.start as _, section.len() / 16) };
    let value = |tag| entries.iter().find(|entry| entry[0] == tag).map(|entry| entry[1]);
    // glibc has added the bias already, unless the section is read-only.
    let address = |tag| value(tag).map(|at| if at < object.bias { at + object.bias } else { at });
    let (strings, symbols) = (address(STRINGS)?, address(SYMBOLS)? as *const Elf64_Sym);
    for (start, bytes) in RELOCATIONS.iter().filter_map(|[at, size]| address(*at).zip(value(*size)))
    {
        // SAFETY: the loader has used these tables in the same way.
        let is_wanted = |relocation: &&Elf64_Rela| unsafe {
            let name = (*symbols.add((relocation.r_info >> 32) as usize)).st_name as usize;
            CStr::from_ptr((strings + name) as *const c_char) == function
        };
        // SAFETY: the same.
        let table: &[Elf64_Rela] =
            unsafe { std::slice::from_raw_parts(start as _, bytes / size_of::<Elf64_Rela>()) };
        for relocation in table.iter().filter(is_wanted) {
            // SAFETY: the relocation's word holds the function's address.
            unsafe { overwrite(object, object.bias + relocation.r_offset as usize, target) };
        }
    }
    Some(())
}

/// # Safety
/// `address` must be that of a word that the loader has relocated in `object`.
unsafe fn overwrite(object: &Object, address: usize, value: usize) {
    let page_of = |address: usize| address - address % rustix::param::page_size();
    let is_protected = (page_of(object.relro.start)..page_of(object.relro.end)).contains(&address);
    // SAFETY: the page holds only data, and ends up with the protection that it had.
    let protect = |how| unsafe { libc::mprotect(page_of(address) as *mut c_void, 1, how) } == 0;
    if !is_protected || protect(libc::PROT_READ | libc::PROT_WRITE) {
        // SAFETY: the word is aligned and now writable. Another thread sees one address or the other.
        unsafe { AtomicUsize::from_ptr(address as *mut usize) }.store(value, Relaxed);
        is_protected.then(|| protect(libc::PROT_READ));
    }
}
