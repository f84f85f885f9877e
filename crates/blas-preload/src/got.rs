//! Redirects one loaded file's calls of a function, by its entry in the global offset table (GOT).
//! Unlike an exported symbol, that leaves every other file and process alone.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Release;

use gpuwhy_blas_core::loader::Object;
use libc::{Elf64_Rela, Elf64_Sym};

/// The tags of the dynamic section: the PLT's relocations and the others, each with their size.
const RELOCATIONS: [[usize; 2]; 2] = [[23, 2], [7, 8]];
const STRINGS: usize = 5;
const SYMBOLS: usize = 6;

pub(crate) fn imports(object: &Object, function: &CStr) -> bool {
    !entries(object, function).is_empty()
}

/// # Safety
/// `target` must be able to stand in for the function.
pub(crate) unsafe fn redirect(object: &Object, function: &CStr, target: usize) {
    for entry in entries(object, function) {
        // SAFETY: the entry holds the function's address.
        unsafe { overwrite(object, entry, target) };
    }
}

/// The addresses of the words that hold the function's address. The object is R or a Python
/// extension, which are never unloaded.
fn entries(object: &Object, function: &CStr) -> Vec<usize> {
    /// # Safety
    /// The bytes must be a loaded table of such rows.
    unsafe fn table<'a, Row>(start: usize, bytes: usize) -> &'a [Row] {
        if bytes == 0 {
            return &[];
        }
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(start as _, bytes / size_of::<Row>()) }
    }
    // SAFETY: the section consists of pairs of a tag and a value.
    let tags: &[[usize; 2]] =
        unsafe { table(object.dynamic_section.start, object.dynamic_section.len()) };
    let value = |tag| tags.iter().find(|entry| entry[0] == tag).map(|entry| entry[1]);
    // glibc has added the bias already, unless the section is read-only.
    let address = |tag| value(tag).map(|at| if at < object.bias { at + object.bias } else { at });
    let Some((strings, symbols)) = address(STRINGS).zip(address(SYMBOLS)) else {
        return Vec::new();
    };
    // SAFETY: the loader has used these tables in the same way.
    let is_wanted = |relocation: &&Elf64_Rela| unsafe {
        let symbol = &*(symbols as *const Elf64_Sym).add((relocation.r_info >> 32) as usize);
        symbol.st_name != 0
            && CStr::from_ptr((strings + symbol.st_name as usize) as *const c_char) == function
    };
    let places = RELOCATIONS.iter().filter_map(|[start, bytes]| address(*start).zip(value(*bytes)));
    // SAFETY: the same.
    let relocations = places.flat_map(|(start, bytes)| unsafe { table(start, bytes) });
    relocations
        .filter(is_wanted)
        .map(|relocation| object.bias + relocation.r_offset as usize)
        .collect()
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
        unsafe { AtomicUsize::from_ptr(address as *mut usize) }.store(value, Release);
        is_protected.then(|| protect(libc::PROT_READ));
    }
}
