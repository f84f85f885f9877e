//! Archives and container images.

use serde_json::{Value, json};

use crate::support::gzip;
use crate::toolkit::*;

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

#[test]
fn archives_are_read_from_disk_and_from_a_pipe() {
    let files = [("lib/k.so", library(SM_80_ONLY)), ("a.py", b"pass".to_vec())];
    let conda = zip(&[("pkg-k.tar.zst", zstd(&tar(&files)))]);
    let nested = gzip(&tar(&[("app.jar", zip(&[("k.whl", zip(&files))]))]));
    let folder = Folder::with(&[
        ("k.whl", zip(&files)),
        ("k.tar", tar(&files)),
        ("k.tgz", gzip(&tar(&files))),
        ("k.conda", conda),
        ("all.tgz", nested),
    ]);
    folder.shell("python3 -c \"import bz2, lzma; t = open('k.tar', 'rb').read(); open('k.tar.bz2', 'wb').write(bz2.compress(t)); open('k.tar.xz', 'wb').write(lzma.compress(t))\"");
    for (name, inner) in [
        ("k.whl", ""),
        ("k.tar", ""),
        ("k.tgz", ""),
        ("k.tar.bz2", ""),
        ("k.tar.xz", ""),
        ("k.conda", "pkg-k.tar.zst!"),
        ("all.tgz", "app.jar!k.whl!"),
    ] {
        let run = folder.scan(&format!("{name} --gpu 9.0"));
        assert_eq!(
            (run.paths(), run.alarms(), run.status),
            (vec![format!("{name}!{inner}lib/k.so")], vec!["no-kernel-image".to_owned()], 1)
        );
        let piped = folder.pipe("--json - --gpu 9.0", &std::fs::read(folder.path(name)).unwrap());
        assert_eq!(
            (piped.paths(), piped.status),
            (vec![format!("standard input!{inner}lib/k.so")], 1)
        );
    }
    assert_eq!(folder.scan(".").paths().len(), 7);
}

type Files = Vec<(String, Vec<u8>)>;

fn docker_archive(layers: &[Vec<u8>], settings: &Value) -> Files {
    // The names sort against the layers' order, and the manifest comes last.
    let names: Vec<String> =
        (0..layers.len()).map(|number| format!("{}/layer.tar", 9 - number)).collect();
    let configuration = format!("{}.json", "c".repeat(64));
    let manifest = json!([{"Config": configuration, "RepoTags": ["app:1"], "Layers": names}]);
    let documents =
        [(configuration, json!({"config": settings})), ("manifest.json".to_owned(), manifest)];
    names
        .into_iter()
        .zip(layers.to_vec())
        .rev()
        .chain(documents.map(|(name, value)| (name, value.to_string().into_bytes())))
        .collect()
}

fn oci_layout(layers: &[Vec<u8>], settings: &Value) -> Files {
    let mut files = vec![("oci-layout".to_owned(), b"{}".to_vec())];
    let mut blob = |bytes: Vec<u8>| {
        files.push((format!("blobs/sha256/{:064}", 99 - files.len()), bytes));
        json!({"digest": format!("sha256:{:064}", 100 - files.len())})
    };
    let compress = [gzip, zstd];
    let layers: Vec<Value> = layers
        .iter()
        .zip(compress.iter().cycle())
        .map(|(layer, compress)| blob(compress(layer)))
        .collect();
    let configuration = blob(json!({"config": settings}).to_string().into());
    let manifest = blob(json!({"config": configuration, "layers": layers}).to_string().into());
    let platforms = blob(json!({"manifests": [manifest, {"digest": "sha256:absent", "platform": {"architecture": "arm64"}}]}).to_string().into());
    files.push(("index.json".to_owned(), json!({"manifests": [platforms]}).to_string().into()));
    files
}

fn borrowed(files: &Files) -> Vec<(&str, &Vec<u8>)> {
    files.iter().map(|(name, bytes)| (name.as_str(), bytes)).collect()
}

#[test]
fn upper_layers_hide_lower_ones() {
    let (bad, good, none) = (library(SM_80_ONLY), library(SM_90_ONLY), Vec::new());
    let layers = [
        tar(&["./a/removed.so", "a/replaced.so", "a/overwritten.so", "gone/x/k.so", "opaque/k.so"]
            .map(|name| (name, &bad))),
        tar::<&[u8]>(&[]),
        vec![0; 10_240],
        tar(&[
            ("opaque/new.so", &good),
            ("opaque/.wh..wh..opq", &none),
            ("a/.wh.removed.so", &none),
            (".wh.gone", &none),
        ]),
        tar(&[("a/replaced.so", &good), ("a/overwritten.so", &none)]),
    ];
    for files in [docker_archive(&layers, &json!(null)), oci_layout(&layers, &json!({}))] {
        let archive = tar(&borrowed(&files));
        let folder = Folder::with(&[("image.tar", &archive)]);
        let mut runs = vec![
            folder.scan("image.tar --gpu 9.0"),
            folder.pipe("--json - --gpu 9.0", &gzip(&archive)),
        ];
        runs.extend(
            (files[0].0 == "oci-layout")
                .then(|| Folder::with(&borrowed(&files)).scan(". --gpu 9.0")),
        );
        for run in runs {
            let inner: Vec<String> =
                run.paths().iter().map(|path| path.split_once('!').unwrap().1.to_owned()).collect();
            assert_eq!(inner, ["a/replaced.so", "opaque/new.so"]);
            assert_eq!((run.status, run.alarms()), (0, vec![]), "{}", run.stderr);
        }
    }
}

