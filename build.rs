//! Builds the two libraries that are loaded into a job, for the executable to embed.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

const PROFILE: &str = "injected";

fn variable(name: &str) -> OsString {
    env::var_os(name).unwrap_or_else(|| panic!("Cargo sets {name}"))
}

fn main() {
    for input in
        ["profile-agent", "profile-protocol", "stacks", "blas-preload", "blas-core", "cuda"]
    {
        println!("cargo::rerun-if-changed=crates/{input}");
    }
    for input in ["Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    for (package, file, variable) in [
        ("profile-agent", "libgpuwhy_profile_agent.so", "GPUWHY_AGENT_LIBRARY"),
        ("blas-preload", "libgpuwhy_blas.so", "GPUWHY_BLAS_LIBRARY"),
    ] {
        // Clippy makes no executable, and need not wait for them.
        let library = if cfg!(clippy) { "/dev/null".into() } else { build(package).join(file) };
        println!("cargo::rustc-env={variable}={}", library.display());
    }
}

/// Returns the folder that the library is in.
fn build(name: &str) -> PathBuf {
    // Sharing the outer build's folder would wait for its lock forever.
    let folder = PathBuf::from(variable("OUT_DIR")).join("injected");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--profile", PROFILE, "--package"])
        .arg(format!("gpuwhy-{name}"))
        .arg("--target")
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
    assert!(status.success(), "crates/{name} did not build");
    folder.join(variable("TARGET")).join(PROFILE)
}
