//! Times the CPU's library, NVBLAS and gpuwhy side by side.

use std::path::{Path, PathBuf};

use gpuwhy_blas_core::{Call, Routine, Shape, nvblas};
use gpuwhy_evidence::{Blas, BlasAction, BlasCurve, BlasPoint, Evidence, Skipped};
use gpuwhy_host::libraries::toolkit_files;
use gpuwhy_sys::Machine;

use crate::timer::{OffloadTimer, Timer, fits_in_memory};
use crate::timing_child::{Task, Timings};

/// How long each library is timed at each size, unless two or three calls take longer.
const SECONDS: f64 = 0.25;
/// A curve ends before a call that would take the CPU longer.
const LONGEST_SECONDS: f64 = 20.0;
/// Smaller calls are not forced onto the GPU, since it cannot win.
const MIN_FORCED_SIZE: u64 = 64;
/// Besides its defaults, NVBLAS is tried with pinning at each of these tile sizes.
const NVBLAS_TILES: [u32; 4] = [1024, 2048, 4096, 8192];

pub struct Bench<'a> {
    pub machine: &'a Machine,
    /// The bytes of the preloaded library.
    pub library: &'a [u8],
    /// The first that has all the routines is used.
    pub cpu_libraries: &'a [PathBuf],
    pub routines: &'a [Routine],
    pub shapes: &'a [Shape],
    pub sizes: &'a [usize],
    pub with_nvblas: bool,
    pub on_step: &'a dyn Fn(String),
}

/// A point of a curve, with the call and the CPU's result, for timing other libraries on it.
struct Measured {
    point: BlasPoint,
    /// An index into `Bench::cases`.
    case: usize,
    call: Call,
    cpu: Timings,
}

impl Bench<'_> {
    pub fn run(&self) -> Result<Evidence, String> {
        let (mut offload, file) = self.start()?;
        let (mut all, mut skipped) = (Vec::new(), Vec::new());
        for case in self.cases().enumerate() {
            skipped.extend(self.time_sizes(&mut offload, case, &mut all)?);
        }
        if let Some(first) = skipped.first().filter(|_| all.is_empty()) {
            return Err(format!("nothing was timed: {}", first.reason));
        }
        let mut blas = offload.preload.observations();
        let has_plain_name =
            |name: &Routine| offload.timer.loaded.name_of(*name) == Some(&format!("{name}_"));
        let suits_nvblas = self.routines.iter().all(has_plain_name);
        drop(offload);

        let forced = self.time_forced(file, &mut all)?;
        blas.gpu = blas.gpu.or(forced.gpu);
        blas.problems.extend(forced.problems.into_iter().filter(|_| blas.gpu.is_none()).take(1));
        blas.problems.dedup();
        let has_level_3 = all.iter().any(|measured| !measured.call.routine.family.is_lapack());
        let nvblas_problem = match toolkit_files(self.machine, "libnvblas.so.1").first() {
            _ if !self.with_nvblas || !has_level_3 || blas.gpu.is_none() => None,
            None => Some("it is not installed".to_owned()),
            Some(_) if !suits_nvblas => Some("it cannot serve that library's names".to_owned()),
            Some(nvblas) => self.try_nvblas(file, nvblas, &mut all),
        };
        skipped.extend(nvblas_problem.map(|reason| Skipped::new("NVBLAS", reason)));
        blas.curves = self.cases().enumerate().map(|case| curve(&all, case)).collect();
        Ok(Evidence { skipped, ..crate::evidence(BlasAction::Bench, blas) })
    }

    /// Each routine with each of the requested shapes that it has.
    fn cases(&self) -> impl Iterator<Item = (Routine, Shape)> {
        let all = self.routines.iter().flat_map(|&r| self.shapes.iter().map(move |&s| (r, s)));
        all.filter(|(routine, shape)| routine.description().shapes.contains(shape))
    }

    fn start(&self) -> Result<(OffloadTimer, &Path), String> {
        let mut error = "no BLAS was found; name one with --library".to_owned();
        for file in self.cpu_libraries {
            let reason = match OffloadTimer::start(self.machine, self.library, file, "auto") {
                Ok(offload) => {
                    match self.routines.iter().find(|r| offload.timer.loaded.name_of(**r).is_none())
                    {
                        Some(missing) => format!("it has no {missing}"),
                        None => return Ok((offload, file)),
                    }
                }
                Err(reason) => reason,
            };
            error = format!("cannot use {}: {reason}", file.display());
            log::debug!("{error}");
        }
        Err(error)
    }

    /// Times the CPU and gpuwhy at each size. Returns why the curve ends early, if it does.
    fn time_sizes(
        &self,
        offload: &mut OffloadTimer,
        (case, (routine, shape)): (usize, (Routine, Shape)),
        all: &mut Vec<Measured>,
    ) -> Result<Option<Skipped>, String> {
        let mut seconds_per_flop = 0.0;
        for &size in self.sizes {
            let call = shape.call(routine, size);
            let skip = |why| Ok(Some(Skipped::new(format!("{shape} {routine} from {size}"), why)));
            if !fits_in_memory(self.machine, &call) {
                return skip("the matrices would not fit in memory");
            } else if call.flops() * seconds_per_flop > LONGEST_SECONDS {
                return skip("a call would take the CPU more than 20 s");
            }
            (self.on_step)(format!("{shape} {routine} at {size}"));
            let task = Task { call, with_cpu: true, seconds: SECONDS };
            let ([cpu, gpuwhy], on_gpu) = offload.time(&task)?;
            // A tiny call's time says nothing of the CPU's speed.
            seconds_per_flop = if cpu.best() > 1e-3 { cpu.best() / call.flops() } else { 0.0 };
            let point = BlasPoint {
                size: size as u64,
                dimensions: call.dimensions().map(|size| size as u64),
                cpu_seconds: cpu.median(),
                gpuwhy_seconds: gpuwhy.median(),
                on_gpu,
                ..BlasPoint::default()
            };
            all.push(Measured { point, case, call, cpu });
        }
        Ok(None)
    }

    /// Times on the GPU the calls that gpuwhy chose to leave on the CPU.
    fn time_forced(&self, file: &Path, all: &mut [Measured]) -> Result<Blas, String> {
        let mut offload = OffloadTimer::start(self.machine, self.library, file, "always")?;
        for Measured { point, call, .. } in all {
            if !point.on_gpu && point.size >= MIN_FORCED_SIZE && !offload.preload.has_given_up() {
                (self.on_step)(format!("{} at {}, forced", call.routine, point.size));
                let ([_, gpu], on_gpu) = offload.time(&gpu_only(call))?;
                point.forced_seconds = on_gpu.then(|| gpu.median());
            }
        }
        Ok(offload.preload.observations())
    }

    /// Tries every setting, and returns the first problem.
    fn try_nvblas(&self, file: &Path, nvblas: &Path, all: &mut [Measured]) -> Option<String> {
        let mut problem = None;
        for tile in [None].into_iter().chain(NVBLAS_TILES.map(Some)) {
            let name = tile.map_or("defaults".to_owned(), |tile| format!("pinned, tile {tile}"));
            (self.on_step)(format!("NVBLAS, {name}"));
            let timed = time_nvblas(file, nvblas, tile, &name, all);
            problem = problem.or(timed.err().map(|reason| format!("with {name}, {reason}")));
        }
        problem
    }
}

