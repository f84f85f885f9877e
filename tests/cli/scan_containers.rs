//! The findings and exit statuses of `gpuwhy scan` for archives and container images.

use serde_json::{Value, json};

use crate::toolkit::archives::{borrowed, docker_archive, gzip};
use crate::toolkit::gpu_code::shared_library;
use crate::toolkit::*;

#[test]
fn a_library_in_an_archive_is_judged_from_a_file_and_from_a_pipe() {
    let files = [("lib/k.so", shared_library(&[80], &[]))];
    for archive in [zip(&files), gzip(&tar(&files))] {
        let folder = Folder::with(&[("archive", &archive)]);
        for (input, name) in [("archive", "archive"), ("-", "standard input")] {
            let run = folder.pipe(&format!("--json {input} --gpu 9.0"), &archive);
            assert_eq!((run.status, run.paths()), (1, vec![format!("{name}!lib/k.so")]));
            assert_eq!(run.alarms(), ["no-kernel-image"]);
        }
    }
}

/// The findings above a note, for an image with one layer.
fn alarms(files: &[(&str, Vec<u8>)], config: Value, arguments: &str) -> Vec<String> {
    let image = tar(&borrowed(&docker_archive(&[tar(files)], &config)));
    Folder::with(&[("image.tar", image)]).scan(&format!("image.tar {arguments}")).alarms()
}

#[test]
fn a_cache_that_dies_with_the_container_is_predicted() {
    let jit = [("k.so", shared_library(&[], &[75]))];
    assert_eq!(alarms(&jit, json!({}), "--gpu 9.0"), ["jit-required", "jit-cache-ephemeral"]);
    assert_eq!(
        alarms(
            &jit,
            json!({"Env": ["CUDA_CACHE_PATH=/cache/cuda"], "Volumes": {"/cache": {}}}),
            "--gpu 9.0"
        ),
        ["jit-required"]
    );
    assert_eq!(
        alarms(&jit, json!({"User": "ada", "Volumes": {"/root": {}}}), "--gpu 9.0"),
        ["jit-required", "jit-cache-ephemeral"]
    );
    assert_eq!(
        alarms(&jit, json!({"Env": ["CUDA_CACHE_DISABLE=1"]}), "--gpu 9.0"),
        ["jit-required", "jit-cache-disabled"]
    );
    let filled = [jit[0].clone(), ("root/.nv/ComputeCache/a/0/12ab", vec![0x41])];
    assert_eq!(alarms(&filled, json!({}), "--gpu 9.0"), ["jit-required"]);
    assert!(alarms(&[("k.so", shared_library(&[90], &[]))], json!({}), "--gpu 9.0").is_empty());
    assert!(alarms(&jit, json!({"Env": ["CUDA_CACHE_DISABLE=1"]}), "--fail-on never").is_empty());
}

#[test]
fn the_images_requirement_is_evaluated_as_the_toolkit_does() {
    let config = || json!({"Env": ["CUDA_VERSION=13.0.2", "NVIDIA_REQUIRE_CUDA=cuda>=13.0 brand=tesla,driver>=535,driver<536"]});
    let files = [
        ("k.so", shared_library(&[80], &[])),
        ("usr/local/cuda/compat/libcuda.so.580.95.05", vec![0]),
    ];
    for (arguments, too_old) in [
        ("--gpu A100 --driver 580.65.06", false),
        ("--gpu A100 --driver 535.183.01", false),
        ("--gpu A100 --driver 550.90.07", true),
        ("--gpu RTX3090 --driver 535.183.01", true),
    ] {
        assert_eq!(
            alarms(&files, config(), arguments),
            Vec::from_iter(too_old.then_some("driver-too-old")),
            "{arguments}"
        );
    }
    assert_eq!(alarms(&files[..1], config(), "--gpu A100 --driver 535.183.01"), ["driver-too-old"]);
}

#[test]
fn an_image_with_a_missing_layer_exits_2() {
    let mut files = docker_archive(&[tar(&[("k.so", shared_library(&[80], &[]))])], &json!({}));
    files.remove(0);
    let run = Folder::with(&[("image.tar", tar(&borrowed(&files)))]).scan("image.tar --gpu 9.0");
    assert!(run.status == 2 && run.stderr.contains("9/layer.tar is missing"), "{}", run.stderr);
}

#[test]
fn only_what_is_installed_counts_and_forced_jit_needs_ptx() {
    let (bad, good) = (shared_library(&[80], &[]), shared_library(&[90], &[]));
    let files = [
        ("lib/k.so", good),
        ("opt/conda/pkgs/k-1/k.so", bad.clone()),
        ("tmp/k.whl", zip(&[("k.so", bad)])),
    ];
    assert!(alarms(&files, json!({}), "--gpu 9.0").is_empty());
    assert_eq!(
        alarms(&files, json!({"Env": ["CUDA_FORCE_PTX_JIT=1"]}), "--gpu 9.0"),
        ["jit-forced", "no-kernel-image"]
    );
    assert_eq!(
        alarms(
            &files,
            json!({"Env": ["NVIDIA_REQUIRE_CUDA=cuda>=13.0,driver>=590"]}),
            "--gpu 9.0 --driver 580"
        ),
        ["driver-too-old"]
    );
}

#[test]
fn forced_jit_is_not_blamed_on_the_build() {
    for setting in ["CUDA_FORCE_PTX_JIT=1", "CUDA_FORCE_JIT=1"] {
        let layer = tar(&[("k.so", shared_library(&[90], &[90]))]);
        let image = docker_archive(&[layer], &json!({"Env": [setting]}));
        let run =
            Folder::with(&[("image.tar", tar(&borrowed(&image)))]).scan("image.tar --gpu 9.0");
        assert!(run.says("jit-required", "summary", &format!("with {setting}")));
        assert!(run.says("jit-required", "fix", "out of the image's ENV"));
    }
}
