//! What the environment and an nvblas.conf ask for. It is read at the first call, so that a script
//! can still set the variables.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use gpuwhy_blas_core::nvblas::{self, Config};
use gpuwhy_blas_core::record::Event;
use gpuwhy_blas_core::settings::{self as variables, is_on, number, path, text};
use gpuwhy_blas_core::{INSTALLED_SERVER, Routine};
use once_cell::race::OnceBox;

/// More threads than this copy no faster than a link carries.
const MAX_THREADS: u64 = 64;
/// For tests: a shorter deadline, in milliseconds.
const DEADLINE_VARIABLE: &str = "GPUWHY_TEST_DEADLINE_MS";
/// Loading cuBLAS from a network file system can take most of this.
const PATIENCE: Duration = Duration::from_secs(60);

static SETTINGS: OnceBox<Settings> = OnceBox::new();
static STARTING_FOLDER: OnceBox<PathBuf> = OnceBox::new();
static FILE_AT_START: OnceBox<PathBuf> = OnceBox::new();

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Auto,
    Always,
    Never,
}

pub(crate) struct Settings {
    pub mode: Mode,
    pub is_reproducible: bool,
    pub devices: Vec<u32>,
    pub threads: Option<usize>,
    pub log: Option<PathBuf>,
    pub traces: bool,
    pub disabled: Vec<Routine>,
    /// From an nvblas.conf.
    pub cpu_library: Option<String>,
    pub server: PathBuf,
    /// How long the GPU process may be silent.
    pub patience: Duration,
}

/// NVBLAS looks in the folder that the program starts in. The file names code to load, so another
/// user's is left alone.
pub(crate) fn note_starting_folder() {
    std::env::current_dir().into_iter().for_each(|own| drop(STARTING_FOLDER.set(Box::new(own))));
    // SAFETY: it takes nothing and cannot fail.
    let user = unsafe { libc::geteuid() };
    let found = std::fs::symlink_metadata(nvblas::DEFAULT_FILE);
    if found.is_ok_and(|file| [0, user].contains(&file.uid()))
        && let Ok(file) = std::path::absolute(nvblas::DEFAULT_FILE)
    {
        drop(FILE_AT_START.set(Box::new(file)));
    }
}

impl Settings {
    pub(crate) fn get() -> &'static Self {
        SETTINGS.get_or_init(|| Box::new(Self::read()))
    }

    fn read() -> Self {
        let from_start =
            |file: PathBuf| STARTING_FOLDER.get().cloned().unwrap_or_default().join(file);
        let file =
            path(nvblas::FILE_VARIABLE).map(from_start).or_else(|| FILE_AT_START.get().cloned());
        let nvblas = file.and_then(|file| Config::read(&file).ok()).unwrap_or_default();
        let devices = text(variables::DEVICES).map(|list| nvblas::parse_gpus(&list));
        let mode = match text(variables::OFFLOAD).as_deref() {
            // A value that makes no sense must not lead to a GPU that the user meant to spare.
            _ if devices == Some(None) => {
                let problem = format!("{} takes CUDA's numbers, such as 0,1", variables::DEVICES);
                crate::record().inspect(|record| record.add(&Event::Problem(problem)));
                Mode::Never
            }
            None | Some("auto") => Mode::Auto,
            Some("always") => Mode::Always,
            Some(_) => Mode::Never,
        };
        let disabled = text(variables::DISABLE).unwrap_or_default();
        let named = disabled.split([',', ' ']).filter_map(Routine::named);
        let log = path(variables::LOG).or_else(|| nvblas.log_file.clone().map(PathBuf::from));
        let installed =
            Some(crate::own_folder().join(INSTALLED_SERVER)).filter(|file| file.exists());
        Self {
            mode,
            is_reproducible: is_on(variables::REPRODUCIBLE),
            devices: devices.flatten().unwrap_or_else(|| nvblas.gpus.clone()),
            threads: number(variables::THREADS).map(|count| count.clamp(1, MAX_THREADS) as usize),
            log: log.map(from_start),
            traces: is_on(variables::TRACE) || nvblas.trace,
            server: installed
                .or_else(|| path(variables::SERVER))
                .unwrap_or_else(|| "gpuwhy".into()),
            patience: number(DEADLINE_VARIABLE).map_or(PATIENCE, Duration::from_millis),
            disabled: named.chain(nvblas.disabled).collect(),
            cpu_library: nvblas.cpu_library,
        }
    }
}
