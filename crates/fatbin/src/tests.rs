//! Tests on files from tests/mocks. tests/cli checks the same formats on nvcc's real output.

#[path = "../../../tests/mocks/gpu_code.rs"]
mod gpu_code;
#[path = "../../../tests/mocks/mutation.rs"]
mod mutation;

use std::cell::RefCell;
use std::io::Write;

use proptest::prelude::*;

use super::*;
use gpu_code::*;
use mutation::Mutation;

fn list_file(bytes: &[u8], everywhere: bool) -> Result<Listing> {
    let (mut file, length) = (tempfile::tempfile().unwrap(), bytes.len() as u64);
    file.write_all(bytes).unwrap();
    list(&mut FileInput::new(&file, 0..length), length, everywhere, None)
}

fn list_stream(bytes: &[u8]) -> Result<Listing> {
    list(&mut StreamInput::new(bytes), u64::MAX, true, None)
}

/// Lists a file in both ways, which must agree, and describes each container in a few words.
fn describe(bytes: &[u8]) -> Vec<String> {
    let listing = list_file(bytes, true).unwrap();
    let sorted = |listing: Listing| {
        let mut containers = listing.containers;
        containers.sort_by_key(|container| container.span.start);
        (containers, listing.toolkit)
    };
    let (containers, toolkit) = sorted(listing);
    assert_eq!((containers.clone(), toolkit), sorted(list_stream(bytes).unwrap()));
    let describe = |container: &Container| {
        let entry = |entry: &Entry| format!(" {:?}{}", entry.kind, entry.arch);
        format!("{:?}{}", container.place, String::from_iter(container.entries.iter().map(entry)))
    };
    containers.iter().map(describe).collect()
}

fn compressed(kind: u16, flag: u16, payload: &[u8], uncompressed_bytes: usize) -> Vec<u8> {
    let mut entry = entry(kind, 80, payload);
    put(&mut entry, 16, &(payload.len() as u32).to_le_bytes());
    put(&mut entry, 40, &(0x11 | flag).to_le_bytes());
    put(&mut entry, 56, &uncompressed_bytes.to_le_bytes());
    entry
}

/// A container with one group, which holds a cubin and PTX for sm_80.
fn group() -> Vec<u8> {
    let members = [entry(CUBIN, 80, &cubin(80, "answer")), entry(PTX, 80, &ptx(80, "answer", 0))];
    let (mut table, mut code) = (vec![2, 0, 0, 0, 8 + 2 * 64, 0, 0, 0], Vec::new());
    for mut member in members {
        put(&mut member, 4, &(code.len() as u32).to_le_bytes());
        table.extend(member.drain(..64));
        code.extend(member);
    }
    let mut group = compressed(0x100, 0x8000, &zstd::bulk::compress(&code, 1).unwrap(), code.len());
    (group[4], group[20]) = (64 + table.len() as u8, 64);
    group.splice(64..64, table);
    container(&[group])
}

#[derive(Default)]
struct LastStored(RefCell<Vec<u8>>);

impl PtxSink for LastStored {
    fn wants(&self, _: &[Entry]) -> bool {
        true
    }

    fn store(&self, code: &[u8]) -> io::Result<Range<u64>> {
        self.0.replace(code.to_vec());
        Ok(0..code.len() as u64)
    }
}

fn extract_ptx(bytes: &[u8]) -> Result<Ptx, &'static str> {
    let sink = LastStored::default();
    let listing = list(&mut StreamInput::new(bytes), u64::MAX, true, Some(&sink)).unwrap();
    read_ptx(&sink.0.take(), listing.containers[0].entries.last().unwrap())
}

#[test]
fn each_kind_of_file_is_identified_and_listed() {
    let (code, library) = (fatbin(&[80], &[80]), shared_library(&[80], &[80]));
    let both = "Loadable Cubin80 Ptx80";
    let commented = [&b"// a comment\n/* another */\n"[..], &ptx(75, "answer", 0)].concat();
    for (bytes, kind, expected) in [
        (static_library(&[library.clone(), b"odd".to_vec()]), FileKind::Archive, both),
        (library, FileKind::Loadable, both),
        (dll(&code), FileKind::Loadable, both),
        (code, FileKind::FatBinary, both),
        (group(), FileKind::FatBinary, both),
        (cubin(90, "answer"), FileKind::Cubin, "Loadable Cubin90"),
        (commented, FileKind::Ptx, "Loadable Ptx75"),
    ] {
        assert_eq!((identify(&bytes), describe(&bytes)), (Some(kind), vec![expected.to_owned()]));
    }
    for other in [&b""[..], b"#!/bin/sh", b"MZ", b"// .version 9.0", b"!<arch>\ndebian-binary"] {
        assert_eq!(identify(other), None);
    }
}

