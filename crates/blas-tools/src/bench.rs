//! Times the CPU's library, NVBLAS and gpuwhy side by side.

use std::path::{Path, PathBuf};

use gpuwhy_blas_core::{Call, Routine, Shape, nvblas};
use gpuwhy_evidence::{Blas, BlasAction, BlasCurve, BlasPoint, Evidence, Skipped};

use super::libraries::nvblas_file;
use super::stopwatch::{Laps, Task};
use super::timer::{OwnTimer, Timer, fits_in_memory};
use gpuwhy_sys::Machine;

/// Each side's time at a size, unless two or three calls take longer.
const SECONDS: f64 = 0.25;
/// A curve ends before a call that would take the CPU longer.
const LONGEST_SECONDS: f64 = 20.0;
/// Below this a round trip to the GPU is plainly no use.
const LEAST_FORCED_SIZE: u64 = 64;
/// Beside its defaults, NVBLAS is tried with pinning at each of these tile sizes.
const NVBLAS_TILES: [u32; 4] = [1024, 2048, 4096, 8192];

pub struct Bench<'a> {
    pub machine: &'a Machine,
    pub library: &'a [u8],
    /// The first that has all the routines is used.
    pub cpu_libraries: &'a [PathBuf],
    pub routines: &'a [Routine],
    pub shapes: &'a [Shape],
    pub sizes: &'a [usize],
    pub with_nvblas: bool,
    pub on_step: &'a dyn Fn(String),
}

/// A point, with what is needed to time others at it.
struct Measured<'a> {
    point: &'a mut BlasPoint,
    call: Call,
    cpu: Laps,
}

pub fn bench(bench: &Bench) -> Result<Evidence, String> {
    let (mut own, file) = bench.start()?;
    let (mut curves, mut references, mut skipped) = (Vec::new(), Vec::new(), Vec::new());
    for &routine in bench.routines {
        for shape in bench.shapes.iter().filter(|own| Shape::all_of(routine.family).contains(own)) {
            let (routine_name, shape_name) = (routine.to_string(), shape.name().to_owned());
            let mut curve =
                BlasCurve { routine: routine_name, shape: shape_name, ..Default::default() };
            skipped.extend(bench.fill(&mut own, (routine, *shape), &mut curve, &mut references)?);
            curves.push(curve);
        }
    }
    if let Some(gap) =
        skipped.first().filter(|_| curves.iter().all(|curve| curve.points.is_empty()))
    {
        return Err(format!("nothing was timed: {}", gap.reason));
    }
    let mut blas = own.preload.observations();
    let has_plain_names =
        |routine: &Routine| own.timer.name_of(*routine) == Some(&format!("{routine}_"));
    let suits_nvblas = bench.routines.iter().all(has_plain_names);
    drop(own);

    let points = curves.iter_mut().flat_map(|curve| &mut curve.points);
    let mut all: Vec<Measured> =
        points.zip(references).map(|(point, (call, cpu))| Measured { point, call, cpu }).collect();
    let forced = bench.force(file, &mut all)?;
    blas.gpu = blas.gpu.or(forced.gpu);
    blas.problems.extend(forced.problems.into_iter().filter(|_| blas.gpu.is_none()).take(1));
    blas.problems.dedup();
    all.retain(|measured| !measured.call.routine.family.is_lapack());
    let why_not = match nvblas_file(bench.machine) {
        _ if !bench.with_nvblas || all.is_empty() || blas.gpu.is_none() => None,
        None => Some("it is not installed".to_owned()),
        Some(_) if !suits_nvblas => Some("it cannot serve that library's names".to_owned()),
        Some(nvblas) => bench.try_nvblas(file, &nvblas, &mut all),
    };
    skipped.extend(why_not.map(|reason| Skipped::new("NVBLAS", reason)));
    curves.iter_mut().for_each(|curve| curve.crossover = crossover(&curve.points));
    Ok(Evidence { skipped, ..super::evidence(BlasAction::Bench, Blas { curves, ..blas }) })
}

fn crossover(points: &[BlasPoint]) -> Option<u64> {
    let wins = |point: &&BlasPoint| {
        let on_gpu = if point.on_gpu { Some(point.gpuwhy_seconds) } else { point.forced_seconds };
        on_gpu.is_some_and(|seconds| seconds < point.cpu_seconds)
    };
    points.iter().rev().take_while(wins).last().map(|point| point.size)
}

