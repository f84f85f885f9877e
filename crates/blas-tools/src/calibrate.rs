//! Measures each routine of a CPU library against the GPU, and stores the result.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::repeat;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpuwhy_blas_core::calibration::{self, Calibration, Processor, Sample};
use gpuwhy_blas_core::cost::{Curves, DEFAULT_START_SECONDS, Estimate, SMALLEST_SIZE};
use gpuwhy_blas_core::{Call, Operand, Routine, Scalar, Shape};
use gpuwhy_evidence::{Blas, BlasCalibration, Crossover};
use gpuwhy_sys::Machine;
use itertools::Itertools;

use crate::preload::describe_library;
use crate::timer::{OffloadTimer, fits_in_memory};
use crate::timing_child::{Task, Timings};

const SIZES: [usize; 13] =
    [SMALLEST_SIZE, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192];
/// A curve ends where the GPU is this much faster, since larger calls only add to its lead.
const CLEAR_WIN: f64 = 2.0;
/// It also ends where either side takes this long.
const LONGEST_SECONDS: f64 = 0.06;
/// Or where a skinny shape's matrices would be larger than this, which takes long to fill.
const MAX_SKINNY_BYTES: f64 = 128e6;
/// Square double-precision curves continue until the CPU takes this long, and so nears its peak.
const COMMON_SECONDS: f64 = 0.015;
/// The same for all other curves.
const OTHER_SECONDS: f64 = 0.002;
const SECONDS_PER_SAMPLE: f64 = 0.001;
/// A win over a CPU that took less is timed again.
const SHORT_SECONDS: f64 = 0.004;
/// No curve is begun after this long. What is left without one uses the square curve or the defaults.
const TIME_LIMIT: Duration = Duration::from_secs(18);

type Samples = BTreeMap<String, Vec<Sample>>;

pub struct Calibrator<'a> {
    pub machine: &'a Machine,
    /// The bytes of the preloaded library.
    pub library: &'a [u8],
    pub folder: &'a Path,
    /// Measure again even if a stored calibration still applies.
    pub is_forced: bool,
    /// In RFC 3339.
    pub time: String,
    pub on_routine: &'a dyn Fn(Routine),
}

impl Calibrator<'_> {
    /// Adds the library and its calibration to `blas`.
    pub fn calibrate(&self, cpu_library: &Path, blas: &mut Blas) -> Result<(), String> {
        let deadline = Instant::now() + TIME_LIMIT;
        let mut offload = OffloadTimer::start(self.machine, self.library, cpu_library, "always")?;
        let loaded = &offload.timer.loaded;
        let defined = loaded.routines.iter().filter(|(.., is_defined_here)| *is_defined_here);
        let routines: Vec<Routine> = defined.map(|(routine, ..)| *routine).collect();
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
        blas.libraries.push(describe_library(calibration.library.clone()));

        let started = time_first_call(&mut offload, first)?;
        let Some(gpu) = offload.preload.observations().gpu else {
            return Err(why_no_gpu(&offload));
        };
        calibration.gpu = gpu.name.clone();
        blas.gpu.get_or_insert(gpu);
        let file = self.folder.join(calibration.file_name());
        let stored = std::fs::read(&file).ok().and_then(|bytes| Calibration::parse(&bytes).ok());
        let current = stored.filter(|old| !self.is_forced && old.routines.len() >= routines.len());
        if current.is_none() {
            calibration.start_seconds = started.unwrap_or(DEFAULT_START_SECONDS);
            if let Some(&solver) = routines[1..].iter().find(|routine| routine.family.is_lapack()) {
                calibration.solver_start_seconds =
                    time_first_call(&mut offload, solver)?.unwrap_or(0.0);
            }
            calibration.routines = self.measure(&mut offload, &routines, deadline)?;
            blas.problems.extend(offload.preload.observations().problems);
            let json = serde_json::to_vec(&calibration).map_err(|error| error.to_string())?;
            crate::write_atomically(&file, &json, 0o644)
                .map_err(|error| format!("cannot write {}: {error}", file.display()))?;
        }
        blas.calibrations.push(BlasCalibration {
            crossovers: crossovers(current.as_ref().unwrap_or(&calibration)),
            library: calibration.library.path,
            file: file.display().to_string(),
            was_current: current.is_some(),
        });
        Ok(())
    }

    /// The curves that most programs need come first.
    fn measure(
        &self,
        offload: &mut OffloadTimer,
        routines: &[Routine],
        deadline: Instant,
    ) -> Result<Samples, String> {
        let mut measured: Samples =
            routines.iter().map(|it| (it.to_string(), Vec::new())).collect();
        let shapes = |routine: &Routine| repeat(*routine).zip(routine.description().shapes);
        let curves = routines.iter().flat_map(shapes).sorted_by_key(|(routine, shape)| {
            let (is_square, is_double) = (**shape == Shape::Square, routine.scalar == Scalar::D);
            (!is_square && !is_double, !is_double, !is_square, routine.family.is_lapack())
        });
        for (routine, &shape) in curves.take_while(|_| Instant::now() < deadline) {
            (self.on_routine)(routine);
            let time =
                |call| offload.time(&Task { call, with_cpu: true, seconds: SECONDS_PER_SAMPLE });
            let samples = curve(self.machine, routine, shape, time)?;
            measured.entry(routine.to_string()).or_default().extend(samples);
        }
        // If the GPU failed halfway, the later routines would look as if it never wins.
        if measured.values().all(Vec::is_empty) || offload.preload.has_given_up() {
            return Err(why_no_gpu(offload));
        }
        Ok(measured)
    }
}

