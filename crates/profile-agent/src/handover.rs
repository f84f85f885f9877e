//! Hands CUPTI over to a profiler that the job starts later.
//!
//! CUPTI serves one client, and does not tell it of a second, which is refused or has its buffers
//! mixed with ours. So the functions with which a profiler begins are made to stop our tracing
//! first: in CUPTI's symbol table for whoever looks them up later, and in the linkage tables of
//! whoever already has.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use libc::{Elf64_Rela, Elf64_Sym, dl_phdr_info};

use crate::cupti::{Library, Status};
use crate::maps::{self, Mapping};
use crate::{catch_panics, session};

/// None of the functions takes more than four arguments, and all are integers or pointers.
type Function = unsafe extern "C" fn(usize, usize, usize, usize) -> Status;

const HOOKS: [(&CStr, Function); 10] = [
    (c"cuptiSubscribe", hand_over::<0>),
    (c"cuptiSubscribe_v2", hand_over::<1>),
    (c"cuptiActivityRegisterCallbacks", hand_over::<2>),
    (c"cuptiActivityRegisterCallbacks_v2", hand_over::<3>),
    (c"cuptiActivityRegisterTimestampCallback", hand_over::<4>),
    (c"cuptiActivitySetAttribute", hand_over::<5>),
    (c"cuptiActivityEnable", hand_over::<6>),
    (c"cuptiSetThreadIdType", hand_over::<7>),
    (c"cuptiProfilerInitialize", hand_over::<8>),
    (c"cuptiFinalize", hand_over::<9>),
];

static ORIGINALS: [AtomicUsize; HOOKS.len()] = [const { AtomicUsize::new(0) }; HOOKS.len()];

/// # Safety
/// As for the function of CUPTI whose place it takes.
unsafe extern "C" fn hand_over<const N: usize>(a: usize, b: usize, c: usize, d: usize) -> Status {
    catch_panics(session::hand_over);
    // SAFETY: the address was stored before anything led here, and spare arguments are ignored.
    unsafe { std::mem::transmute::<usize, Function>(ORIGINALS[N].load(SeqCst))(a, b, c, d) }
}

struct Patcher {
    mappings: Vec<Mapping>,
    cupti_base: usize,
    has_failed: bool,
}

/// `None` if one of the functions could not be redirected. Redirecting only some does no harm.
pub(crate) fn install(cupti: Library) -> Option<()> {
    const WANT_SYMBOL: c_int = 1;
    let mut patcher = Patcher { mappings: maps::current(), cupti_base: 0, has_failed: false };
    for ((name, hook), original) in HOOKS.into_iter().zip(&ORIGINALS) {
        let Some(address) = cupti.address(name) else { continue };
        original.store(address.expose_provenance(), SeqCst);
        // SAFETY: dladdr1 fills both results, the second with the symbol's entry in its table. The
        // loader adds the library's base to that entry's value, so the value is made relative.
        unsafe {
            let (mut place, mut symbol) = (std::mem::zeroed(), std::ptr::null_mut());
            libc::dladdr1(address, &mut place, &mut symbol, WANT_SYMBOL);
            // No reference to the entry is made, since it is about to be written.
            let symbol = std::ptr::NonNull::new(symbol.cast::<Elf64_Sym>())?.as_ptr();
            if CStr::from_ptr(place.dli_sname) != name {
                return None;
            }
            patcher.cupti_base = address.addr().wrapping_sub((*symbol).st_value as usize);
            let value = (hook as usize).wrapping_sub(patcher.cupti_base);
            patcher.write((&raw mut (*symbol).st_value).expose_provenance(), value)?;
        }
    }
    // SAFETY: the callback is given the patcher, which outlives the walk.
    unsafe { libc::dl_iterate_phdr(Some(patch_object), (&raw mut patcher).cast()) };
    (!patcher.has_failed).then_some(())
}