impl Bench<'_> {
    fn start(&self) -> Result<(OwnTimer, &Path), String> {
        let mut reason = "no BLAS was found; name one with --library".to_owned();
        for file in self.cpu_libraries {
            let started = OwnTimer::start(self.machine, self.library, file, "auto").and_then(
                |own| match self
                    .routines
                    .iter()
                    .find(|routine| own.timer.name_of(**routine).is_none())
                {
                    Some(routine) => Err(format!("it has no {routine}")),
                    None => Ok(own),
                },
            );
            match started {
                Ok(own) => return Ok((own, file)),
                Err(fault) => reason = format!("cannot use {}: {fault}", file.display()),
            }
        }
        Err(reason)
    }

    /// Returns why the curve ends early, if it does.
    fn fill(
        &self,
        own: &mut OwnTimer,
        (routine, shape): (Routine, Shape),
        curve: &mut BlasCurve,
        references: &mut Vec<(Call, Laps)>,
    ) -> Result<Option<Skipped>, String> {
        let mut seconds_per_flop = 0.0;
        for &size in self.sizes {
            let call = shape.call(routine, size);
            let skip = |reason| {
                Ok(Some(Skipped::new(format!("{} {routine} from {size}", shape.name()), reason)))
            };
            if !fits_in_memory(self.machine, &call) {
                return skip("the matrices would not fit in memory");
            } else if call.flops() * seconds_per_flop > LONGEST_SECONDS {
                return skip("a call would take the CPU more than 20 s");
            }
            (self.on_step)(format!("{} {routine} at {size}", shape.name()));
            let ([cpu, gpuwhy], on_gpu) =
                own.time(&Task { call, with_cpu: true, seconds: SECONDS })?;
            // A tiny call's time says nothing of the CPU's speed.
            seconds_per_flop = if cpu.best() > 1e-3 { cpu.best() / call.flops() } else { 0.0 };
            curve.points.push(BlasPoint {
                size: size as u64,
                dimensions: call.dimensions().map(|size| size as u64),
                cpu_seconds: cpu.median(),
                gpuwhy_seconds: gpuwhy.median(),
                on_gpu,
                ..BlasPoint::default()
            });
            references.push((call, cpu));
        }
        Ok(None)
    }

    fn force(&self, file: &Path, all: &mut [Measured]) -> Result<Blas, String> {
        let mut own = OwnTimer::start(self.machine, self.library, file, "always")?;
        for Measured { point, call, .. } in all {
            if !point.on_gpu && point.size >= LEAST_FORCED_SIZE && !own.preload.has_given_up() {
                (self.on_step)(format!("{} at {}, forced", call.routine, point.size));
                let task = Task { call: *call, with_cpu: false, seconds: SECONDS / 5.0 };
                let ([_, laps], on_gpu) = own.time(&task)?;
                point.forced_seconds = on_gpu.then(|| laps.median());
            }
        }
        Ok(own.preload.observations())
    }

    /// Returns what went wrong with a setting, if anything did.
    fn try_nvblas(&self, file: &Path, library: &Path, all: &mut [Measured]) -> Option<String> {
        let mut fault = None;
        for tile in [None].into_iter().chain(NVBLAS_TILES.map(Some)) {
            let name = tile.map_or("defaults".to_owned(), |tile| format!("pinned, tile {tile}"));
            (self.on_step)(format!("NVBLAS, {name}"));
            let timed = time_nvblas(file, library, tile, |timer| {
                for Measured { point, call, cpu } in &mut *all {
                    let task = Task { call: *call, with_cpu: false, seconds: SECONDS / 5.0 };
                    let [_, laps] = timer.time(&task)?;
                    if !cpu.agrees_with(&laps, call.routine) {
                        return Err(format!("its {} is wrong at {}", call.routine, point.size));
                    }
                    let seconds = laps.median();
                    point.nvblas_default_seconds =
                        point.nvblas_default_seconds.or(tile.is_none().then_some(seconds));
                    if point.nvblas_seconds.is_none_or(|best| seconds < best) {
                        (point.nvblas_seconds, point.nvblas_setting) =
                            (Some(seconds), Some(name.clone()));
                    }
                }
                Ok(())
            });
            fault = fault.or(timed.err().map(|reason| format!("with {name}, {reason}")));
        }
        fault
    }
}

fn time_nvblas(
    cpu_library: &Path,
    library: &Path,
    tile: Option<u32>,
    work: impl FnOnce(&mut Timer) -> Result<(), String>,
) -> Result<(), String> {
    let config = tempfile::NamedTempFile::new().map_err(|error| error.to_string())?;
    let mut timer = Timer::start(cpu_library, library, |command| {
        let tuning =
            tile.map(|tile| format!("NVBLAS_AUTOPIN_MEM_ENABLED\nNVBLAS_TILE_DIM {tile}\n"));
        let (file, tuning) = (cpu_library.display(), tuning.unwrap_or_default());
        command.env(nvblas::FILE_VARIABLE, config.path());
        std::fs::write(&config, format!("NVBLAS_CPU_BLAS_LIB {file}\nNVBLAS_GPU_LIST 0\n{tuning}"))
    })?;
    work(&mut timer)
}
