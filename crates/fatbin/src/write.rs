//! Writes container headers and cubin entries, byte for byte as NVIDIA's `fatbinary` does.

use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader};

use crate::code;
pub use crate::container::CONTAINER_HEADER_BYTES;
use crate::container::{DEBUG_FLAG, ENTRY_HEADER_BYTES, MAGIC, SUFFIX_FLAGS};

const CUBIN_KIND: u16 = 2;
const HEADER_VERSION: u16 = 0x0101;
const LINUX_64_BIT_FLAGS: u64 = 0x11;
/// From sm_100, the entry's header holds a copy of the cubin's `.nv.compat` section.
const FIRST_ARCH_WITH_COMPAT: u32 = 100;
const COMPAT_FLAG: u64 = 0x100_0000;

pub fn container_header(entries_bytes: u64) -> Vec<u8> {
    [MAGIC, entries_bytes.to_le_bytes()].concat()
}

pub fn container(entries: &[u8]) -> Vec<u8> {
    [&container_header(entries.len() as u64), entries].concat()
}

/// An uncompressed entry, which every driver can read, if `cubin` is a complete cubin for `arch`.
pub fn cubin_entry(
    cubin: &[u8],
    arch: u32,
    suffix: Option<char>,
    is_debug: bool,
) -> Option<Vec<u8>> {
    code::cubin_header(cubin).filter(|header| header.arch == arch)?;
    // Both header tables come last in a cubin, so parsing them detects truncation.
    let elf = FileHeader64::<LE>::parse(cubin).ok()?;
    elf.program_headers(LE, cubin).ok()?;
    let compat = elf.sections(LE, cubin).ok()?.section_by_name(LE, b".nv.compat");
    let has_compat = arch >= FIRST_ARCH_WITH_COMPAT;
    let mut flags = LINUX_64_BIT_FLAGS | if is_debug { DEBUG_FLAG } else { 0 };
    flags |= SUFFIX_FLAGS.iter().find(|(_, name)| Some(*name) == suffix).map_or(0, |(bit, _)| *bit);
    flags |= if has_compat { COMPAT_FLAG } else { 0 };

    let mut entry = vec![0; ENTRY_HEADER_BYTES as usize];
    if let Some((_, section)) = compat.filter(|_| has_compat) {
        let compat = section.data(LE, cubin).ok()?;
        put(&mut entry, 20, &(ENTRY_HEADER_BYTES as u32).to_le_bytes());
        entry.extend((ENTRY_HEADER_BYTES as u32 + 8).to_le_bytes());
        entry.extend((compat.len() as u32).to_le_bytes());
        // In every CUDA release, the copy starts one byte after its recorded offset.
        entry.push(0);
        entry.extend(compat);
        entry.resize(entry.len().next_multiple_of(8), 0);
    }
    let (header_bytes, payload_bytes) = (entry.len(), cubin.len().next_multiple_of(8));
    put(&mut entry, 0, &CUBIN_KIND.to_le_bytes());
    put(&mut entry, 2, &HEADER_VERSION.to_le_bytes());
    put(&mut entry, 4, &(header_bytes as u32).to_le_bytes());
    put(&mut entry, 8, &(payload_bytes as u64).to_le_bytes());
    // The minor version is the cubin's ABI version, and the major version is 1.
    put(&mut entry, 24, &[elf.e_ident.abi_version, 0, 1, 0]);
    put(&mut entry, 28, &arch.to_le_bytes());
    put(&mut entry, 40, &flags.to_le_bytes());
    entry.extend(cubin);
    entry.resize(header_bytes + payload_bytes, 0);
    Some(entry)
}

fn put(bytes: &mut [u8], at: usize, field: &[u8]) {
    bytes[at..at + field.len()].copy_from_slice(field);
}
