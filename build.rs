//! Builds the library that `run` injects, for the executable to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    let variable = |name: &str| env::var_os(name).unwrap_or_else(|| panic!("Cargo sets {name}"));
    for input in ["crates/trace", "crates/wire", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    // Sharing the outer build's folder would wait for its lock forever.
    let folder = PathBuf::from(variable("OUT_DIR")).join("injected");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--package=gpuwhy-trace", "--profile=injected", "--target"])
        .arg(variable("TARGET"))
        .arg("--manifest-path")
        .arg(PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("Cargo.toml"))
        .arg("--target-dir")
        .arg(&folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env_remove("RUSTFLAGS")
        .status()
        .expect("Cargo starts");
    assert!(status.success(), "crates/trace did not build");
    let library = folder.join(variable("TARGET")).join("injected/libgpuwhy_trace.so");
    println!("cargo::rustc-env=GPUWHY_TRACE_LIBRARY={}", library.display());
}
