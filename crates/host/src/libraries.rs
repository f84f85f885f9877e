//! The CUDA libraries that a job started from this shell would load.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use gpuwhy_evidence::{
    Evidence, Fact, Library, Message, MessageKind, Quote, Toolkit, ToolkitRole, Version,
};

use super::Observed;
use super::python::Environment;
use gpuwhy_sys::loader::{BY_LIBRARY_PATH, BY_PRELOAD, Loader};
use gpuwhy_sys::machine::{Machine, list, read_start, read_text};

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
pub const BY_ENVIRONMENT: &str = "the Python environment";
/// Stubs are tens of kilobytes; the real libraries are megabytes.
const MAX_STUB_BYTES: u64 = 512 << 10;

pub fn gather(machine: &Machine) -> Observed {
    let Observed { mut evidence, mut host } = Observed::default();
    let loader = Loader::new(machine);
    driver_libraries(&loader, &mut evidence);
    let environment = Environment::active(machine);
    toolkit_libraries(&loader, environment.as_ref(), &mut evidence);
    evidence.nvblas = super::nvblas::gather(machine);
    evidence.toolkits.extend(installed_toolkit(machine));
    if let Some(environment) = environment {
        describe_torch(&environment, &mut evidence);
        host.python_environment = Some(environment.prefix.display().to_string());
    }
    Observed { evidence, host }
}

pub fn describe_torch(environment: &Environment, evidence: &mut Evidence) {
    let source = environment.prefix.display().to_string();
    if let Some(version) = environment.version_of("torch") {
        let quote = Quote::new(&source, format!("torch {version}"));
        evidence.versions.insert("torch".to_owned(), Fact::new(version, quote));
    }
    if let Some((version, file)) = environment.torch_cuda() {
        let quote = |value: &str| Quote::new(file.display().to_string(), format!("cuda = {value}"));
        match version {
            Some(version) => evidence.add_toolkit(Toolkit {
                quote: quote(&version.to_string()),
                version,
                role: ToolkitRole::Built,
            }),
            None => {
                evidence.add_message(Message::new(MessageKind::BuiltWithoutCuda, quote("None")))
            }
        }
    }
}

fn driver_libraries(loader: &Loader, evidence: &mut Evidence) {
    let fact = |library: &Library| {
        // Under WSL the files are numbered 1.1, whatever the driver.
        let version = library.version.clone().filter(|version| version.major() >= 100)?;
        Some(Fact::new(version, library.quote.clone()))
    };
    let [libcuda, nvml] =
        ["libcuda.so.1", "libnvidia-ml.so.1"].map(|name| match loader.find(name) {
            Some((file, found_by)) => describe(name, &file, found_by),
            None => Library {
                name: name.to_owned(),
                quote: Quote::new("loader", format!("{name} => not found")),
                ..Library::default()
            },
        });
    (evidence.driver.libcuda_version, evidence.driver.nvml_version) = (fact(&libcuda), fact(&nvml));
    evidence.libraries.extend([libcuda, nvml]);
    // Some programs ask for the bare names, which a stubs folder has and a driver need not.
    for name in ["libcuda.so", "libnvidia-ml.so"] {
        let found = loader.find(name).map(|(file, found_by)| describe(name, &file, found_by));
        evidence.libraries.extend(found.filter(|library| library.stub));
    }
}

/// The package of a toolkit library's name as programs ask for it: `libcublas.so.12`.
fn package_of(name: &str) -> Option<&'static str> {
    let (stem, number) = name.split_once(".so.")?;
    // Up to CUDA 11 the runtime's name has a minor version.
    let is_soname =
        number.parse::<u8>().is_ok() || stem == "libcudart" && number.matches('.').count() == 1;
    TOOLKIT_LIBRARIES
        .iter()
        .find(|(known, _)| is_soname && *known == stem)
        .map(|(_, package)| *package)
}

