//! The settings from environment variables and nvblas.conf. They are read at the first BLAS call,
//! so that a script can still set the variables.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use gpuwhy_blas_core::nvblas::{self, Config};
use gpuwhy_blas_core::record::Event;
use gpuwhy_blas_core::settings::{self as variables, is_on, number, path, text};
use gpuwhy_blas_core::{INSTALLED_SERVER, Routine};
use once_cell::race::OnceBox;

/// More copy threads than this would only wait for PCIe.
const MAX_THREADS: u64 = 64;
const MAX_DEFAULT_THREADS: usize = 16;
/// For tests: a shorter timeout, in milliseconds.
const TIMEOUT_VARIABLE: &str = "GPUWHY_TEST_DEADLINE_MS";
/// Loading cuBLAS from a network file system can take most of this.
const TIMEOUT: Duration = Duration::from_secs(60);

static SETTINGS: OnceBox<Settings> = OnceBox::new();
static STARTING_FOLDER: OnceBox<PathBuf> = OnceBox::new();
static NVBLAS_FILE_AT_START: OnceBox<PathBuf> = OnceBox::new();

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Auto,
    Always,
    Never,
}

pub(crate) struct Settings {
    pub(crate) mode: Mode,
    pub(crate) is_reproducible: bool,
    pub(crate) devices: Vec<u32>,
    /// They come from an nvblas.conf, whose GPUs share a large call.
    pub(crate) spreads: bool,
    pub(crate) has_nvblas_file: bool,
    threads: Option<usize>,
    pub(crate) log: Option<PathBuf>,
    pub(crate) traces: bool,
    pub(crate) disabled: Vec<Routine>,
    /// From an nvblas.conf.
    pub(crate) cpu_library: Option<String>,
    /// The gpuwhy executable that runs the GPU process.
    pub(crate) server: PathBuf,
    /// How long the GPU process may go without progress.
    pub(crate) timeout: Duration,
}

/// NVBLAS looks for nvblas.conf in the folder that the program starts in. That file names a library
/// to load, so it is ignored if it belongs to another user than this one or root.
pub(crate) fn remember_starting_folder() {
    std::env::current_dir().into_iter().for_each(|dir| drop(STARTING_FOLDER.set(Box::new(dir))));
    let user = rustix::process::geteuid().as_raw();
    let found = std::fs::symlink_metadata(nvblas::DEFAULT_FILE);
    if found.is_ok_and(|file| [0, user].contains(&file.uid()))
        && let Ok(file) = std::path::absolute(nvblas::DEFAULT_FILE)
    {
        drop(NVBLAS_FILE_AT_START.set(Box::new(file)));
    }
}

impl Settings {
    pub(crate) fn get() -> &'static Self {
        SETTINGS.get_or_init(|| Box::new(Self::read()))
    }

    /// Including the calling thread. One core is left for the GPU process.
    pub(crate) fn copy_threads(&self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        self.threads.unwrap_or_else(|| (cores() - 1).clamp(1, MAX_DEFAULT_THREADS))
    }

    pub(crate) fn read() -> Self {
        let from_start =
            |file: PathBuf| STARTING_FOLDER.get().cloned().unwrap_or_default().join(file);
        let named_file = path(nvblas::FILE_VARIABLE).map(from_start);
        let file = named_file.as_ref().or(NVBLAS_FILE_AT_START.get());
        let nvblas = file.and_then(|file| Config::read(file).ok()).unwrap_or_default();
        let devices = text(variables::DEVICES).map(|list| nvblas::parse_gpus(&list));
        let mode = match text(variables::OFFLOAD).as_deref() {
            // With an invalid list, any GPU might be one that the user meant to keep free.
            _ if devices == Some(None) => {
                let problem = format!("{} takes CUDA's numbers, such as 0,1", variables::DEVICES);
                crate::record_event(|| Event::Problem(problem));
                Mode::Never
            }
            None | Some("auto") => Mode::Auto,
            Some("always") => Mode::Always,
            Some(_) => Mode::Never,
        };
        let disabled = text(variables::DISABLE).unwrap_or_default();
        let named = disabled.split([',', ' ']).filter_map(Routine::named);
        let log = path(variables::LOG).or(nvblas.log_file.map(PathBuf::from));
        let installed = crate::library_folder().join(INSTALLED_SERVER);
        let server = if installed.exists() { Some(installed) } else { path(variables::SERVER) };
        Self {
            mode,
            is_reproducible: is_on(variables::REPRODUCIBLE),
            spreads: devices.is_none() && (nvblas.lists_all_gpus || nvblas.gpus.len() > 1),
            has_nvblas_file: file.is_some(),
            devices: devices.flatten().unwrap_or(nvblas.gpus),
            threads: number(variables::THREADS).map(|count| count.clamp(1, MAX_THREADS) as usize),
            log: log.map(from_start),
            traces: is_on(variables::TRACE) || nvblas.trace,
            server: server.unwrap_or_else(|| "gpuwhy".into()),
            timeout: number(TIMEOUT_VARIABLE).map_or(TIMEOUT, Duration::from_millis),
            disabled: named.chain(nvblas.disabled).collect(),
            cpu_library: nvblas.cpu_library,
        }
    }
}