/// The CPU's timings, the GPU's, and whether the GPU took the call.
type Timed = Result<([Timings; 2], bool), String>;

/// Times growing sizes. To favour the CPU, a sample has its best time and the GPU's median.
fn curve(
    machine: &Machine,
    routine: Routine,
    shape: Shape,
    mut time: impl FnMut(Call) -> Timed,
) -> Result<Vec<Sample>, String> {
    let is_common = shape == Shape::Square && routine.scalar == Scalar::D;
    let enough = if is_common { COMMON_SECONDS } else { OTHER_SECONDS };
    let calls = SIZES.iter().map(|size| shape.call(routine, *size));
    let mut samples = Vec::new();
    let max_bytes = if shape == Shape::Square { f64::INFINITY } else { MAX_SKINNY_BYTES };
    let fits =
        |call: &Call| call.bytes(Operand::extent) < max_bytes && fits_in_memory(machine, call);
    let mut calls = calls.take_while(fits);
    while let Some(call) = calls.next() {
        let ([cpu, gpu], true) = time(call)? else { break };
        let (cpu_seconds, gpu_seconds) = (cpu.best(), gpu.median());
        samples.push(Sample { dimensions: call.dimensions(), cpu_seconds, gpu_seconds });
        let is_clear_win = cpu_seconds > enough.max(CLEAR_WIN * gpu_seconds);
        if is_clear_win || cpu_seconds.max(gpu_seconds) > LONGEST_SECONDS {
            break;
        }
        // The next size has only about three times the work.
        if cpu_seconds * CLEAR_WIN < gpu_seconds && gpu_seconds < SHORT_SECONDS {
            calls.next();
        }
    }
    // One busy moment can slow all rounds of a short sample, so the GPU's first win is timed again.
    let wins = |&Sample { cpu_seconds, gpu_seconds, .. }: &Sample| {
        Estimate { cpu_seconds, gpu_seconds }.favours_gpu()
    };
    for sample in samples.iter_mut().filter(|sample| wins(sample)) {
        if sample.cpu_seconds < SHORT_SECONDS {
            let ([cpu, _], _) = time(Call::plain(routine, sample.dimensions))?;
            sample.cpu_seconds = sample.cpu_seconds.min(cpu.best());
        }
        if wins(sample) {
            break;
        }
    }
    Ok(samples)
}