fn toolkit_libraries(loader: &Loader, environment: Option<&Environment>, evidence: &mut Evidence) {
    let mut own: BTreeMap<String, PathBuf> = BTreeMap::new();
    for folder in environment.map(Environment::library_folders).unwrap_or_default() {
        for name in list(&folder).into_iter().filter(|name| package_of(name).is_some()) {
            own.entry(name.clone()).or_insert_with(|| folder.join(name));
        }
    }
    let names: BTreeSet<String> = loader
        .names()
        .filter(|name| package_of(name).is_some())
        .chain(own.keys().cloned())
        .collect();
    for name in names {
        let bundled = own.get(&name).map(|file| {
            let mut library = describe(&name, file, BY_ENVIRONMENT);
            library.version =
                library.version.or_else(|| environment?.version_of(package_of(&name)?));
            library
        });
        let system =
            loader.find(&name).map(|(file, found_by)| (describe(&name, &file, found_by), found_by));
        // A wheel's own search path comes after the two variables, and before the system's folders.
        let picked = match (system, bundled) {
            (Some((system, BY_PRELOAD | BY_LIBRARY_PATH)), Some(bundled))
                if system.path != bundled.path =>
            {
                Library { hides: Some(Box::new(bundled)), ..system }
            }
            (_, Some(library)) | (Some((library, _)), None) => library,
            (None, None) => continue,
        };
        let key = picked.stem().trim_start_matches("lib").to_owned();
        if let Some(version) =
            picked.version.clone().filter(|_| ["cudnn", "nccl", "cublas"].contains(&key.as_str()))
            && (own.contains_key(&name) || !evidence.versions.contains_key(&key))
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
        hides: None,
        quote: Quote::new(found_by, format!("{name} => {path}")),
        path: Some(path),
    }
}

/// The toolkit of the nvcc on the path, of CUDA_HOME, or in the usual place.
fn installed_toolkit(machine: &Machine) -> Option<Toolkit> {
    let of_nvcc = || {
        let path = machine.raw_variable("PATH")?;
        let nvcc = std::env::split_paths(&path)
            .find_map(|folder| folder.join("nvcc").canonicalize().ok())?;
        Some(nvcc.parent()?.parent()?.to_owned())
    };
    let home = of_nvcc()
        .or_else(|| machine.folder("CUDA_HOME"))
        .unwrap_or_else(|| machine.path("/usr/local/cuda"));
    let header = home.join("include/cuda.h");
    let text = read_text(&header)?;
    let number = text
        .lines()
        .find_map(|line| line.strip_prefix("#define CUDA_VERSION"))?
        .trim()
        .parse()
        .ok()?;
    let version = Version::from_cuda_integer(number);
    let quote = Quote::new(header.display().to_string(), format!("CUDA {version}"));
    Some(Toolkit { version, role: ToolkitRole::Compiler, quote })
}

/// The libraries whose names begin with `start`: those of the Python environment, of the loader, and
/// of the installed toolkits; newer ones first.
pub fn toolkit_files(machine: &Machine, start: &str) -> Vec<PathBuf> {
    let is_wanted = |name: &String| name.starts_with(start);
    let in_folder = |folder: PathBuf| {
        list(&folder).into_iter().rev().filter(is_wanted).map(move |name| folder.join(name))
    };
    let wheels =
        Environment::active(machine).map(|found| found.library_folders()).unwrap_or_default();
    let loader = Loader::new(machine);
    let by_loader = loader.names().filter(is_wanted).filter_map(|name| Some(loader.find(&name)?.0));
    let local = machine.path("/usr/local");
    let installed = list(&local).into_iter().rev().filter(|name| name.starts_with("cuda"));
    let toolkits = (["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(|name| machine.folder(name)))
        .chain([local.join("cuda"), machine.path("/opt/cuda")])
        .chain(installed.map(|name| local.join(name)))
        .flat_map(|home| ["lib64", "extras/CUPTI/lib64"].map(|folder| home.join(folder)));
    let all =
        wheels.into_iter().flat_map(in_folder).chain(by_loader).chain(toolkits.flat_map(in_folder));
    let mut seen = std::collections::HashSet::new();
    let real = all.filter_map(|file| file.canonicalize().ok());
    real.filter(|file| seen.insert(file.clone())).collect()
}
