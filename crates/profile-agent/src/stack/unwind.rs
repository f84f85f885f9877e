//! Unwinds the calling thread's stack. The C++ runtime's unwinder will not do: it reads through any
//! return address, and so crashes on a coroutine's stack. Here the kernel does each read of the stack.

use std::ffi::{c_int, c_void};

use framehop::{
    CacheNative, ExplicitModuleSectionInfo, FrameAddress, MayAllocateDuringUnwind, Module,
    Unwinder, UnwinderNative,
};
use gpuwhy_stacks::native::Registers;
use gpuwhy_stacks::{Memory, Snapshot};

const MAX_FRAMES: usize = 128;
/// ARM signs a return address in the bits above these.
const ADDRESS_BITS: u64 = (1 << 48) - 1;
/// How `.eh_frame_hdr` starts if it points to `.eh_frame` by a 32-bit offset, as linkers write it.
const USUAL_HEADER: [u8; 2] = [1, 0x1b];

pub(super) struct RawFrame {
    pub return_address: u64,
    /// The place on the stack where that lay, and the word that was there.
    pub slot: Option<(u64, u64)>,
}

/// A loaded file with code on this thread's stack, which therefore stays loaded meanwhile.
fn module_at(address: u64) -> Option<Module<&'static [u8]>> {
    type Search = (u64, Option<Module<&'static [u8]>>);
    unsafe extern "C" fn visit(
        file: *mut libc::dl_phdr_info,
        _: usize,
        search: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a file's description, and the search below.
        let (file, (address, found)) = unsafe { (&*file, &mut *search.cast::<Search>()) };
        *found = module(file, *address);
        c_int::from(found.is_some())
    }
    let mut search: Search = (address, None);
    // SAFETY: the search outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1
}

fn module(file: &libc::dl_phdr_info, address: u64) -> Option<Module<&'static [u8]>> {
    // SAFETY: the loader gives that many headers.
    let headers = unsafe { std::slice::from_raw_parts(file.dlpi_phdr, file.dlpi_phnum.into()) };
    let segment = |kind: u32, holding: Option<u64>| {
        let readable =
            headers.iter().filter(|one| one.p_type == kind && one.p_flags & libc::PF_R != 0);
        let mut ranges = readable.map(|one| {
            let start = file.dlpi_addr.wrapping_add(one.p_vaddr);
            start..start.wrapping_add(one.p_memsz)
        });
        ranges.find(|range| holding.is_none_or(|address| range.contains(&address)))
    };
    // A section's length is not in memory, so it is taken to last until its segment ends.
    let from = |start: u64| {
        let end = segment(libc::PT_LOAD, Some(start))?.end;
        // SAFETY: it lies in a segment that the loader has mapped for reading.
        Some((start..end, unsafe {
            std::slice::from_raw_parts(start as *const u8, (end - start) as usize)
        }))
    };
    let code = segment(libc::PT_LOAD, Some(address))?;
    let (index_range, index) = from(segment(libc::PT_GNU_EH_FRAME, None)?.start)?;
    let offset = index.strip_prefix(&USUAL_HEADER)?.get(2..)?.first_chunk()?;
    let (table_range, table) =
        from((index_range.start + 4).checked_add_signed(i32::from_ne_bytes(*offset).into())?)?;
    let sections = ExplicitModuleSectionInfo {
        base_svma: code.start,
        eh_frame_svma: Some(table_range),
        eh_frame: Some(table),
        eh_frame_hdr_svma: Some(index_range),
        eh_frame_hdr: Some(index),
        ..ExplicitModuleSectionInfo::default()
    };
    Some(Module::new(String::new(), code.clone(), code.start, sections))
}

/// The callers of this function, the innermost first, as far as they are in files with unwind tables.
#[inline(never)]
pub(super) fn callers() -> Vec<RawFrame> {
    let registers = Registers::current();
    let (mut state, mut memory) = (registers.for_unwinding(), Snapshot::of(std::process::id()));
    let (mut cache, mut frames) = (CacheNative::<MayAllocateDuringUnwind>::new(), Vec::new());
    let mut next = Some(FrameAddress::from_instruction_pointer(registers.instruction));
    while let Some(address) = next.filter(|_| frames.len() < MAX_FRAMES)
        && let Some(module) = module_at(address.address_for_lookup())
    {
        let (mut unwinder, mut read) = (UnwinderNative::new(), Vec::new());
        unwinder.add_module(module);
        let mut read_stack =
            |slot| memory.word(slot, 0).inspect(|word| read.push((slot, *word))).ok_or(());
        let Ok(Some(found)) =
            unwinder.unwind_frame(address, &mut state, &mut cache, &mut read_stack)
        else {
            break;
        };
        let slot = read.into_iter().find(|(_, word)| *word == found);
        frames.push(RawFrame { return_address: found & ADDRESS_BITS, slot });
        next = FrameAddress::from_return_address(found & ADDRESS_BITS);
    }
    frames
}
