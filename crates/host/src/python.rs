//! The active venv or conda environment, read from its files without starting Python.

use std::path::{Path, PathBuf};

use gpuwhy_evidence::Version;

use gpuwhy_sys::machine::{Machine, list, read_text};

const SITE_FOLDERS: [&str; 2] = ["site-packages", "dist-packages"];

pub struct Environment {
    pub prefix: PathBuf,
    is_conda: bool,
    pub site_packages: Vec<PathBuf>,
    /// From the names of the `.dist-info` folders, in lower case with underscores.
    packages: Vec<(String, Version)>,
}

impl Environment {
    pub fn active(machine: &Machine) -> Option<Self> {
        let on_path = || {
            let path = machine.raw_variable("PATH")?;
            let bin =
                std::env::split_paths(&path).find(|folder| folder.join("python3").exists())?;
            // pip installs the system Python's packages under /usr/local.
            bin.parent().map(|prefix| {
                if prefix == Path::new("/usr") {
                    machine.path("/usr/local")
                } else {
                    prefix.to_owned()
                }
            })
        };
        let prefix = machine
            .folder("VIRTUAL_ENV")
            .or_else(|| machine.folder("CONDA_PREFIX"))
            .or_else(on_path)?;
        // `pip install --user` comes first, except in a venv.
        let user = machine
            .folder("HOME")
            .filter(|_| !prefix.join("pyvenv.cfg").exists())
            .map(|home| home.join(".local/lib"));
        let lib = prefix.join("lib");
        let pythons: Vec<String> =
            list(&lib).into_iter().filter(|name| name.starts_with("python3")).collect();
        let mut site_packages: Vec<PathBuf> = user
            .iter()
            .chain([&lib])
            .flat_map(|lib| pythons.iter().map(|python| lib.join(python)))
            .flat_map(|python| SITE_FOLDERS.map(|folder| python.join(folder)))
            .filter_map(|folder| folder.canonicalize().ok())
            .collect();
        site_packages.dedup();
        Some(Self::new(prefix, site_packages))
            .filter(|found| found.is_conda || !found.site_packages.is_empty())
    }

    /// The folder of packages that a file is in.
    pub fn site_of(file: &Path) -> Option<&Path> {
        file.ancestors().find(|folder| SITE_FOLDERS.iter().any(|name| folder.ends_with(name)))
    }

    pub fn new(prefix: PathBuf, site_packages: Vec<PathBuf>) -> Self {
        let names = site_packages.iter().flat_map(|folder| list(folder));
        let packages = names.filter_map(|name| package(&name)).collect();
        Self { is_conda: prefix.join("conda-meta").is_dir(), prefix, site_packages, packages }
    }

    /// The folders from which its packages load their CUDA libraries.
    pub fn library_folders(&self) -> Vec<PathBuf> {
        let mut folders = Vec::new();
        for site in &self.site_packages {
            let nvidia = site.join("nvidia");
            folders.extend(list(&nvidia).iter().map(|package| nvidia.join(package).join("lib")));
            folders.push(site.join("torch/lib"));
        }
        folders.extend(self.is_conda.then(|| self.prefix.join("lib")));
        folders
    }

    /// The version of `name`, or of `name_cu12`, `name_cuda12x` and the like.
    pub fn version_of(&self, name: &str) -> Option<Version> {
        let is_it = |package: &str| {
            package.strip_prefix(name).is_some_and(|rest| {
                rest.is_empty()
                    || rest.strip_prefix("_cu").is_some_and(|major| {
                        major.trim_start_matches("da").trim_end_matches('x').parse::<u8>().is_ok()
                    })
            })
        };
        let mut found = self.packages.iter().filter(|(package, _)| is_it(package));
        // With builds for two CUDA releases side by side, neither speaks for a given file.
        found.next().filter(|_| found.next().is_none()).map(|(_, version)| version.clone())
    }

    /// The CUDA release that PyTorch was built with, if any, and the file that says so.
    pub fn torch_cuda(&self) -> Option<(Option<Version>, PathBuf)> {
        self.site_packages.iter().map(|site| site.join("torch/version.py")).find_map(|file| {
            let text = read_text(&file)?;
            let line = text.lines().find(|line| line.starts_with("cuda"))?;
            Some((line.split(['\'', '"']).nth(1).and_then(|version| version.parse().ok()), file))
        })
    }
}

fn package(folder: &str) -> Option<(String, Version)> {
    let (name, version) = folder.strip_suffix(".dist-info")?.split_once('-')?;
    Some((name.to_ascii_lowercase(), version.split('+').next()?.parse().ok()?))
}
