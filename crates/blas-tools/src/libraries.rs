//! Finds the files of the CPU's BLAS and of cuBLAS.

use std::path::{Path, PathBuf};

use gpuwhy_blas_core::settings;
use gpuwhy_host::libraries::toolkit_files;
use gpuwhy_host::python::Environment;
use gpuwhy_sys::Machine;
use gpuwhy_sys::loader::Loader;
use gpuwhy_sys::machine::{list, list_paths};
use itertools::Itertools;

const SYSTEM: [&str; 2] = ["libblas.so.3", "liblapack.so.3"];
/// Fedora's R and NumPy use the first, and other programs are linked to the second by its own name.
const OTHERS: [&str; 2] = ["libflexiblas.so.3", "libopenblas.so.0"];
/// Where an R that bundles its BLAS keeps it, relative to the folder of the `R` executable.
const R_FOLDERS: [&str; 3] = ["../lib/R/lib", "../lib64/R/lib", "../lib"];

/// The BLAS and LAPACK libraries that R, Octave and the active Python environment would use.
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
        let bundled = |site: &PathBuf| ["numpy.libs", "scipy.libs"].map(|libs| site.join(libs));
        for folder in environment.site_packages.iter().flat_map(bundled) {
            let names = list(&folder).into_iter().filter(|name| name.contains("openblas"));
            files.extend(names.map(|name| folder.join(name)));
        }
    }
    for r in machine.search_path("PATH").iter().filter_map(|bin| bin.join("R").canonicalize().ok())
    {
        for folder in R_FOLDERS.map(|folder| r.with_file_name(folder)) {
            files.extend([folder.join("libRblas.so"), folder.join("libRlapack.so")]);
        }
    }
    files.into_iter().filter_map(|file| file.canonicalize().ok()).unique().collect()
}

/// Best first. The program's `loaded_files` reveal its Python environment, whose wheels come first.
pub fn cublas_files(loaded_files: &[PathBuf]) -> Vec<PathBuf> {
    let machine = Machine::current();
    let in_folder = |folder: PathBuf| list_paths(&folder, "libcublas.so.").into_iter().rev();
    if let Some(folder) = machine.folder(settings::CUDA) {
        return settings::cuda_library_folders(&folder).into_iter().flat_map(in_folder).collect();
    }
    let sites = loaded_files.iter().filter_map(|file| Some(Environment::site_of(file)?.into()));
    let wheels = Environment::new(PathBuf::new(), sites.unique().collect()).library_folders();
    let mut files: Vec<PathBuf> = wheels.into_iter().flat_map(in_folder).collect();
    files.extend(toolkit_files(&machine, "libcublas.so.1"));
    // Prefer a cuBLAS with cuSOLVER beside it: some packages install only the first.
    files.sort_by_key(|file| !has_cusolver(file));
    files
}

fn has_cusolver(cublas: &Path) -> bool {
    let folders = [".", "../../cusolver/lib"].map(|sub| cublas.with_file_name(sub));
    folders.iter().any(|folder| !list_paths(folder, "libcusolver.so.").is_empty())
}
