//! Builds small files in the formats that nvcc writes, so that tests need no CUDA toolkit. The
//! headers follow docs/fat-binaries.md; the code in them cannot run.
#![allow(dead_code, reason = "the tests of several crates include this file")]

pub const MAGIC: [u8; 4] = [0x50, 0xed, 0x55, 0xba];
pub const PTX: u16 = 1;
pub const CUBIN: u16 = 2;

pub fn put(bytes: &mut [u8], at: usize, field: &[u8]) {
    bytes[at..at + field.len()].copy_from_slice(field);
}

/// A 64-bit x86-64 shared library with these sections, and no program headers.
pub fn elf(sections: &[(&str, &[u8])]) -> Vec<u8> {
    let names: String = sections.iter().map(|(name, _)| format!("{name}\0")).collect();
    let names = format!("\0{names}.shstrtab\0");
    let (mut file, mut table, mut name_at) = (vec![0; 64], vec![0; 64], 1);
    for (name, contents) in sections.iter().chain([&(".shstrtab", names.as_bytes())]) {
        let mut header = [0; 64];
        put(&mut header, 0, &(name_at as u32).to_le_bytes());
        header[4] = if *name == ".shstrtab" { 3 } else { 1 };
        put(&mut header, 24, &file.len().to_le_bytes());
        put(&mut header, 32, &contents.len().to_le_bytes());
        table.extend(header);
        name_at += name.len() + 1;
        file.extend(*contents);
        file.resize(file.len().next_multiple_of(8), 0);
    }
    let (table_at, count) = (file.len(), sections.len() as u8 + 2);
    put(&mut file, 0, b"\x7fELF\x02\x01\x01");
    put(&mut file, 16, &[3, 0, 62, 0, 1]);
    put(&mut file, 40, &table_at.to_le_bytes());
    put(&mut file, 58, &[64, 0, count, 0, count - 1]);
    [file, table].concat()
}

/// A cubin from CUDA 13.0. With an empty `kernel`, it has none.
pub fn cubin(arch: u8, kernel: &str) -> Vec<u8> {
    let section = if kernel.is_empty() { ".data".to_owned() } else { format!(".text.{kernel}") };
    let note = b"Cuda compilation tools, release 13.0, V13.0.88";
    let mut file = elf(&[(&section, &[1; 600]), (".note.nv.tkinfo", note), (".nv.compat", b"abc")]);
    put(&mut file, 7, &[0x41, 8]);
    file[18] = 190;
    file[49] = arch;
    file
}

/// PTX from CUDA 13.0, padded with spaces to `bytes`.
pub fn ptx(arch: u8, kernel: &str, bytes: usize) -> Vec<u8> {
    let text = format!(".version 9.0\n.target sm_{arch}\n.visible .entry {kernel}() {{ ret; }}\n");
    format!("{text:bytes$}").into()
}

/// An uncompressed entry. At least one NUL follows the payload.
pub fn entry(kind: u16, arch: u8, payload: &[u8]) -> Vec<u8> {
    let padded_bytes = (payload.len() + 1).next_multiple_of(8);
    let mut entry = vec![0; 64 + padded_bytes];
    put(&mut entry, 0, &kind.to_le_bytes());
    put(&mut entry, 2, &[1, 1, 64]);
    put(&mut entry, 8, &padded_bytes.to_le_bytes());
    put(&mut entry, 26, &[if kind == PTX { 9 } else { 1 }, 0, arch]);
    entry[40] = 0x11;
    put(&mut entry, 64, payload);
    entry
}

pub fn container(entries: &[Vec<u8>]) -> Vec<u8> {
    let entries = entries.concat();
    [&MAGIC[..], &[1, 0, 16, 0], &entries.len().to_le_bytes(), &entries].concat()
}

/// A container for one kernel, with a cubin and with PTX for each of the architectures given.
pub fn fatbin(cubin_archs: &[u8], ptx_archs: &[u8]) -> Vec<u8> {
    let cubins = cubin_archs.iter().map(|&arch| entry(CUBIN, arch, &cubin(arch, "answer")));
    let ptx = ptx_archs.iter().map(|&arch| entry(PTX, arch, &ptx(arch, "answer", 300)));
    container(&cubins.chain(ptx).collect::<Vec<_>>())
}

/// [`fatbin`] inside a shared library.
pub fn shared_library(cubin_archs: &[u8], ptx_archs: &[u8]) -> Vec<u8> {
    elf(&[(".text", &[0x90; 2000]), (".nv_fatbin", &fatbin(cubin_archs, ptx_archs))])
}

/// A Windows library with `code` in its `.nv_fatb` section, and padding that is not zeros.
pub fn dll(code: &[u8]) -> Vec<u8> {
    let mut file = vec![0; 512];
    put(&mut file, 0, b"MZ");
    put(&mut file, 0x3c, &[64]);
    put(&mut file, 64, b"PE\0\0\x64\x86\x01");
    put(&mut file, 88, b".nv_fatb");
    put(&mut file, 96, &(code.len() as u32).to_le_bytes());
    put(&mut file, 104, &(code.len() as u32 + 64).to_le_bytes());
    put(&mut file, 108, &512u32.to_le_bytes());
    [&file, code, &[0xcc; 64]].concat()
}

pub fn static_library(members: &[Vec<u8>]) -> Vec<u8> {
    let mut archive = b"!<arch>\n".to_vec();
    for member in members {
        archive.extend(format!("{:48}{:<10}`\n", "member.o/", member.len()).bytes());
        archive.extend(member);
        archive.resize(archive.len().next_multiple_of(2), b'\n');
    }
    archive
}

/// A copy with `patch` written at `offset` from the start of the first container.
pub fn patched(bytes: &[u8], offset: usize, patch: &[u8]) -> Vec<u8> {
    let start = bytes.windows(4).position(|window| window == MAGIC).unwrap() + offset;
    [&bytes[..start], patch, &bytes[start + patch.len()..]].concat()
}

/// Damaged files, each with the structure that its error must name.
pub fn damaged_files() -> [(Vec<u8>, &'static str); 8] {
    let (library, fatbin) = (shared_library(&[80], &[]), fatbin(&[80], &[80]));
    [
        (library[..library.len() / 2].to_vec(), "section header table"),
        (library[..30].to_vec(), "ELF header"),
        (patched(&library, 8, &[0xff; 8]), "fat binary header"),
        (patched(&library, 24, &[0xff; 8]), "fat binary entry"),
        (fatbin[..fatbin.len() - 9].to_vec(), "fat binary"),
        (dll(&fatbin)[..900].to_vec(), "fat binary section"),
        (static_library(&[library])[..3000].to_vec(), "archive member"),
        (cubin(80, "answer")[..900].to_vec(), "cubin"),
    ]
}
