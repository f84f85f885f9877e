//! The CUDA libraries that a job started from this shell would load.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use gpuwhy_evidence::{
    Evidence, Fact, Library, Message, MessageKind, Quote, Toolkit, ToolkitRole, Version,
};
use gpuwhy_sys::loader::{BY_LIBRARY_PATH, BY_PRELOAD, Loader};
use gpuwhy_sys::machine::{Machine, list, list_paths, read_start, read_text};
use itertools::Itertools;

use crate::HostEvidence;
use crate::python::Environment;

/// The toolkit's libraries, each with the PyPI package that ships it.
pub const TOOLKIT_LIBRARIES: [(&str, &str); 11] = [
    ("libcudart", "nvidia_cuda_runtime"),
    ("libcublas", "nvidia_cublas"),
    ("libcublasLt", "nvidia_cublas"),
    ("libcudnn", "nvidia_cudnn"),
    ("libnccl", "nvidia_nccl"),
    ("libnvJitLink", "nvidia_nvjitlink"),
    ("libnvrtc", "nvidia_cuda_nvrtc"),
    ("libcurand", "nvidia_curand"),
    ("libcufft", "nvidia_cufft"),
    ("libcusolver", "nvidia_cusolver"),
    ("libcusparse", "nvidia_cusparse"),
];
pub const FOUND_IN_PYTHON: &str = "the Python environment";
/// Stubs are tens of kilobytes; the real libraries are megabytes.
const MAX_STUB_BYTES: u64 = 512 << 10;

pub(crate) fn gather(machine: &Machine) -> HostEvidence {
    let HostEvidence { mut evidence, mut host } = HostEvidence::default();
    let loader = Loader::new(machine);
    driver_libraries(&loader, &mut evidence);
    let environment = Environment::active(machine);
    toolkit_libraries(&loader, environment.as_ref(), &mut evidence);
    evidence.nvblas = crate::nvblas::gather(machine);
    evidence.toolkits.extend(installed_toolkit(machine));
    if let Some(environment) = environment {
        describe_torch(&environment, &mut evidence);
        host.python_environment = Some(environment.prefix.display().to_string());
    }
    HostEvidence { evidence, host }
}

pub fn describe_torch(environment: &Environment, evidence: &mut Evidence) {
    let source = environment.prefix.display().to_string();
    if let Some(version) = environment.version_of("torch") {
        let quote = Quote::new(&source, format!("torch {version}"));
        evidence.versions.insert("torch".to_owned(), Fact::new(version, quote));
    }
    let Some((cuda, file)) = environment.torch_cuda() else { return };
    let value = cuda.as_ref().map_or("None".to_owned(), Version::to_string);
    let quote = Quote::new(file.display().to_string(), format!("cuda = {value}"));
    match cuda {
        Some(version) => evidence.add_toolkit(Toolkit { version, role: ToolkitRole::Built, quote }),
        None => evidence.add_message(Message::new(MessageKind::BuiltWithoutCuda, quote)),
    }
}

fn driver_libraries(loader: &Loader, evidence: &mut Evidence) {
    let fact = |library: &Library| {
        // Under WSL the files are numbered 1.1, whatever the driver.
        let version = library.version.clone().filter(|version| version.major() >= 100)?;
        Some(Fact::new(version, library.quote.clone()))
    };
    let find = |name| loader.find(name).map(|(file, found_by)| describe(name, &file, found_by));
    let [libcuda, nvml] = ["libcuda.so.1", "libnvidia-ml.so.1"].map(|name| {
        let quote = Quote::new("loader", format!("{name} => not found"));
        find(name).unwrap_or(Library { name: name.to_owned(), quote, ..Library::default() })
    });
    (evidence.driver.libcuda_version, evidence.driver.nvml_version) = (fact(&libcuda), fact(&nvml));
    evidence.libraries.extend([libcuda, nvml]);
    // Some programs load the unversioned names, and can get the toolkit's stubs that way.
    let unversioned = ["libcuda.so", "libnvidia-ml.so"].into_iter().filter_map(find);
    evidence.libraries.extend(unversioned.filter(|library| library.stub));
}

/// The PyPI package for a toolkit library's soname, such as `libcublas.so.12`.
fn package_of(name: &str) -> Option<&'static str> {
    let (stem, number) = name.split_once(".so.")?;
    // Up to CUDA 11 the runtime's name has a minor version.
    let is_soname =
        number.parse::<u8>().is_ok() || stem == "libcudart" && number.matches('.').count() == 1;
    let (_, package) = TOOLKIT_LIBRARIES.iter().find(|(known, _)| *known == stem)?;
    is_soname.then_some(package)
}

