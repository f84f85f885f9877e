//! ELF rewriting. FUZZ_CUBIN names a cubin to use in place of the output of ptxas.
#![no_main]

use gpuwhy_diagnose::analysis::code::leaves_ptx_unused;
use gpuwhy_diagnose::knowledge::architectures::{machine_code_rule, ptx_compiles};
use gpuwhy_evidence::{Assembler, BakeOutcome, Version};
use gpuwhy_fatbin::{CodeSection, Entry, FileInput, Kind, list};
use gpuwhy_fuzz::{GPU, file_with, files_below};
use gpuwhy_jit::bake::{Destination, Request, bake};
use gpuwhy_jit::{Limits, Targets};

fn entries(contents: &[u8]) -> Vec<Entry> {
    let length = contents.len() as u64;
    let listing = list(&mut FileInput::new(&file_with(contents), 0..length), length, false, None);
    let containers = listing.expect("it can be listed").containers.into_iter();
    let in_sections = containers.filter(|container| container.place != CodeSection::Elsewhere);
    in_sections.flat_map(|container| container.entries).collect()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let (original, output) = (folder.path().join("original"), folder.path().join("baked"));
    std::fs::write(&original, input).unwrap();
    let path = std::env::var("FUZZ_CUBIN").unwrap();
    let machine_code_runs = machine_code_rule(None);
    let done = bake(&Request {
        input: &original,
        destination: Destination::Output(output.clone()),
        targets: Targets { gpus: vec![GPU], machine_code_runs, ptx_compiles, leaves_ptx_unused },
        limits: Limits { jobs: 1, memory_bytes: u64::MAX },
        choose_ptxas: &|_| Ok(Assembler { path: path.clone(), version: Version::new(&[13, 0]) }),
        progress: &Default::default(),
    });
    assert!(std::fs::read(&original).unwrap() == input, "the original changed");
    assert!(files_below(folder.path()).iter().all(|file| [&original, &output].contains(&file)));
    let record = done.ok().and_then(|(mut bake, _)| bake.files.pop());
    let Some(record) = record.filter(|file| file.outcome == BakeOutcome::Baked) else { return };

    let baked = std::fs::read(output).unwrap();
    let parses = |contents: &[u8]| object::File::parse(contents).is_ok();
    assert!(parses(&baked) || !parses(input), "the object crate parses only the original");
    let mut added = entries(&baked);
    for old in entries(input) {
        added.remove(added.iter().position(|new| *new == old).expect("old code is still there"));
    }
    assert_eq!(added.len() as u64, record.cubins_added);
    assert!(added.iter().all(|entry| entry.kind == Kind::Cubin && entry.arch == GPU.number));
});
