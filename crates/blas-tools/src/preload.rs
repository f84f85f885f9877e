//! Lays out the BLAS library for a child, and reads what it recorded.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuwhy_blas_core::calibration::CpuLibrary;
use gpuwhy_blas_core::record::{Event, Outcome, Record};
use gpuwhy_blas_core::{LIBRARY_FILE, Routine, fingerprint, settings};
use gpuwhy_evidence::{Blas, BlasGpu, BlasLibrary, BlasRoutine, CpuCalls, CpuReason};

use gpuwhy_sys::Machine;
use gpuwhy_sys::private_folder::{PrivateFolder, allows_code, exposes_root, is_ours};

/// The loader splits LD_PRELOAD at the first two, and expands the third.
const UNFIT_IN_PRELOAD: [u8; 3] = *b" :$";
const MAX_PROBLEMS: usize = 8;

pub(crate) struct Preload {
    pub(super) folder: PrivateFolder,
    pub(super) library: PathBuf,
    pub(super) record: Record,
}

impl Preload {
    pub(crate) fn new(machine: &Machine, library: &[u8]) -> io::Result<Self> {
        PrivateFolder::anywhere(machine, |mut folder| {
            let library = cached(library).or_else(|_| {
                fit_for_preloading(folder.path())?;
                folder.add_library(LIBRARY_FILE, library)
            })?;
            Ok(Self { record: Record::create(folder.path())?, library, folder })
        })
    }

    /// Where the library finds its GPU process and its record.
    pub(super) fn introduce(&self, command: &mut Command) -> io::Result<()> {
        command.env(settings::SERVER, std::env::current_exe()?);
        command.env(settings::RECORD, self.folder.path());
        Ok(())
    }

    /// It takes the place of NVBLAS, and of an installed copy.
    pub(super) fn ld_preload(&self, machine: &Machine) -> OsString {
        let mut value = self.library.clone().into_os_string();
        let old = machine.variable("LD_PRELOAD").unwrap_or_default();
        let is_kept = |entry: &&str| {
            !entry.is_empty() && !entry.contains("libnvblas.so") && !entry.ends_with(LIBRARY_FILE)
        };
        value.extend(
            old.split([':', ' '])
                .filter(is_kept)
                .map(|entry| format!(":{entry}").into())
                .collect::<Vec<OsString>>(),
        );
        value
    }

    pub(super) fn gpu_calls(&self, routine: Routine) -> u64 {
        let outcomes = self.record.totals(routine.index()).outcomes;
        outcomes.iter().find(|(outcome, ..)| *outcome == Outcome::Gpu).map_or(0, |total| total.1)
    }

    /// Whether the GPU failed, or could not be started.
    pub(super) fn has_given_up(&self) -> bool {
        let mut all = self.routines().into_iter().flat_map(|routine| routine.on_cpu);
        all.any(|calls| matches!(calls.reason, CpuReason::NoGpu | CpuReason::Failed))
    }

    /// The libraries, the GPU and the problems.
    pub(super) fn observations(&self) -> Blas {
        let (mut blas, events) = (Blas::default(), self.record.events());
        for event in &events {
            match event {
                Event::Library(own)
                    if blas.libraries.iter().all(|known| known.path != own.path) =>
                {
                    blas.libraries.push(library(own));
                }
                Event::Started { gpu, seconds } if blas.gpu.is_none() => {
                    let (name, cublas) = (gpu.name.clone(), gpu.cublas.clone());
                    blas.gpu =
                        Some(BlasGpu { name, device: gpu.device, cublas, start_seconds: *seconds });
                }
                Event::Problem(text) if blas.problems.len() < MAX_PROBLEMS => {
                    blas.problems.push(text.clone());
                }
                _ => {}
            }
        }
        for event in &events {
            let Event::Weighed { path, calibrated_gpus } = event else { continue };
            let is_used = |name: &String| blas.gpu.as_ref().is_none_or(|gpu| gpu.name == *name);
            let is_calibrated = calibrated_gpus.iter().any(is_used);
            for own in blas.libraries.iter_mut().filter(|own| own.path == *path) {
                own.calibrated = Some(own.calibrated.unwrap_or(true) && is_calibrated);
            }
        }
        blas
    }

    pub(super) fn routines(&self) -> Vec<BlasRoutine> {
        let describe = |(index, routine): (usize, Routine)| {
            let totals = self.record.totals(index);
            let [smallest, largest] = [totals.smallest, totals.largest]
                .map(|own| own.map(|dimensions| dimensions.map(|size| size as u64)));
            let mut row =
                BlasRoutine { name: routine.to_string(), smallest, largest, ..Default::default() };
            for (outcome, calls, seconds) in totals.outcomes {
                row.calls = row.calls.saturating_add(calls);
                match reason(outcome) {
                    Some(reason) => row.on_cpu.push(CpuCalls { reason, calls, seconds }),
                    None => (row.gpu_calls, row.gpu_seconds) = (calls, seconds),
                }
            }
            row
        };
        Routine::all().enumerate().map(describe).filter(|row| row.calls > 0).collect()
    }
}

pub(super) fn library(own: &CpuLibrary) -> BlasLibrary {
    let CpuLibrary { path, configuration, kernels, threads, .. } = own.clone();
    let threads = threads.map(|threads| threads as u64);
    BlasLibrary { path, configuration, kernels, threads, calibrated: None }
}

fn reason(outcome: Outcome) -> Option<CpuReason> {
    Some(match outcome {
        Outcome::Gpu => return None,
        Outcome::TooSmall => CpuReason::TooSmall,
        Outcome::StartUp => CpuReason::StartUp,
        Outcome::NoGpu => CpuReason::NoGpu,
        Outcome::NoSolver => CpuReason::NoCusolver,
        Outcome::NoRoom => CpuReason::NoRoom,
        Outcome::Failed => CpuReason::Failed,
        Outcome::Forked => CpuReason::Forked,
        Outcome::Disabled => CpuReason::Disabled,
        Outcome::Invalid => CpuReason::Invalid,
        Outcome::Singular => CpuReason::Singular,
        Outcome::Precision => CpuReason::Precision,
    })
}

fn fit_for_preloading(folder: &Path) -> io::Result<&Path> {
    let is_unfit = |byte: &u8| UNFIT_IN_PRELOAD.contains(byte);
    if folder.as_os_str().as_encoded_bytes().iter().any(is_unfit) {
        return Err(io::Error::other(format!("LD_PRELOAD cannot name {}", folder.display())));
    }
    Ok(folder)
}

/// In the user's cache it outlasts gpuwhy, as a job's background processes may.
fn cached(library: &[u8]) -> io::Result<PathBuf> {
    let cache = settings::cache_folder().ok_or(io::ErrorKind::NotFound)?;
    let folder = std::path::absolute(cache.join("lib").join(fingerprint(library)))?;
    let nearest = folder.ancestors().find_map(|own| own.metadata().ok());
    if nearest.is_none_or(|found| !is_ours(&found)) || exposes_root(&folder) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    std::fs::DirBuilder::new().recursive(true).mode(0o755).create(fit_for_preloading(&folder)?)?;
    if !allows_code(&folder) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let file = folder.join(LIBRARY_FILE);
    if !std::fs::read(&file).is_ok_and(|bytes| bytes == library) {
        let readable = PermissionsExt::from_mode(0o644);
        let mut new = tempfile::Builder::new().permissions(readable).tempfile_in(&folder)?;
        new.write_all(library)?;
        new.persist(&file)?;
    }
    Ok(file)
}
