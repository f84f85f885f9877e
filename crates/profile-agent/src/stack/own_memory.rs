//! Reads this process's memory at the speed of a pointer, without crashing on a wrong one.

use gpuwhy_stacks::{Memory, read_process};

const PAGE_BITS: u32 = 12;
const SLOTS: usize = 1021;

/// The kernel does the first read of each page, and so checks the address. Only for what the calling
/// thread itself keeps alive, since another thread could unmap anything else meanwhile.
pub(super) struct OwnMemory {
    /// The numbers of pages that could be read since the last report. Page 0 never can.
    readable: [u64; SLOTS],
}

impl OwnMemory {
    pub(super) const fn new() -> Self {
        Self { readable: [0; SLOTS] }
    }

    pub(super) fn forget(&mut self) {
        self.readable.fill(0);
    }

    #[cold]
    fn read_checked(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        read_process(std::process::id(), address, into).ok()?;
        let page = address >> PAGE_BITS;
        if !into.is_empty() {
            self.readable[page as usize % SLOTS] = page;
        }
        Some(())
    }
}

impl Memory for OwnMemory {
    #[inline(always)]
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        let page = address >> PAGE_BITS;
        let is_on_one_page = address.checked_add(into.len() as u64)? <= (page + 1) << PAGE_BITS;
        if page == 0 || !is_on_one_page || self.readable[page as usize % SLOTS] != page {
            return self.read_checked(address, into);
        }
        // SAFETY: the kernel has just read this page, and the calling thread keeps it mapped.
        unsafe { std::ptr::copy(address as *const u8, into.as_mut_ptr(), into.len()) };
        Some(())
    }
}
