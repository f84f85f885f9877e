//! Generates an `export!` line for each name of each routine, for src/entry.rs to include.

use std::path::PathBuf;

use gpuwhy_blas_core::{LIBRARY_FILE, Symbol};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let export =
        |(index, symbol): (usize, Symbol)| format!("export!({}, {index});\n", symbol.name());
    let exports: String = Symbol::all().enumerate().map(export).collect();
    let source = format!("pub(crate) const SYMBOLS: usize = {};\n{exports}", Symbol::all().count());
    let folder = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    std::fs::write(folder.join("exports.rs"), source).expect("OUT_DIR is writable");
    // `nodelete`, because the library's threads may outlive a dlclose.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,{LIBRARY_FILE}");
}