#[test]
fn the_section_decides_the_place() {
    let [a, b, c, d] = [75, 80, 86, 90].map(|arch| fatbin(&[], &[arch]));
    let library = elf(&[
        (".nv_fatbin", &a),
        ("__nv_relfatbin", &b),
        (".gpuwhy.unbaked", &c),
        (".rodata", &[d, cubin(120, "answer")].concat()),
    ]);
    let all = ["Loadable Ptx75", "Relocatable Ptx80", "Elsewhere Ptx90", "Elsewhere Cubin120"];
    assert_eq!(describe(&library), all);
    let quick = list_file(&library, false).unwrap();
    assert_eq!((quick.containers.len(), quick.searched_everywhere), (2, false));
    assert_eq!(describe(&elf(&[("__nv_relfatbin", &b)])), ["Loadable Ptx80"]);
}

#[test]
fn a_container_is_empty_only_if_no_entry_has_kernels() {
    let is_empty = |kernels: [&str; 2]| {
        let entries = kernels.map(|kernel| entry(CUBIN, 80, &cubin(80, kernel)));
        let listing = list_stream(&container(&entries)).unwrap();
        assert_eq!(listing.toolkit, Some((13, 0)));
        listing.containers[0].is_empty
    };
    assert_eq!([["", ""], ["", "answer"], ["answer", ""]].map(is_empty), [true, false, false]);
}

#[test]
fn ptx_is_extracted_however_it_is_stored() {
    let text = ptx(80, "answer", 0);
    let (lz4, zstd) = (lz4_flex::block::compress(&text), zstd::bulk::compress(&text, 1).unwrap());
    let stored = |flag, payload| container(&[compressed(PTX, flag, payload, text.len())]);
    for bytes in [&text, &stored(0, &text), &stored(0x2000, &lz4), &stored(0x8000, &zstd), &group()]
    {
        assert_eq!(extract_ptx(bytes).unwrap().text, text);
    }
    assert!(extract_ptx(&stored(0x1000, &text)).err().unwrap().contains("obfuscated"));
    assert!(list_stream(&stored(0x8000, &text)).unwrap_err().to_string().contains("damaged"));
}

#[test]
fn a_written_entry_is_read_back_and_a_wrong_cubin_is_refused() {
    for (arch, suffix, header_bytes) in [(80, None, 64), (90, Some('a'), 64), (100, Some('f'), 80)]
    {
        let cubin = cubin(arch, "answer");
        let written = write::cubin_entry(&cubin, arch.into(), suffix, false).unwrap();
        assert!(written[header_bytes..].starts_with(&cubin));
        let entry = list_stream(&write::container(&written)).unwrap().containers[0].entries[0];
        assert_eq!((entry.kind, entry.arch, entry.suffix), (Kind::Cubin, arch.into(), suffix));
        assert_eq!(write::cubin_entry(&cubin, 75, None, false), None);
        assert_eq!(write::cubin_entry(&cubin[..cubin.len() - 1], arch.into(), suffix, false), None);
    }
}

#[test]
fn an_error_names_the_damaged_structure_or_the_limit() {
    let oversized = container(&[compressed(PTX, 0x8000, b"", 3 << 30)]);
    let limits = [(oversized, "2 GiB"), (container(&[]).repeat(500_001), "500,000")];
    for (bytes, expected) in damaged_files().into_iter().chain(limits) {
        let error = list_file(&bytes, true).unwrap_err().to_string();
        assert!(error.contains(expected), "{expected}: {error}");
    }
}

#[test]
fn a_mutated_binary_is_refused_or_lists_no_more_than_it_can_hold() {
    let (code, library) = (fatbin(&[80], &[80]), shared_library(&[80], &[80]));
    let archive = static_library(std::slice::from_ref(&library));
    let samples = [dll(&code), code, group(), library, archive, cubin(80, "k"), ptx(80, "k", 0)];
    let cases = (0..samples.len(), Mutation::strategy(0.1));
    proptest!(ProptestConfig::with_cases(2000), |((sample, mutation) in cases)| {
        let bytes = mutation.apply(&samples[sample]);
        for listing in [list_file(&bytes, true), list_stream(&bytes)].iter().flatten() {
            let entries = listing.containers.iter().flat_map(|container| &container.entries);
            prop_assert!(entries.count() <= bytes.len() / 48 + 1);
        }
    });
}
