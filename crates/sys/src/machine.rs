//! Access to a machine's system files and environment variables, which tests can replace.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;

/// For tests: a folder that stands in for `/` when /proc, /sys, /dev and /etc are read.
const ROOT_VARIABLE: &str = "GPUWHY_TEST_ROOT";
/// For tests: a shorter deadline, in milliseconds.
const DEADLINE_VARIABLE: &str = "GPUWHY_TEST_DEADLINE_MS";
const MAX_FILE_BYTES: u64 = 4 << 20;
/// The timeout for the driver and for network file systems. It leaves `check` under 10 s.
pub const TIMEOUT: Duration = Duration::from_secs(8);

/// The system files, and the environment of this process or of a job.
#[derive(Clone)]
pub struct Machine {
    root: PathBuf,
    job_variables: Option<Arc<BTreeMap<String, String>>>,
    /// False with `--no-kernel-log`.
    pub has_kernel_log: bool,
}

impl Machine {
    pub fn current() -> Self {
        let root = std::env::var_os(ROOT_VARIABLE).map_or_else(|| "/".into(), PathBuf::from);
        Self { root, job_variables: None, has_kernel_log: true }
    }

    /// For tests: a machine with only these files, which lasts as long as the folder.
    pub fn with_files(files: &[(&str, &str)]) -> (tempfile::TempDir, Self) {
        let root = tempfile::tempdir().unwrap();
        let machine = Self { root: root.path().to_owned(), ..Self::current() };
        for (name, text) in files {
            std::fs::create_dir_all(machine.path(name).parent().unwrap()).unwrap();
            std::fs::write(machine.path(name), text).unwrap();
        }
        (root, machine)
    }

    /// The same machine, with a job's variables in place of this process's.
    pub fn with_variables(&self, variables: BTreeMap<String, String>) -> Self {
        Self { job_variables: Some(Arc::new(variables)), ..self.clone() }
    }

    /// The host name.
    pub fn name(&self) -> Option<String> {
        self.read("/proc/sys/kernel/hostname")
    }

    /// How long the driver gets to answer.
    pub fn deadline(&self) -> Duration {
        let shorter = std::env::var(DEADLINE_VARIABLE).ok().and_then(|text| text.parse().ok());
        shorter.map_or(TIMEOUT, Duration::from_millis).min(TIMEOUT)
    }

    /// `usual`, except in tests, which get the full timeout so that a slow machine does not fail them.
    pub fn time_allowed(&self, usual: Duration) -> Duration {
        if self.is_real() { usual } else { self.deadline() }
    }

    pub fn is_real(&self) -> bool {
        self.root == Path::new("/")
    }

    pub fn path(&self, absolute: &str) -> PathBuf {
        under_root(&self.root, absolute)
    }

    pub fn read(&self, absolute: &str) -> Option<String> {
        read_text(&self.path(absolute))
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        self.raw_variable(name).map(|value| value.to_string_lossy().into_owned())
    }

    pub fn raw_variable(&self, name: &str) -> Option<OsString> {
        match &self.job_variables {
            Some(variables) => variables.get(name).map(OsString::from),
            None => std::env::var_os(name),
        }
    }

    /// The path in a variable, unless that is empty.
    pub fn folder(&self, name: &str) -> Option<PathBuf> {
        self.raw_variable(name).filter(|value| !value.is_empty()).map(PathBuf::from)
    }

    /// The folders in a variable such as PATH.
    pub fn search_path(&self, name: &str) -> Vec<PathBuf> {
        self.raw_variable(name).iter().flat_map(std::env::split_paths).collect()
    }

    pub fn uptime_seconds(&self) -> Option<f64> {
        self.read("/proc/uptime")?.split(' ').next()?.parse().ok()
    }
}

/// Takes an absolute path as relative to `root`.
pub fn under_root(root: &Path, absolute: &str) -> PathBuf {
    root.join(absolute.trim_start_matches('/'))
}

pub fn read_start(path: &Path, bytes: u64) -> Option<Vec<u8>> {
    crate::read_up_to(File::open(path).ok()?, bytes).ok()
}

/// Reads up to 4 MiB, and trims the white space around it.
pub fn read_text(path: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&read_start(path, MAX_FILE_BYTES)?).trim().to_owned())
}

/// The names in a folder, sorted; none if it cannot be read.
pub fn list(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).sorted().collect()
}

/// The paths in a folder whose names start with `prefix`, sorted.
pub fn list_paths(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let names = list(folder).into_iter().filter(|name| name.starts_with(prefix));
    names.map(|name| folder.join(name)).collect()
}
