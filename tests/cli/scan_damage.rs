//! How `gpuwhy scan` reports damaged input and archive bombs.

#[path = "../mocks/mutation.rs"]
mod mutation;

use std::io::Write;

use gpuwhy_fatbin::{FileInput, StreamInput, list};
use proptest::prelude::*;

use crate::support::gzip;
use crate::toolkit::gpu_code::{
    container, cubin, damaged_files, dll, fatbin, patched, shared_library,
};
use crate::toolkit::*;
use mutation::Mutation;

#[test]
fn a_damaged_file_exits_2_only_if_it_was_named_or_with_fail_on() {
    let good = shared_library(&[80], &[]);
    for (bytes, structure) in damaged_files() {
        let folder = Folder::with(&[
            ("dir/bad.so", &bytes),
            ("dir/good.so", &good),
            ("bad.whl", &zip(&[("bad.so", &bytes), ("good.so", &good)])),
        ]);
        let named = folder.scan("dir/bad.so dir/good.so --gpu 8.0");
        assert!(
            named.status == 2
                && named.stderr.contains("dir/bad.so")
                && named.stderr.contains(structure),
            "{structure}: {}",
            named.stderr
        );
        assert_eq!(named.paths(), ["dir/good.so"]);
        for (input, member) in [("dir", "dir/bad.so"), ("bad.whl", "bad.whl!bad.so")] {
            let inside = folder.scan(&format!("{input} --gpu 8.0"));
            assert!(
                inside.status == 0 && inside.skips(member) && inside.paths().len() == 1,
                "{structure}: {}",
                inside.stdout
            );
            assert_eq!(folder.scan(&format!("{input} --gpu 8.0 --fail-on warning")).status, 2);
        }
    }
}

#[test]
fn a_named_input_that_cannot_be_scanned_exits_2() {
    let (archive, wheel) = (
        tar(&[("k.so", shared_library(&[80], &[]))]),
        zip(&[("k.so", shared_library(&[80], &[]))]),
    );
    let packed = gzip(&archive);
    let files = [
        ("empty", &b""[..]),
        ("notes", b"hello"),
        ("cut.tar", &archive[..2000]),
        ("cut.tgz", &packed[..packed.len() - 4]),
        ("cut.whl", &wheel[..wheel.len() / 2]),
    ];
    let folder = Folder::with(&files);
    folder.shell("mkfifo pipe");
    for name in files.map(|(name, _)| name).into_iter().chain(["absent", "pipe"]) {
        let run = folder.scan(name);
        assert!(
            run.status == 2 && run.stderr.contains(&format!("cannot read {name}: ")),
            "{name}: {}",
            run.stderr
        );
    }
}

#[test]
fn loops_and_fifos_in_a_folder_are_listed_and_fail_no_gate() {
    let folder = Folder::with(&[("env/lib/k.so.1.2", shared_library(&[80], &[]))]);
    folder.shell("cd env; mkfifo pipe; ln -s self self; ln -s .. lib/up; ln -s lib alias; ln -s k.so.1.2 lib/k.so");
    let run = folder.scan("env --gpu 8.0 --fail-on warning");
    assert_eq!((run.status, run.paths()), (0, vec!["env/lib/k.so.1.2".to_owned()]));
    assert!(
        ["env/pipe", "env/self", "env/lib/up"].iter().all(|path| run.skips(path)),
        "{}",
        run.stdout
    );
}

#[test]
#[ignore = "slow"]
fn archive_bombs_are_refused_within_a_memory_limit() {
    let deep = (0..12).fold(shared_library(&[80], &[]), |inner, _| zip(&[("a.zip", inner)]));
    let header = |kind, size| {
        let mut header = tar::Header::new_gnu();
        header.set_path("huge").unwrap();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        zstd::encode_all(&header.as_bytes()[..], 1).unwrap()
    };
    let zeros = zstd::encode_all(&vec![0; 64 << 20][..], 1).unwrap().repeat(100);
    let marked_as_zstd = patched(&fatbin(&[80], &[]), 16 + 41, &[0x80]);
    for (bytes, limit) in [
        (deep, "10 levels"),
        (header(tar::EntryType::Regular, 1 << 40), "32 GiB"),
        ([header(tar::EntryType::Regular, 6 << 30), zeros.clone()].concat(), "100 times"),
        ([header(tar::EntryType::GNULongName, 6 << 30), zeros].concat(), "1 MiB"),
        (patched(&marked_as_zstd, 16 + 56, &[0xff; 7]), "2 GiB"),
        (container(&[]).repeat(600_000), "500,000"),
    ] {
        let folder = Folder::with(&[("bomb", bytes)]);
        let script = format!(
            "ulimit -d 400000; exec '{}' scan bomb --gpu 9.0 --fail-on error",
            env!("CARGO_BIN_EXE_gpuwhy")
        );
        let mut capped = std::process::Command::new("sh");
        let run = crate::support::run(
            capped.args(["-c", &script]).env("RAYON_NUM_THREADS", "2").current_dir(folder.path("")),
            b"",
        );
        assert!(
            run.status == 2 && run.stdout.replace("\n    ", " ").contains(limit),
            "{limit}: {}{}",
            run.stdout,
            run.stderr
        );
    }
}

#[test]
#[ignore = "needs nvcc"]
fn mutated_nvcc_output_is_refused_or_lists_no_more_than_it_can_hold() {
    let fatbin =
        nvcc("-arch=sm_80 -fatbin -lineinfo --compress-mode=speed -Xfatbin -compress-all main.cu");
    let group = nvcc_of("13.5", "-arch=sm_80 --concat -fatbin main.cu");
    let others = ["-c main.cu", "-lib main.cu no_kernels.cu", "-cubin main.cu", "-ptx main.cu"]
        .map(|arguments| nvcc(&format!("-arch=sm_80 {arguments}")));
    let samples = Vec::from_iter([dll(&fatbin), fatbin, group].into_iter().chain(others));
    let cases = (0..samples.len(), Mutation::strategy(0.1));
    proptest!(ProptestConfig::with_cases(20_000), |((sample, mutation) in cases)| {
        let bytes = mutation.apply(&samples[sample]);
        let (mut file, length) = (tempfile::tempfile().unwrap(), bytes.len() as u64);
        file.write_all(&bytes).unwrap();
        let from_file = list(&mut FileInput::new(&file, 0..length), length, true, None);
        let from_stream = list(&mut StreamInput::new(&bytes[..]), u64::MAX, true, None);
        for listing in from_file.iter().chain(&from_stream) {
            let entries = listing.containers.iter().flat_map(|container| &container.entries);
            prop_assert!(entries.count() <= bytes.len() / 48 + 1);
        }
        if bytes == samples[sample] {
            prop_assert_eq!(from_file.unwrap(), from_stream.unwrap());
        }
    });
}

#[test]
#[ignore = "slow"]
fn a_mutated_archive_still_gives_a_report() {
    let files =
        [("a.zip", zip(&[("k.so", shared_library(&[80], &[80]))])), ("k.cubin", cubin(80, "k"))];
    let samples = [zip(&files), tar(&files)];
    proptest!(ProptestConfig::with_cases(150), |(sample in 0..2usize, mutation in Mutation::strategy(0.3))| {
        let bytes = mutation.apply(&samples[sample]);
        let folder = Folder::with(&[("archive", &bytes)]);
        for run in [folder.scan("archive --gpu 8.0"), folder.pipe("--json - --gpu 8.0", &bytes)] {
            prop_assert!(run.status <= 2 && run.json()["command"] == "scan", "{}", run.stderr);
        }
    });
}
