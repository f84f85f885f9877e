//! Where the CPU's BLAS, cuBLAS and NVBLAS are.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use gpuwhy_blas_core::settings;

use gpuwhy_host::libraries::toolkit_files;
use gpuwhy_host::python::Environment;
use gpuwhy_sys::Machine;
use gpuwhy_sys::loader::Loader;
use gpuwhy_sys::machine::list;

const SYSTEM: [&str; 2] = ["libblas.so.3", "liblapack.so.3"];
/// Fedora's R and NumPy use the first, and other programs are linked to the second by its own name.
const OTHERS: [&str; 2] = ["libflexiblas.so.3", "libopenblas.so.0"];
/// Of an R that was built without the system's BLAS, from the folder of its `bin/R`.
const OF_R: [&str; 3] = ["../lib/R/lib", "../lib64/R/lib", "../lib"];

/// Those that R, Octave and the active Python environment would use.
pub fn cpu_libraries(machine: &Machine) -> Vec<PathBuf> {
    let loader = Loader::new(machine);
    let by_loader = |names: [&str; 2]| -> Vec<PathBuf> {
        names.iter().filter_map(|name| Some(loader.find(name)?.0)).collect()
    };
    let mut files = by_loader(SYSTEM);
    if files.is_empty() {
        files.extend(by_loader(OTHERS).into_iter().take(1));
    }
    if let Some(environment) = Environment::active(machine) {
        files.extend(SYSTEM.map(|name| environment.prefix.join("lib").join(name)));
        let bundled = |site: &PathBuf| ["numpy.libs", "scipy.libs"].map(|own| site.join(own));
        for folder in environment.site_packages.iter().flat_map(bundled) {
            let names = list(&folder).into_iter().filter(|name| name.contains("openblas"));
            files.extend(names.map(|name| folder.join(name)));
        }
    }
    let path = machine.raw_variable("PATH").unwrap_or_default();
    for r in std::env::split_paths(&path).filter_map(|bin| bin.join("R").canonicalize().ok()) {
        let folders = OF_R.map(|way| r.with_file_name(way));
        files.extend(
            folders.iter().flat_map(|own| [own.join("libRblas.so"), own.join("libRlapack.so")]),
        );
    }
    let mut seen = HashSet::new();
    let real = files.into_iter().filter_map(|file| file.canonicalize().ok());
    real.filter(|file| seen.insert(file.clone())).collect()
}

/// Best first. `neighbours` are the program's loaded files, which show its Python environment.
pub fn cublas_files(neighbours: &[PathBuf]) -> Vec<PathBuf> {
    let machine = Machine::current();
    let in_folder = |folder: &Path| -> Vec<PathBuf> {
        let names = list(folder).into_iter().rev().filter(|name| name.starts_with("libcublas.so."));
        names.map(|name| folder.join(name)).collect()
    };
    if let Some(folder) = machine.folder(settings::CUDA) {
        return ["", "lib64", "lib"].iter().flat_map(|way| in_folder(&folder.join(way))).collect();
    }
    let mut sites: Vec<PathBuf> = Vec::new();
    for site in neighbours.iter().filter_map(|file| Environment::site_of(file)) {
        sites.extend((!sites.iter().any(|known| known == site)).then(|| site.to_owned()));
    }
    let wheels = Environment::new(PathBuf::new(), sites).library_folders();
    let mut files: Vec<PathBuf> = wheels.iter().flat_map(|folder| in_folder(folder)).collect();
    files.extend(toolkit_files(&machine, "libcublas.so.1"));
    // PyTorch and JAX bring both libraries, but other packages only cuBLAS.
    files.sort_by_key(|file| !has_cusolver(file));
    files
}

fn has_cusolver(cublas: &Path) -> bool {
    let folders = [".", "../../cusolver/lib"].map(|way| cublas.with_file_name(way));
    folders.iter().flat_map(|folder| list(folder)).any(|name| name.starts_with("libcusolver.so."))
}

pub(crate) fn nvblas_file(machine: &Machine) -> Option<PathBuf> {
    toolkit_files(machine, "libnvblas.so.1").into_iter().next()
}
