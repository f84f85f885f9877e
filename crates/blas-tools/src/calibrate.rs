//! Measures each routine of a CPU library against the GPU, and stores the result.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gpuwhy_blas_core::calibration::{self, Calibration, Processor, Sample};
use gpuwhy_blas_core::cost::{Curves, SMALLEST_SIZE};
use gpuwhy_blas_core::{Call, Routine, Scalar, Shape};
use gpuwhy_evidence::{Blas, BlasCalibration, Crossover};

use super::preload;
use super::stopwatch::Task;
use super::timer::{OwnTimer, fits_in_memory};
use gpuwhy_host as host;
use gpuwhy_sys::Machine;

const SIZES: [usize; 13] =
    [SMALLEST_SIZE, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192];
/// A curve ends where the GPU is this much faster, since larger calls only add to its lead.
const CLEAR_WIN: f64 = 2.0;
/// It also ends where either side takes this long.
const LONGEST_SECONDS: f64 = 0.1;
/// Or where a skinny shape's matrices would be larger than this, which takes long to fill.
const MAX_SKINNY_BYTES: f64 = 128e6;
/// The commonest calls go on until the CPU takes this long, which puts it near its full speed. That
/// makes the saving of a large first call realistic.
const COMMON_SECONDS: f64 = 0.06;
const OTHER_SECONDS: f64 = 0.004;
const SECONDS_PER_SAMPLE: f64 = 0.004;

pub struct Calibrator<'a> {
    pub machine: &'a Machine,
    pub library: &'a [u8],
    pub folder: &'a Path,
    /// Also when a stored one still applies.
    pub is_forced: bool,
    /// In RFC 3339.
    pub time: String,
    pub on_routine: &'a dyn Fn(Routine),
}

impl Calibrator<'_> {
    /// Adds the library and its calibration to `blas`.
    pub fn calibrate(&self, cpu_library: &Path, blas: &mut Blas) -> Result<(), String> {
        let mut own = OwnTimer::start(self.machine, self.library, cpu_library, "always")?;
        let loaded = &own.timer.loaded;
        let routines: Vec<Routine> =
            loaded.routines.iter().filter(|(.., is_own)| *is_own).map(|own| own.0).collect();
        let first = *routines.first().ok_or("it only uses another library's routines")?;
        let mut calibration = Calibration {
            format: calibration::FORMAT,
            time: self.time.clone(),
            processor: Processor::current(),
            library: loaded.library.clone(),
            ..Calibration::default()
        };
        if blas.libraries.iter().any(|known| known.path == calibration.library.path) {
            return Ok(());
        }
        blas.libraries.push(preload::library(&calibration.library));

        let start = |own: &mut OwnTimer, routine| {
            let call = Shape::Square.call(routine, SMALLEST_SIZE);
            let ([_, laps], on_gpu) = own.time(&Task { call, with_cpu: true, seconds: 0.0 })?;
            Ok::<_, String>(on_gpu.then_some(laps.first_seconds))
        };
        let started = start(&mut own, first)?;
        let Some(gpu) = own.preload.observations().gpu else { return Err(obstacle(&own)) };
        calibration.gpu = gpu.name.clone();
        blas.gpu.get_or_insert(gpu);
        let file = self.folder.join(calibration.file_name());
        let stored = std::fs::read(&file).ok().and_then(|bytes| Calibration::parse(&bytes).ok());
        let is_whole = |stored: &Calibration| stored.routines.len() >= routines.len();
        if let Some(stored) = stored.filter(|stored| !self.is_forced && is_whole(stored)) {
            blas.calibrations.push(summary(&stored, &calibration.library.path, &file, true));
            return Ok(());
        }
        calibration.start_seconds =
            started.unwrap_or(gpuwhy_blas_core::cost::DEFAULT_START_SECONDS);
        if let Some(&solver) = routines[1..].iter().find(|routine| routine.family.is_lapack()) {
            calibration.solver_start_seconds = start(&mut own, solver)?.unwrap_or(0.0);
        }
        for routine in routines {
            (self.on_routine)(routine);
            let mut samples = Vec::new();
            for shape in Shape::all_of(routine.family) {
                samples.extend(self.curve(&mut own, routine, *shape)?);
            }
            calibration
                .routines
                .extend((!samples.is_empty()).then(|| (routine.to_string(), samples)));
        }
        // A GPU that failed on the way would leave routines that look as if it never won.
        if calibration.routines.is_empty() || own.preload.has_given_up() {
            return Err(obstacle(&own));
        }
        blas.problems.extend(own.preload.observations().problems);
        store(&calibration, &file)
            .map_err(|error| format!("cannot write {}: {error}", file.display()))?;
        blas.calibrations.push(summary(&calibration, &calibration.library.path, &file, false));
        Ok(())
    }

    /// The CPU's best time against the GPU's median.
    fn curve(
        &self,
        own: &mut OwnTimer,
        routine: Routine,
        shape: Shape,
    ) -> Result<Vec<Sample>, String> {
        let is_common = shape == Shape::Square && routine.scalar == Scalar::D;
        let enough = if is_common { COMMON_SECONDS } else { OTHER_SECONDS };
        let calls = SIZES.iter().map(|size| shape.call(routine, *size));
        let mut samples = Vec::new();
        let is_modest =
            |call: &Call| shape == Shape::Square || call.bytes(|_| true) < MAX_SKINNY_BYTES;
        for call in calls.take_while(|call| is_modest(call) && fits_in_memory(self.machine, call)) {
            let task = Task { call, with_cpu: true, seconds: SECONDS_PER_SAMPLE };
            let ([cpu, gpu], true) = own.time(&task)? else { break };
            let (cpu_seconds, gpu_seconds) = (cpu.best(), gpu.median());
            samples.push(Sample { dimensions: call.dimensions(), cpu_seconds, gpu_seconds });
            if cpu_seconds.max(gpu_seconds) > LONGEST_SECONDS
                || cpu_seconds > enough.max(CLEAR_WIN * gpu_seconds)
            {
                break;
            }
        }
        Ok(samples)
    }
}