/// The time of a routine's first GPU call, which includes loading CUDA or cuSOLVER.
fn time_first_call(offload: &mut OffloadTimer, routine: Routine) -> Result<Option<f64>, String> {
    let call = Shape::Square.call(routine, SMALLEST_SIZE);
    let ([_, gpu], on_gpu) = offload.time(&Task { call, with_cpu: true, seconds: 0.0 })?;
    Ok(on_gpu.then_some(gpu.first_seconds))
}

fn why_no_gpu(offload: &OffloadTimer) -> String {
    let problem = offload.preload.observations().problems.pop();
    problem.unwrap_or_else(|| "the GPU took no call; it may be out of memory".to_owned())
}

/// For the report: the size from which each routine's square calls go to the GPU, where the
/// calibration decides that.
fn crossovers(calibration: &Calibration) -> Vec<Crossover> {
    let crossover = |routine: Routine| {
        let largest = Shape::Square.call(routine, 16_384);
        let curves = Curves::new(calibration, routine).filter(|it| it.apply_to(&largest, true))?;
        let wins =
            |size: &usize| curves.estimate(&Shape::Square.call(routine, *size)).favours_gpu();
        let size = (SMALLEST_SIZE..=16_384).rev().step_by(32).take_while(wins).last();
        Some(Crossover { routine: routine.to_string(), size: size.map(|size| size as u64) })
    };
    Routine::all().filter_map(crossover).collect()
}

/// The libraries that have calibrations, but none for their present build on this CPU and GPU.
pub fn outdated_libraries(machine: &Machine, folder: &Path) -> Vec<PathBuf> {
    let stored = calibration::stored(&[folder.to_owned()], "");
    let stored: Vec<Calibration> = stored.into_iter().filter_map(|(_, read)| read.ok()).collect();
    let gpus = if stored.is_empty() { Vec::new() } else { gpuwhy_host::gpus(machine).gpus };
    let names: Vec<String> = gpus.into_iter().filter_map(|gpu| gpu.name).collect();
    let model = Processor::current().model;
    // CUDA's name for a MIG slice starts with the GPU's name.
    let fits_here = |old: &&Calibration| {
        old.processor.model == model && names.iter().any(|name| old.gpu.starts_with(name))
    };
    let is_outdated = |path: &PathBuf| {
        let Some(build) = calibration::build_of(path) else { return false };
        !names.is_empty() && !stored.iter().filter(fits_here).any(|old| old.library.build == build)
    };
    let paths = stored.iter().map(|old| PathBuf::from(&old.library.path));
    paths.collect::<BTreeSet<_>>().into_iter().filter(is_outdated).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The smallest size that goes to the GPU. The times are like those of dgecon on an H200, but the
    /// CPU's first timing at each `disturbed` size is three times too long.
    fn first_win(disturbed: &[usize]) -> (usize, Vec<usize>) {
        let (routine, mut timed) = (Routine::named("dgecon").unwrap(), Vec::new());
        let time = |call: Call| {
            let is_slow = disturbed.contains(&call.n) && !timed.contains(&call.n);
            timed.push(call.n);
            let n = call.n as f64;
            let seconds = [2e-9 * n * n * if is_slow { 3.0 } else { 1.0 }, 3e-4 + 9e-7 * n];
            Ok((seconds.map(|first_seconds| Timings { first_seconds, ..Timings::default() }), true))
        };
        let (_root, machine) = Machine::with_files(&[]);
        let samples = curve(&machine, routine, Shape::Square, time).unwrap();
        let mut calibration = Calibration::default();
        let sizes = samples.len();
        calibration.routines.insert(routine.to_string(), samples);
        (crossovers(&calibration)[0].size.unwrap() as usize, timed.split_off(sizes))
    }

    #[test]
    fn a_busy_moment_does_not_move_the_crossover() {
        let (size, timed_again) = first_win(&[]);
        assert_eq!(timed_again, [1024]);
        assert_eq!(first_win(&[512]), (size, vec![512, 1024]));
        assert_eq!(first_win(&[512, 768]), (size, vec![512, 768, 1024]));
    }
}
