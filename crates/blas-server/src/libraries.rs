//! Loads cuBLAS and cuSOLVER, from a toolkit or from NVIDIA's wheels.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use gpuwhy_cuda::MathLibrary;

use crate::Result;

/// Relative to cuBLAS's folder. Before CUDA 13 each library had a wheel and a folder of its own.
const NEARBY: [&str; 4] = [".", "../../nvjitlink/lib", "../../cusparse/lib", "../../cusolver/lib"];

pub(crate) struct Libraries {
    pub(crate) cublas: MathLibrary,
    pub(crate) cublas_file: PathBuf,
    cusolver: OnceLock<Result<MathLibrary>>,
}

impl Libraries {
    pub(crate) fn load(cublas_files: &[PathBuf], driver_major: u32) -> Result<Self> {
        let (cublas, cublas_file) = cublas(cublas_files, driver_major)?;
        Ok(Self { cublas, cublas_file, cusolver: OnceLock::new() })
    }

    /// Loaded when it is first needed.
    pub(crate) fn cusolver(&self) -> Result<&MathLibrary> {
        self.cusolver.get_or_init(|| cusolver(&self.cublas_file)).as_ref().map_err(String::clone)
    }
}

/// Loads the first of `files` that the driver supports. A cuBLAS's major version is its CUDA's.
fn cublas(files: &[PathBuf], driver_major: u32) -> Result<(MathLibrary, PathBuf)> {
    let mut reason = "cuBLAS was not found; `pip install nvidia-cublas nvidia-cusolver` or a CUDA toolkit has it".to_owned();
    let mut tried = BTreeSet::new();
    for file in files {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let Some(major) = name.split('.').nth(2).and_then(|major| major.parse::<u32>().ok()) else {
            continue;
        };
        if major > driver_major {
            reason = format!("{} needs a driver for CUDA {major}", file.display());
            continue;
        }
        // Try each version once: a second copy would bind to the first one's cuBLASLt.
        if tried.insert(major) {
            match load_beside(file, &["libcublasLt.so."], file) {
                Ok(library) => return Ok((library, file.clone())),
                Err(error) => reason = error,
            }
        }
    }
    Err(reason)
}

/// The one that was installed with that cuBLAS.
fn cusolver(cublas: &Path) -> Result<MathLibrary> {
    let file = nearby(cublas, "libcusolver.so.")
        .ok_or_else(|| format!("there is no cuSOLVER beside {}", cublas.display()))?;
    load_beside(cublas, &["libnvJitLink.so.", "libcusparse.so."], &file)
}

/// Loads the dependencies first, since their folders may not be on the library path.
fn load_beside(cublas: &Path, needed: &[&str], file: &Path) -> Result<MathLibrary> {
    for other in needed.iter().filter_map(|name| nearby(cublas, name)) {
        drop(MathLibrary::load(&other));
    }
    MathLibrary::load(file).map_err(|error| error.to_string())
}

fn nearby(cublas: &Path, start: &str) -> Option<PathBuf> {
    let folders = NEARBY.iter().filter_map(|path| cublas.parent()?.join(path).read_dir().ok());
    let files = folders.flatten().flatten();
    let named = files.filter(|file| file.file_name().to_string_lossy().starts_with(start));
    named.map(|file| file.path()).max()
}
