//! The stored result of `blas calibrate`: CPU and GPU times for one CPU library on one kind of
//! machine. docs/blas-engine.md describes the format.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::fingerprint;

/// Raised only for a change that an older reader would misread.
pub const FORMAT: u32 = 1;
const MAX_FILE_BYTES: u64 = 4 << 20;
/// This much of a library's start includes its ELF headers and its build id.
const FINGERPRINTED_BYTES: u64 = 4096;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Calibration {
    pub format: u32,
    pub time: String,
    pub processor: Processor,
    pub gpu: String,
    pub library: CpuLibrary,
    /// The time of a first small product, including the start of CUDA.
    pub start_seconds: f64,
    /// What loading cuSOLVER adds to that.
    pub solver_start_seconds: f64,
    pub routines: BTreeMap<String, Vec<Sample>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// m, n and k.
    pub dimensions: [usize; 3],
    pub cpu_seconds: f64,
    pub gpu_seconds: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Processor {
    pub model: String,
    /// The cores that the process may use.
    pub cores: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CpuLibrary {
    pub path: String,
    /// The same for a copy elsewhere, and different for another build.
    pub build: String,
    /// OpenBLAS's description of itself, and the kernels that it chose.
    pub configuration: Option<String>,
    pub kernels: Option<String>,
    pub threads: Option<usize>,
}

impl Processor {
    pub fn current() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { model: processor_model(), cores }
    }
}

/// /proc/cpuinfo would do, but some kernels take 20 ms to produce it.
#[cfg(target_arch = "x86_64")]
fn processor_model() -> String {
    use std::arch::x86_64::__cpuid;
    let words = (0x8000_0002..=0x8000_0004).map(__cpuid).flat_map(|r| [r.eax, r.ebx, r.ecx, r.edx]);
    let brand: Vec<u8> = words.flat_map(u32::to_le_bytes).take_while(|byte| *byte != 0).collect();
    // A virtual machine may give several generations one name.
    format!("{} ({:x})", String::from_utf8_lossy(&brand).trim(), __cpuid(1).eax)
}

#[cfg(not(target_arch = "x86_64"))]
fn processor_model() -> String {
    let register = "/sys/devices/system/cpu/cpu0/regs/identification/midr_el1";
    std::fs::read_to_string(register).unwrap_or_default().trim().to_owned()
}

/// Identifies a library's build by its size and a hash of its start.
pub fn build_of(file: &Path) -> Option<String> {
    let length = file.metadata().ok()?.len();
    Some(format!("{length}-{}", fingerprint(&read_start(file, FINGERPRINTED_BYTES).ok()?)))
}

pub(crate) fn read_start(file: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // Opening a pipe would block.
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    let mut bytes = Vec::new();
    File::open(file)?.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl Calibration {
    /// One made with more threads also applies, since it errs towards the CPU.
    fn applies_to(&self, processor: &Processor, library: &CpuLibrary) -> bool {
        let measured = &self.library;
        self.processor == *processor
            && measured.build == library.build
            && measured.configuration == library.configuration
            && measured.kernels == library.kernels
            && measured.threads >= library.threads
    }

    /// The name starts with the library's build, so that a job opens only the files that may apply.
    pub fn file_name(&self) -> String {
        let CpuLibrary { build, configuration, kernels, threads, .. } = &self.library;
        let Processor { model, cores } = &self.processor;
        let rest = serde_json::json!([model, cores, self.gpu, configuration, kernels, threads]);
        format!("{build}-{}.json", fingerprint(rest.to_string().as_bytes()))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let damaged = |error: serde_json::Error| format!("it is damaged: {error}");
        match serde_json::from_slice::<Header>(bytes).map_err(damaged)?.format {
            FORMAT => serde_json::from_slice(bytes).map_err(damaged),
            other => Err(format!("it has format {other}, and this release reads {FORMAT}")),
        }
    }
}

/// The files of `folders` whose names start with `prefix`, or why they cannot be used.
pub fn stored(folders: &[PathBuf], prefix: &str) -> Vec<(PathBuf, Result<Calibration, String>)> {
    let is_wanted = |name: &str| name.starts_with(prefix) && name.ends_with(".json");
    let entries = folders.iter().filter_map(|folder| folder.read_dir().ok()).flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_wanted));
    let mut files: Vec<PathBuf> = named.map(|entry| entry.path()).collect();
    files.sort();
    let read = |file: PathBuf| {
        let bytes = read_start(&file, MAX_FILE_BYTES).map_err(|_| "it cannot be read".to_owned());
        (file, bytes.and_then(|bytes| Calibration::parse(&bytes)))
    };
    files.into_iter().map(read).collect()
}

/// The calibrations that apply, for any GPU: the closest thread count first, then the newest.
pub fn applicable(folders: &[PathBuf], cpu: &Processor, library: &CpuLibrary) -> Vec<Calibration> {
    let readable = stored(folders, &library.build).into_iter().filter_map(|(_, read)| read.ok());
    let mut found: Vec<_> = readable.filter(|stored| stored.applies_to(cpu, library)).collect();
    found.sort_by(|a, b| a.library.threads.cmp(&b.library.threads).then(b.time.cmp(&a.time)));
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &[u8] = include_bytes!("../../../tests/fixtures/blas-calibration-1.json");

    #[test]
    fn format_1_is_read_and_a_newer_or_damaged_file_is_refused() {
        assert!(!Calibration::parse(FORMAT_1).unwrap().routines["dgemm"].is_empty());
        assert!(Calibration::parse(b"{\"format\": 2}").unwrap_err().contains("format 2"));
        assert!(Calibration::parse(&FORMAT_1[..99]).unwrap_err().contains("damaged"));
    }

    #[test]
    fn it_applies_to_the_same_build_and_cpu_with_no_more_threads() {
        let library = |build: &str, threads| CpuLibrary {
            build: build.to_owned(),
            threads: Some(threads),
            ..Default::default()
        };
        let stored = Calibration { library: library("a", 8), ..Default::default() };
        let applies =
            |build, threads| stored.applies_to(&stored.processor, &library(build, threads));
        assert!(applies("a", 8) && applies("a", 1) && !applies("a", 9) && !applies("b", 8));
        assert!(!stored.applies_to(&Processor::current(), &stored.library));
    }
}
