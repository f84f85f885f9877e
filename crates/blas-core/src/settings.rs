//! The environment variables that configure the library. docs/blas.md lists the public ones.

use std::path::{Path, PathBuf};

pub const OFFLOAD: &str = "GPUWHY_BLAS_OFFLOAD";
pub const REPRODUCIBLE: &str = "GPUWHY_BLAS_REPRODUCIBLE";
pub const DEVICES: &str = "GPUWHY_BLAS_DEVICES";
pub const DISABLE: &str = "GPUWHY_BLAS_DISABLE";
pub const THREADS: &str = "GPUWHY_BLAS_THREADS";
pub const MEMORY_MIB: &str = "GPUWHY_BLAS_MEMORY_MIB";
pub const IDLE_SECONDS: &str = "GPUWHY_BLAS_IDLE_SECONDS";
pub const LOG: &str = "GPUWHY_BLAS_LOG";
pub const TRACE: &str = "GPUWHY_BLAS_TRACE";
const CALIBRATIONS: &str = "GPUWHY_BLAS_CALIBRATIONS";
pub const CUDA: &str = "GPUWHY_BLAS_CUDA";

/// These two are set by the executable.
pub const SERVER: &str = "GPUWHY_BLAS_SERVER";
pub const RECORD: &str = "GPUWHY_BLAS_RECORD";

pub fn path(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Trimmed and in lower case.
pub fn text(name: &str) -> Option<String> {
    Some(path(name)?.to_string_lossy().trim().to_lowercase())
}

pub fn number(name: &str) -> Option<u64> {
    text(name)?.parse().ok()
}

pub fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| !["0", "no", "false", "off"].contains(&value.as_str()))
}

/// Where the libraries may be, given the folder that `CUDA` names.
pub fn cuda_library_folders(named: &Path) -> [PathBuf; 3] {
    ["", "lib64", "lib"].map(|sub| named.join(sub))
}

pub fn cache_folder() -> Option<PathBuf> {
    let of_home = || Some(path("HOME")?.join(".cache"));
    let base = path("XDG_CACHE_HOME").filter(|folder| folder.is_absolute()).or_else(of_home)?;
    Some(base.join("gpuwhy"))
}

/// Where this user's calibrations are written.
pub fn calibration_folder() -> Option<PathBuf> {
    path(CALIBRATIONS).or_else(|| Some(cache_folder()?.join("blas")))
}