fn obstacle(own: &OwnTimer) -> String {
    let problem = own.preload.observations().problems.pop();
    problem.unwrap_or_else(|| "the GPU took no call; it may be out of memory".to_owned())
}

/// In one step, since running jobs read the folder.
fn store(calibration: &Calibration, file: &Path) -> std::io::Result<()> {
    let folder = file.parent().unwrap_or(file);
    std::fs::create_dir_all(folder)?;
    let readable = PermissionsExt::from_mode(0o644);
    let mut new = tempfile::Builder::new().permissions(readable).tempfile_in(folder)?;
    new.write_all(&serde_json::to_vec(calibration)?)?;
    new.persist(file)?;
    Ok(())
}

fn summary(
    calibration: &Calibration,
    library: &str,
    file: &Path,
    was_current: bool,
) -> BlasCalibration {
    let crossover = |routine: Routine| {
        let curves = Curves::new(calibration, routine)?;
        let wins =
            |size: &usize| curves.estimate(&Shape::Square.call(routine, *size)).favours_gpu();
        let size = (SMALLEST_SIZE..=16_384).rev().step_by(32).take_while(wins).last();
        Some(Crossover { routine: routine.to_string(), size: size.map(|size| size as u64) })
    };
    BlasCalibration {
        library: library.to_owned(),
        file: file.display().to_string(),
        was_current,
        crossovers: Routine::all().filter_map(crossover).collect(),
    }
}

/// The libraries that have calibrations, but none for their present build on this CPU and GPU.
pub fn outdated_libraries(machine: &Machine, folder: &Path) -> Vec<PathBuf> {
    let stored = calibration::stored(&[folder.to_owned()], "");
    let stored: Vec<Calibration> = stored.into_iter().filter_map(|(_, read)| read.ok()).collect();
    let gpus = if stored.is_empty() { Vec::new() } else { host::gpus(machine).gpus };
    let names: Vec<String> = gpus.into_iter().filter_map(|gpu| gpu.name).collect();
    let model = Processor::current().model;
    // CUDA's name for a MIG slice goes on after the GPU's.
    let is_of_here = |own: &&Calibration| {
        own.processor.model == model && names.iter().any(|name| own.gpu.starts_with(name))
    };
    let is_outdated = |path: &PathBuf| {
        let Some(build) = calibration::build_of(path) else { return false };
        !names.is_empty() && !stored.iter().filter(is_of_here).any(|own| own.library.build == build)
    };
    let paths = stored.iter().map(|own| PathBuf::from(&own.library.path));
    paths.collect::<std::collections::BTreeSet<_>>().into_iter().filter(is_outdated).collect()
}