fn toolkit_libraries(loader: &Loader, environment: Option<&Environment>, evidence: &mut Evidence) {
    let mut in_wheels: BTreeMap<String, PathBuf> = BTreeMap::new();
    for folder in environment.map(Environment::library_folders).unwrap_or_default() {
        for name in list(&folder).into_iter().filter(|name| package_of(name).is_some()) {
            in_wheels.entry(name.clone()).or_insert_with(|| folder.join(name));
        }
    }
    let names = loader.names().filter(|name| package_of(name).is_some());
    for name in names.chain(in_wheels.keys().cloned()).collect::<BTreeSet<String>>() {
        let bundled = in_wheels.get(&name).map(|file| {
            let library = describe(&name, file, FOUND_IN_PYTHON);
            let version = library.version.or_else(|| environment?.version_of(package_of(&name)?));
            Library { version, ..library }
        });
        let system = loader.find(&name).map(|(file, found_by)| describe(&name, &file, found_by));
        // A wheel's RUNPATH is searched after these two variables, and before the system's folders.
        let found_by = system.as_ref().and_then(|library| library.found_by.as_deref());
        let overrides = matches!(found_by, Some(BY_PRELOAD | BY_LIBRARY_PATH));
        let picked = match (system, bundled) {
            (Some(system), Some(bundled)) if overrides && system.path != bundled.path => {
                Library { shadows: Some(Box::new(bundled)), ..system }
            }
            (_, Some(library)) | (Some(library), None) => library,
            (None, None) => continue,
        };
        let key = picked.stem().trim_start_matches("lib").to_owned();
        if let Some(version) = picked.version.clone()
            && ["cudnn", "nccl", "cublas"].contains(&key.as_str())
            && (in_wheels.contains_key(&name) || !evidence.versions.contains_key(&key))
        {
            evidence.versions.insert(key, Fact::new(version, picked.quote.clone()));
        }
        evidence.libraries.push(picked);
    }
}

pub fn describe(name: &str, file: &Path, found_by: &str) -> Library {
    let real = file.canonicalize().unwrap_or_else(|_| file.to_owned());
    let path = real.display().to_string();
    let version = path.rsplit_once(".so.").and_then(|(_, number)| number.parse::<Version>().ok());
    let is_small = real.metadata().is_ok_and(|metadata| metadata.len() < MAX_STUB_BYTES);
    let says_stub = || {
        read_start(&real, MAX_STUB_BYTES)
            .is_some_and(|bytes| memchr::memmem::find(&bytes, b"stub library").is_some())
    };
    let is_driver = name.starts_with("libcuda.") || name.starts_with("libnvidia-ml.");
    Library {
        name: name.to_owned(),
        version: version.filter(|version| version.precision() > 1),
        found_by: Some(found_by.to_owned()),
        stub: path.contains("/stubs/") || is_driver && is_small && says_stub(),
        shadows: None,
        quote: Quote::new(found_by, format!("{name} => {path}")),
        path: Some(path),
    }
}

/// The toolkit of the nvcc on the path, of CUDA_HOME, or in the usual place.
fn installed_toolkit(machine: &Machine) -> Option<Toolkit> {
    let path = machine.search_path("PATH");
    let nvcc = path.iter().find_map(|folder| folder.join("nvcc").canonicalize().ok());
    let home = nvcc.and_then(|nvcc| Some(nvcc.parent()?.parent()?.to_owned()));
    let home = home.or(machine.folder("CUDA_HOME")).unwrap_or(machine.path("/usr/local/cuda"));
    let header = home.join("include/cuda.h");
    let text = read_text(&header)?;
    let definition = text.lines().find_map(|line| line.strip_prefix("#define CUDA_VERSION"))?;
    let number = definition.trim().parse().ok()?;
    let version = Version::from_cuda_integer(number);
    let quote = Quote::new(header.display().to_string(), format!("CUDA {version}"));
    Some(Toolkit { version, role: ToolkitRole::Compiler, quote })
}

/// The libraries whose names start with `prefix`: first the Python environment's, then the loader's,
/// then those of the installed toolkits. In each folder, newer versions come first.
pub fn toolkit_files(machine: &Machine, prefix: &str) -> Vec<PathBuf> {
    let in_folder = |folder: PathBuf| list_paths(&folder, prefix).into_iter().rev();
    let wheels =
        Environment::active(machine).into_iter().flat_map(|python| python.library_folders());
    let loader = Loader::new(machine);
    let names = loader.names().filter(|name| name.starts_with(prefix));
    let by_loader = names.filter_map(|name| Some(loader.find(&name)?.0));
    let toolkits = (["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(|name| machine.folder(name)))
        .chain([machine.path("/usr/local/cuda"), machine.path("/opt/cuda")])
        .chain(list_paths(&machine.path("/usr/local"), "cuda").into_iter().rev())
        .flat_map(|home| ["lib64", "extras/CUPTI/lib64"].map(|folder| home.join(folder)));
    let all = wheels.flat_map(in_folder).chain(by_loader).chain(toolkits.flat_map(in_folder));
    all.filter_map(|file| file.canonicalize().ok()).unique().collect()
}
