//! Reads of a process's memory that fail cleanly.

use std::collections::BTreeMap;

const PAGE_BYTES: u64 = 4096;

pub trait Memory {
    /// Fills all of `into`, or returns `None`.
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()>;

    fn array<const N: usize>(&mut self, address: u64, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address.checked_add(offset)?, &mut bytes).map(|()| bytes)
    }

    fn word(&mut self, address: u64, offset: u64) -> Option<u64> {
        self.array(address, offset).map(u64::from_ne_bytes)
    }

    fn int(&mut self, address: u64, offset: u64) -> Option<i32> {
        self.array(address, offset).map(i32::from_ne_bytes)
    }
}

/// The process goes on running, and does not notice.
#[allow(unsafe_code, reason = "rustix has no process_vm_readv")]
pub fn read_process(pid: u32, address: u64, into: &mut [u8]) -> std::io::Result<()> {
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: into.len() };
    // SAFETY: the kernel writes only to `into`, and checks the other address itself.
    match unsafe { libc::process_vm_readv(pid as i32, &local, 1, &remote, 1, 0) } {
        ..0 => Err(std::io::Error::last_os_error()),
        length if length as usize == into.len() => Ok(()),
        _ => Err(std::io::ErrorKind::UnexpectedEof.into()),
    }
}

/// A running process's memory, of which each page is copied once. That takes far fewer system calls
/// than a read for each field, and keeps the frames on one page consistent with each other.
pub struct Snapshot {
    pid: u32,
    pages: BTreeMap<u64, Vec<u8>>,
}

impl Snapshot {
    pub fn of(pid: u32) -> Self {
        Self { pid, pages: BTreeMap::new() }
    }
}

impl Memory for Snapshot {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        let (start, offset) = (address & !(PAGE_BYTES - 1), (address % PAGE_BYTES) as usize);
        if offset + into.len() > PAGE_BYTES as usize {
            return read_process(self.pid, address, into).ok();
        }
        if !self.pages.contains_key(&start) {
            let mut page = vec![0; PAGE_BYTES as usize];
            read_process(self.pid, start, &mut page).ok()?;
            self.pages.insert(start, page);
        }
        into.copy_from_slice(&self.pages[&start][offset..offset + into.len()]);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_address_is_an_error() {
        let words = vec![7_u64; 2048];
        let mut memory = Snapshot::of(std::process::id());
        let mut all = vec![0; 8 * words.len()];
        assert_eq!(memory.word(words.as_ptr() as u64, 8), Some(7));
        assert_eq!(memory.read(words.as_ptr() as u64, &mut all), Some(()));
        for address in [0, 8, u64::MAX - 3, 1 << 63] {
            assert_eq!(memory.word(address, 8), None);
        }
    }
}
