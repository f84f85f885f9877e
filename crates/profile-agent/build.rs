//! Lets the library load on glibc 2.17, whichever glibc it is built on.
//!
//! Linking against empty stand-ins leaves the C library's symbols without versions, so the loader
//! takes what the job's own glibc has. Rust's standard library asks for nothing newer than 2.17.

use std::path::PathBuf;

const SYSTEM_LIBRARIES: [(&str, &str); 3] =
    [("c", "libc.so.6"), ("dl", "libdl.so.2"), ("pthread", "libpthread.so.0")];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let folder = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    let link = |argument: &str| println!("cargo::rustc-cdylib-link-arg={argument}");
    link(&format!("-L{}", folder.display()));
    link("-Wl,--no-as-needed");
    for (name, soname) in SYSTEM_LIBRARIES {
        let status = (cc::Build::new().get_compiler().to_command())
            .args(["-shared", "-nostdlib", "-x", "c", "/dev/null", "-o"])
            .arg(folder.join(format!("lib{name}.so")))
            .arg(format!("-Wl,-soname,{soname}"))
            .status();
        assert!(status.is_ok_and(|status| status.success()), "cannot build a stand-in {soname}");
        link(&format!("-l{name}"));
    }
    // Before 2.33 these are not in the shared C library. The library needs no file's metadata.
    for function in ["stat64", "fstat64"] {
        link(&format!("-Wl,--defsym={function}=gpuwhy_unavailable"));
    }
    // CUPTI and the job keep pointers into the library.
    link("-Wl,-z,nodelete");
}
