//! Builds archives and container images for tests.
#![allow(dead_code, reason = "the tests of several crates include this file")]

use std::io::Write;

use serde_json::{Value, json};

pub type Files = Vec<(String, Vec<u8>)>;

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

pub fn tar<B: AsRef<[u8]>>(files: &[(&str, B)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.as_ref().len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, bytes.as_ref()).unwrap();
    }
    archive.into_inner().unwrap()
}

/// Written as a stream, so that each size follows its data, as in a jar.
pub fn zip<B: AsRef<[u8]>>(files: &[(&str, B)]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new_stream(Vec::new());
    for (name, bytes) in files {
        archive.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(bytes.as_ref()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

pub fn borrowed(files: &Files) -> Vec<(&str, &Vec<u8>)> {
    files.iter().map(|(name, bytes)| (name.as_str(), bytes)).collect()
}

/// The members of a `docker save` archive. The layers are stored and named out of order, and the
/// manifest comes last.
pub fn docker_archive(layers: &[Vec<u8>], config: &Value) -> Files {
    let names = Vec::from_iter((0..layers.len()).map(|index| format!("{}/layer.tar", 9 - index)));
    let config_name = format!("{}.json", "c".repeat(64));
    let manifest = json!([{"Config": config_name, "RepoTags": ["app:1"], "Layers": names}]);
    let mut files: Files = names.into_iter().zip(layers.to_vec()).rev().collect();
    files.push((config_name, json!({"config": config}).to_string().into()));
    files.push(("manifest.json".to_owned(), manifest.to_string().into()));
    files
}

/// The files of an OCI layout, with a nested index that also lists a platform that is absent.
pub fn oci_layout(layers: &[Vec<u8>], config: &Value) -> Files {
    let mut files = vec![("oci-layout".to_owned(), b"{}".to_vec())];
    let mut blob = |bytes: Vec<u8>| {
        let digest = format!("{:064}", 99 - files.len());
        files.push((format!("blobs/sha256/{digest}"), bytes));
        json!({"digest": format!("sha256:{digest}")})
    };
    let layers = layers.iter().zip([gzip, zstd].into_iter().cycle());
    let layers: Vec<Value> = layers.map(|(layer, compress)| blob(compress(layer))).collect();
    let config = blob(json!({"config": config}).to_string().into());
    let manifest = blob(json!({"config": config, "layers": layers}).to_string().into());
    let absent = json!({"digest": "sha256:absent", "platform": {"architecture": "arm64"}});
    let platforms = blob(json!({"manifests": [manifest, absent]}).to_string().into());
    files.push(("index.json".to_owned(), json!({"manifests": [platforms]}).to_string().into()));
    files
}