fn gpu_only(call: &Call) -> Task {
    Task { call: *call, with_cpu: false, seconds: SECONDS / 5.0 }
}

/// Times NVBLAS with one setting, and keeps its time at each point where that is its best so far.
fn time_nvblas(
    cpu_library: &Path,
    library: &Path,
    tile: Option<u32>,
    setting: &str,
    all: &mut [Measured],
) -> Result<(), String> {
    let config = tempfile::NamedTempFile::new().map_err(|error| error.to_string())?;
    let tuning = tile.map(|tile| format!("NVBLAS_AUTOPIN_MEM_ENABLED\nNVBLAS_TILE_DIM {tile}\n"));
    let (file, tuning) = (cpu_library.display(), tuning.unwrap_or_default());
    let mut timer = Timer::start(cpu_library, library, |command| {
        command.env(nvblas::FILE_VARIABLE, config.path());
        std::fs::write(&config, format!("NVBLAS_CPU_BLAS_LIB {file}\nNVBLAS_GPU_LIST 0\n{tuning}"))
    })?;
    let level_3 = all.iter_mut().filter(|measured| !measured.call.routine.family.is_lapack());
    for Measured { point, call, cpu, .. } in level_3 {
        let [_, gpu] = timer.time(&gpu_only(call))?;
        if !cpu.agrees_with(&gpu, call.routine) {
            return Err(format!("its {} is wrong at {}", call.routine, point.size));
        }
        if tile.is_none() {
            point.nvblas_default_seconds = Some(gpu.median());
        }
        if point.nvblas_seconds.is_none_or(|best| gpu.median() < best) {
            point.nvblas_seconds = Some(gpu.median());
            point.nvblas_setting = Some(setting.to_owned());
        }
    }
    Ok(())
}

fn curve(all: &[Measured], (case, (routine, shape)): (usize, (Routine, Shape))) -> BlasCurve {
    let on_curve = all.iter().filter(|found| found.case == case);
    let points: Vec<BlasPoint> = on_curve.map(|found| found.point.clone()).collect();
    let gpu_wins = |point: &&BlasPoint| {
        let on_gpu = if point.on_gpu { Some(point.gpuwhy_seconds) } else { point.forced_seconds };
        on_gpu.is_some_and(|seconds| seconds < point.cpu_seconds)
    };
    let crossover = points.iter().rev().take_while(gpu_wins).last().map(|point| point.size);
    BlasCurve { routine: routine.to_string(), shape: shape.to_string(), points, crossover }
}