fn alarms(files: &[(&str, Vec<u8>)], settings: Value, arguments: &str) -> Vec<String> {
    let image = tar(&borrowed(&docker_archive(&[tar(files)], &settings)));
    Folder::with(&[("image.tar", image)]).scan(&format!("image.tar {arguments}")).alarms()
}

#[test]
fn a_cache_that_dies_with_the_container_is_predicted() {
    let jit = [("k.so", library(PTX_ONLY))];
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
    assert!(alarms(&[("k.so", library(SM_90_ONLY))], json!({}), "--gpu 9.0").is_empty());
    assert!(alarms(&jit, json!({"Env": ["CUDA_CACHE_DISABLE=1"]}), "--fail-on never").is_empty());
}

#[test]
fn the_images_requirement_is_evaluated_as_the_toolkit_does() {
    let settings = || json!({"Env": ["CUDA_VERSION=13.0.2", "NVIDIA_REQUIRE_CUDA=cuda>=13.0 brand=tesla,driver>=535,driver<536"]});
    let files =
        [("k.so", library(SM_80_ONLY)), ("usr/local/cuda/compat/libcuda.so.580.95.05", vec![0])];
    for (arguments, too_old) in [
        ("--gpu A100 --driver 580.65.06", false),
        ("--gpu A100 --driver 535.183.01", false),
        ("--gpu A100 --driver 550.90.07", true),
        ("--gpu RTX3090 --driver 535.183.01", true),
    ] {
        assert_eq!(
            alarms(&files, settings(), arguments),
            Vec::from_iter(too_old.then_some("driver-too-old")),
            "{arguments}"
        );
    }
    assert_eq!(
        alarms(&files[..1], settings(), "--gpu A100 --driver 535.183.01"),
        ["driver-too-old"]
    );
}

#[test]
fn an_image_with_a_layer_missing_is_no_pass() {
    let mut files = docker_archive(&[tar(&[("k.so", library(SM_80_ONLY))])], &json!({}));
    files.remove(0);
    let run = Folder::with(&[("image.tar", tar(&borrowed(&files)))]).scan("image.tar --gpu 9.0");
    assert!(run.status == 2 && run.stderr.contains("9/layer.tar is missing"), "{}", run.stderr);
}

#[test]
fn only_what_is_installed_counts_and_forced_jit_needs_ptx() {
    let (bad, good) = (library(SM_80_ONLY), library(SM_90_ONLY));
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
    let layer = tar(&[("k.so", library("-arch=sm_90"))]);
    let image = docker_archive(&[layer], &json!({"Env": ["CUDA_FORCE_PTX_JIT=1"]}));
    let run = Folder::with(&[("image.tar", tar(&borrowed(&image)))]).scan("image.tar --gpu 9.0");
    assert!(run.says("jit-required", "summary", "with CUDA_FORCE_PTX_JIT=1"));
    assert!(run.says("jit-required", "fix", "out of the image's ENV"));
}

#[test]
fn an_images_user_and_its_switches_are_read_as_the_runtime_reads_them() {
    let passwd = |home: &str| {
        format!("root:x:0:0::/root:/bin/sh\napp:x:1000:1000::{home}:/bin/sh\n").into_bytes()
    };
    let layers = [
        tar(&[("etc/passwd", passwd("/old")), ("app/k.so", library(PTX_ONLY))]),
        tar(&[("etc/passwd", passwd("/srv/app")), ("srv/app/.nv/ComputeCache/a/b/0123", vec![1])]),
    ];
    let image = |pack: fn(&[Vec<u8>], &Value) -> Files, settings: Value| {
        let folder = Folder::with(&[("image.tar", tar(&borrowed(&pack(&layers, &settings))))]);
        folder.scan("image.tar --gpu 90").json()["evidence"]["images"][0].take()
    };
    for (user, is_filled) in [("app", true), ("1000", true), ("1000:50", true), ("1001", false)] {
        for pack in [docker_archive, oci_layout] {
            assert_eq!(image(pack, json!({"User": user}))["cache_is_filled"], is_filled, "{user}");
        }
    }
    for (value, is_off) in
        [("1", true), ("T", true), ("True", true), ("False", false), ("yes", false)]
    {
        let variables = [
            "NVIDIA_REQUIRE_CUDA=cuda>=13.0".to_owned(),
            format!("NVIDIA_DISABLE_REQUIRE={value}"),
        ];
        assert_eq!(
            image(docker_archive, json!({"Env": variables}))["requirement"].is_null(),
            is_off,
            "{value}"
        );
    }
}
