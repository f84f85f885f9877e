//! Writes out the embedded BLAS library for a child process, and reads what it recorded.

use std::ffi::OsString;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuwhy_blas_core::calibration::CpuLibrary;
use gpuwhy_blas_core::protocol::Gpu;
use gpuwhy_blas_core::record::{Event, Record, Totals};
use gpuwhy_blas_core::{LIBRARY_FILE, Outcome, Routine, fingerprint, settings};
use gpuwhy_evidence::{Blas, BlasGpu, BlasLibrary, BlasRoutine, CpuCalls, CpuReason};
use gpuwhy_sys::Machine;
use gpuwhy_sys::private_folder::{PrivateFolder, allows_exec, is_ours, is_unsafe_for_root};

const MAX_PROBLEMS: usize = 8;

pub(crate) struct Preload {
    pub(crate) folder: PrivateFolder,
    pub(crate) library: PathBuf,
    pub(crate) record: Record,
}

impl Preload {
    pub(crate) fn new(machine: &Machine, library: &[u8]) -> io::Result<Self> {
        PrivateFolder::create(machine, |mut folder| {
            let library = write_to_cache(library).or_else(|error| {
                log::debug!("the BLAS library cannot be kept in the cache folder: {error}");
                check_preloadable(folder.path())?;
                folder.add_library(LIBRARY_FILE, library)
            })?;
            log::debug!("the BLAS library is {}", library.display());
            Ok(Self { record: Record::create(folder.path())?, library, folder })
        })
    }

    /// Tells the library where this executable and the record are.
    pub(crate) fn configure(&self, command: &mut Command) -> io::Result<()> {
        command.env(settings::SERVER, std::env::current_exe()?);
        command.env(settings::RECORD, self.folder.path());
        Ok(())
    }

    /// The user's LD_PRELOAD with this library first, and without NVBLAS or an installed copy.
    pub(crate) fn ld_preload(&self, machine: &Machine) -> OsString {
        let mut value = self.library.clone().into_os_string();
        let is_replaced =
            |entry: &str| entry.contains("libnvblas.so") || entry.ends_with(LIBRARY_FILE);
        let old = machine.variable("LD_PRELOAD").unwrap_or_default();
        let kept = old.split([':', ' ']).filter(|entry| !entry.is_empty() && !is_replaced(entry));
        kept.for_each(|entry| value.push(format!(":{entry}")));
        value
    }

    pub(crate) fn gpu_calls(&self, routine: Routine) -> u64 {
        let outcomes = self.record.totals(routine).outcomes;
        outcomes.iter().find(|(outcome, ..)| *outcome == Outcome::Gpu).map_or(0, |total| total.1)
    }

    /// Whether the GPU failed, or could not be started.
    pub(crate) fn has_given_up(&self) -> bool {
        let mut all = self.routines().into_iter().flat_map(|routine| routine.on_cpu);
        all.any(|calls| matches!(calls.reason, CpuReason::NoGpu | CpuReason::Failed))
    }

    /// The recorded events: the CPU libraries, the GPU and the problems.
    pub(crate) fn observations(&self) -> Blas {
        let (mut blas, events) = (Blas::default(), self.record.events());
        for event in events.clone() {
            match event {
                Event::Library(new) if blas.libraries.iter().all(|old| old.path != new.path) => {
                    blas.libraries.push(describe_library(new));
                }
                Event::Started(Gpu {
                    name, device, other_devices, cublas, start_seconds, ..
                }) => {
                    blas.gpu.get_or_insert(BlasGpu {
                        name,
                        device,
                        other_devices,
                        cublas,
                        start_seconds,
                    });
                }
                Event::Problem(text) if blas.problems.len() < MAX_PROBLEMS => {
                    blas.problems.push(text)
                }
                _ => {}
            }
        }
        // A library is calibrated if every routine that was estimated has curves for this GPU.
        for event in &events {
            let Event::Estimated { path, calibrated_gpus } = event else { continue };
            let is_used = |name: &String| blas.gpu.as_ref().is_none_or(|gpu| gpu.name == *name);
            let is_calibrated = calibrated_gpus.iter().any(is_used);
            for library in blas.libraries.iter_mut().filter(|library| library.path == *path) {
                library.calibrated = Some(library.calibrated.unwrap_or(true) && is_calibrated);
            }
        }
        blas
    }

    pub(crate) fn routines(&self) -> Vec<BlasRoutine> {
        let describe = |routine: Routine| {
            let Totals { outcomes, smallest, largest } = self.record.totals(routine);
            let mut row =
                BlasRoutine { name: routine.to_string(), smallest, largest, ..Default::default() };
            for (outcome, calls, seconds) in outcomes {
                row.calls = row.calls.saturating_add(calls);
                match outcome {
                    Outcome::Gpu => (row.gpu_calls, row.gpu_seconds) = (calls, seconds),
                    _ => row.on_cpu.push(CpuCalls { reason: cpu_reason(outcome), calls, seconds }),
                }
            }
            row
        };
        Routine::all().map(describe).filter(|row| row.calls > 0).collect()
    }
}

pub(crate) fn describe_library(library: CpuLibrary) -> BlasLibrary {
    let CpuLibrary { path, configuration, kernels, threads, .. } = library;
    let threads = threads.map(|threads| threads as u64);
    BlasLibrary { path, configuration, kernels, threads, calibrated: None }
}

/// The two types have the same names, but the preloaded library cannot depend on `evidence`.
fn cpu_reason(outcome: Outcome) -> CpuReason {
    serde_json::from_value(<&str>::from(outcome).into()).unwrap_or_default()
}

/// The loader splits LD_PRELOAD at spaces and colons, and expands `$`.
fn check_preloadable(folder: &Path) -> io::Result<()> {
    if folder.to_string_lossy().contains([' ', ':', '$']) {
        return Err(io::Error::other(format!("LD_PRELOAD cannot name {}", folder.display())));
    }
    Ok(())
}

/// The cache folder comes first, since a job's daemons may outlive gpuwhy's temporary folder.
fn write_to_cache(library: &[u8]) -> io::Result<PathBuf> {
    let cache = settings::cache_folder().ok_or(io::ErrorKind::NotFound)?;
    let folder = std::path::absolute(cache.join("lib").join(fingerprint(library)))?;
    // Nobody else may be able to replace the code that the job loads.
    let nearest = folder.ancestors().find_map(|ancestor| ancestor.metadata().ok());
    if nearest.is_none_or(|found| !is_ours(&found)) || is_unsafe_for_root(&folder) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    check_preloadable(&folder)?;
    std::fs::DirBuilder::new().recursive(true).mode(0o755).create(&folder)?;
    if !allows_exec(&folder) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let file = folder.join(LIBRARY_FILE);
    if !std::fs::read(&file).is_ok_and(|bytes| bytes == library) {
        crate::write_atomically(&file, library, 0o644)?;
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn every_outcome_but_the_gpu_is_a_known_reason() {
        for &outcome in Outcome::VARIANTS {
            assert_eq!(cpu_reason(outcome) == CpuReason::Unknown, outcome == Outcome::Gpu);
        }
    }
}
