//! Tests of archives, images, folders and damage. tests/cli checks the verdicts and exit statuses.

#[path = "../../../tests/mocks/archives.rs"]
mod archives;
#[path = "../../../tests/mocks/gpu_code.rs"]
mod gpu_code;
#[path = "../../../tests/mocks/mutation.rs"]
mod mutation;

use std::io::Write;
use std::os::unix::fs::symlink;

use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use archives::*;
use gpu_code::{cubin, damaged_files, shared_library};
use mutation::Mutation;

fn library() -> Vec<u8> {
    shared_library(&[80], &[])
}

fn folder_with<B: AsRef<[u8]>>(files: &[(&str, B)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    folder
}

fn with_scanner<T>(scan: impl FnOnce(Scanner) -> T) -> T {
    scan(Scanner { worth_searching: &|_| true, progress: &Progress::default(), spool: None })
}

fn scan_folder(folder: &TempDir) -> Contents {
    with_scanner(|scanner| scanner.path(folder.path(), "in").unwrap())
}

/// Scans an input named `in` as a file and as a stream, which take different code paths.
fn scan_both_ways(bytes: &[u8]) -> [Contents; 2] {
    let folder = folder_with(&[("file", bytes)]);
    let path = &folder.path().join("file");
    with_scanner(|scanner| [scanner.file(path, "in", true), scanner.stream(bytes, "in")])
        .map(Contents::sorted)
}

fn paths(contents: &Contents) -> Vec<&str> {
    contents.binaries.iter().map(|binary| binary.path.as_str()).collect()
}

/// The problems that make a scan incomplete, one to a line.
fn errors(contents: &Contents) -> String {
    let errors = contents.problems.iter().filter(|problem| problem.may_hide_code);
    errors.map(|problem| format!("{}: {}\n", problem.path, problem.reason)).collect()
}

#[test]
fn each_kind_of_archive_is_read_from_a_file_a_stream_and_a_folder() {
    let files = [("lib/k.so", library()), ("a.py", b"pass".to_vec())];
    let mut bzip2 = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    bzip2.write_all(&tar(&files)).unwrap();
    let mut xz =
        lzma_rust2::XzWriter::new(Vec::new(), lzma_rust2::XzOptions::with_preset(0)).unwrap();
    xz.write_all(&tar(&files)).unwrap();
    let nested = gzip(&tar(&[("app.jar", zip(&[("k.whl", zip(&files))]))]));
    let archives = [
        ("k.whl", zip(&files), ""),
        ("k.tar", tar(&files), ""),
        ("k.tgz", gzip(&tar(&files)), ""),
        ("k.tar.bz2", bzip2.finish().unwrap(), ""),
        ("k.tar.xz", xz.finish().unwrap(), ""),
        ("k.conda", zip(&[("pkg-k.tar.zst", zstd(&tar(&files)))]), "pkg-k.tar.zst!"),
        ("all.tgz", nested, "app.jar!k.whl!"),
    ];
    for (name, bytes, inner) in &archives {
        for contents in scan_both_ways(bytes) {
            assert_eq!(paths(&contents), [format!("in!{inner}lib/k.so")], "{name}");
            assert_eq!(errors(&contents), "", "{name}");
        }
    }
    let mut files = Vec::from_iter(archives.iter().map(|(name, bytes, _)| (*name, bytes)));
    files.push(("checkpoint.pt", &archives[0].1));
    assert_eq!(scan_folder(&folder_with(&files)).binaries.len(), archives.len());
}

#[test]
fn upper_layers_hide_lower_ones() {
    let (old, new, none) = (library(), shared_library(&[90], &[]), Vec::new());
    let lowest =
        ["./a/removed.so", "a/replaced.so", "a/overwritten.so", "gone/x/k.so", "opaque/k.so"];
    let layers = [
        tar(&lowest.map(|name| (name, &old))),
        tar::<&[u8]>(&[]),
        vec![0; 10_240],
        tar(&[
            ("opaque/new.so", &new),
            ("opaque/.wh..wh..opq", &none),
            ("a/.wh.removed.so", &none),
            (".wh.gone", &none),
        ]),
        tar(&[("a/replaced.so", &new), ("a/overwritten.so", &none)]),
    ];
    let (docker, oci) = (docker_archive(&layers, &json!(null)), oci_layout(&layers, &json!({})));
    let archives = [&docker, &oci].map(|files| tar(&borrowed(files)));
    let all_forms = archives.iter().flat_map(|archive| [archive.clone(), gzip(archive)]);
    let unpacked = scan_folder(&folder_with(&borrowed(&oci))).sorted();
    for contents in all_forms.flat_map(|bytes| scan_both_ways(&bytes)).chain([unpacked]) {
        assert_eq!(paths(&contents), ["in!a/replaced.so", "in!opaque/new.so"]);
        assert!(contents.binaries[0].cubin.keys().all(|arch| arch.number == 90));
        assert_eq!(errors(&contents), "");
    }
}

#[test]
fn an_images_user_and_variables_are_read_as_the_runtime_reads_them() {
    let passwd = |home| format!("root:x:0:0::/root:/bin/sh\napp:x:1000:1000::{home}:/bin/sh\n");
    let layers = [
        tar(&[("etc/passwd", passwd("/old").into()), ("app/k.so", library())]),
        tar(&[("etc/passwd", &*passwd("/srv/app")), ("srv/app/.nv/ComputeCache/a/b/0123", "A")]),
    ];
    let images = |config: Value| {
        let archives =
            [docker_archive, oci_layout].map(|pack| tar(&borrowed(&pack(&layers, &config))));
        let scans = archives.into_iter().flat_map(|archive| scan_both_ways(&archive));
        scans.map(|mut contents| contents.images.remove(0))
    };
    for (user, is_filled) in [("app", true), ("1000", true), ("1000:50", true), ("1001", false)] {
        assert!(
            images(json!({"User": user})).all(|image| image.cache_is_filled == is_filled),
            "{user}"
        );
    }
    for (value, is_off) in
        [("1", true), ("T", true), ("True", true), ("False", false), ("yes", false)]
    {
        let env = ["NVIDIA_REQUIRE_CUDA=cuda>=13.0", &format!("NVIDIA_DISABLE_REQUIRE={value}")];
        assert!(
            images(json!({"Env": env})).all(|image| image.requirement.is_none() == is_off),
            "{value}"
        );
    }
}

#[test]
fn a_damaged_member_is_named_and_the_rest_is_scanned() {
    for (bytes, structure) in damaged_files() {
        let files = [("bad.so", bytes), ("good.so", library())];
        let [in_wheel, _] = scan_both_ways(&zip(&files));
        for contents in [in_wheel, scan_folder(&folder_with(&files))] {
            let errors = errors(&contents);
            assert!(
                errors.contains("bad.so: ") && errors.contains(structure),
                "{structure}: {errors}"
            );
            assert!(matches!(paths(&contents)[..], [path] if path.ends_with("good.so")));
        }
    }
}

#[test]
fn a_truncated_archive_is_an_error() {
    let files = [("k.so", library())];
    let (archive, wheel, gzipped) = (tar(&files), zip(&files), gzip(&tar(&files)));
    for bytes in [&archive[..2000], &gzipped[..gzipped.len() - 4], &wheel[..wheel.len() / 2]] {
        for contents in scan_both_ways(bytes) {
            assert!(errors(&contents).starts_with("in: "), "{}", errors(&contents));
        }
    }
}

#[test]
fn a_folder_lists_each_file_once_and_notes_what_is_not_a_file() {
    let folder = folder_with(&[("env/lib/k.so.1.2", library()), ("other/j.so", library())]);
    let root = folder.path().join("env");
    let links = [("self", "self"), ("..", "lib/up"), ("lib", "alias"), ("k.so.1.2", "lib/k.so")];
    for (target, link) in links.into_iter().chain([("absent", "gone"), ("../other", "outside")]) {
        symlink(target, root.join(link)).unwrap();
    }
    rustix::fs::mkfifoat(rustix::fs::CWD, root.join("pipe"), Mode::RUSR).unwrap();
    let (files, skipped) = folder::walk(&root, &|_| true);
    let relative = |path: &str| Path::new(path).strip_prefix(&root).unwrap().display().to_string();
    let files = Vec::from_iter(files.iter().map(|file| relative(&file.name)));
    assert_eq!(files, ["lib/k.so.1.2", "outside/j.so"]);
    let problems = Vec::from_iter(skipped.problems.iter().map(|problem| relative(&problem.path)));
    assert_eq!(problems, ["gone", "pipe", "self", "lib/up"]);
    assert_eq!(errors(&skipped), "");
}

#[test]
fn a_mutated_archive_is_scanned_without_a_panic() {
    let files = [("a.zip", zip(&[("k.so", library())])), ("k.cubin", cubin(80, "answer"))];
    let samples = [zip(&files), tar(&files)];
    proptest!(|(sample in 0..2usize, mutation in Mutation::strategy(0.3))| {
        scan_both_ways(&mutation.apply(&samples[sample]));
    });
}