/// # Safety
/// Only for `dl_iterate_phdr`, with a patcher as its data.
unsafe extern "C" fn patch_object(object: *mut dl_phdr_info, _: usize, data: *mut c_void) -> c_int {
    // SAFETY: the loader describes a loaded object, and `data` is the patcher of `install`.
    let (object, patcher) = unsafe { (&*object, &mut *data.cast::<Patcher>()) };
    let base = object.dlpi_addr as usize;
    let originals = ORIGINALS.each_ref().map(|original| original.load(SeqCst));
    // SAFETY: the loader holds its lock during the walk, so the object stays loaded.
    let tables = unsafe { relocations(object) };
    for relocation in tables.into_iter().flatten().filter(|entry| holds_address(entry)) {
        let slot = base.wrapping_add(relocation.r_offset as usize);
        // SAFETY: the loader has written an address there.
        let bound = unsafe { (slot as *const usize).read_unaligned() };
        let hook = originals.iter().position(|original| bound != 0 && *original == bound);
        if let Some(hook) = hook.filter(|_| base != patcher.cupti_base) {
            // SAFETY: the hook behaves as the function that the slot held.
            let written = unsafe { patcher.write(slot, HOOKS[hook].1 as usize) };
            patcher.has_failed |= written.is_none();
        }
    }
    0
}

/// The absolute, GLOB_DAT and JUMP_SLOT relocations.
fn holds_address(relocation: &Elf64_Rela) -> bool {
    let kinds = if cfg!(target_arch = "aarch64") { [257, 1025, 1026] } else { [1, 6, 7] };
    kinds.contains(&(relocation.r_info as u32))
}

/// The object's two tables of relocations, without the many that name no symbol.
///
/// # Safety
/// The object must be loaded.
unsafe fn relocations(object: &dl_phdr_info) -> [&[Elf64_Rela]; 2] {
    const PLT: (u64, u64) = (23, 2);
    const GENERAL: (u64, u64) = (7, 8);
    const RELATIVE_COUNT: u64 = 0x6fff_fff9;
    let base = object.dlpi_addr;
    // SAFETY: the program headers, the dynamic section and the tables that it names are all mapped.
    unsafe {
        let headers = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
        let Some(dynamic) = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC) else {
            return [&[], &[]];
        };
        let start = base.wrapping_add(dynamic.p_vaddr) as *const [u64; 2];
        let entries = std::slice::from_raw_parts(start, dynamic.p_memsz as usize / 16);
        let value = |wanted: u64| {
            let entries = entries.iter().take_while(|[tag, _]| *tag != 0);
            entries.into_iter().find(|[tag, _]| *tag == wanted).map(|[_, value]| *value)
        };
        let table = |(address, size): (u64, u64), skip: u64| {
            // The loader makes these addresses absolute, unless the section is read-only.
            let address = value(address)
                .filter(|at| *at != 0)
                .map(|at| if at < base { at + base } else { at })?;
            let count = value(size)? as usize / size_of::<Elf64_Rela>();
            std::slice::from_raw_parts(address as *const Elf64_Rela, count).get(skip as usize..)
        };
        [table(PLT, 0), table(GENERAL, value(RELATIVE_COUNT).unwrap_or(0))]
            .map(Option::unwrap_or_default)
    }
}

impl Patcher {
    /// # Safety
    /// The new value must be valid for all code that reads the word.
    unsafe fn write(&self, address: usize, value: usize) -> Option<()> {
        let mapping = self.mappings.iter().find(|mapping| mapping.addresses.contains(&address));
        let protection = mapping.filter(|_| address.is_multiple_of(8))?.protection;
        // SAFETY: the word is aligned, and its page is writable for just as long as is needed.
        unsafe {
            let page_bytes = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let page = (address - address % page_bytes) as *mut c_void;
            if libc::mprotect(page, page_bytes, protection | libc::PROT_WRITE) != 0 {
                return None;
            }
            AtomicUsize::from_ptr(address as *mut usize).store(value, SeqCst);
            libc::mprotect(page, page_bytes, protection);
        }
        Some(())
    }
}
