//! The cost model of one routine of one CPU library: its calibrations, or else the defaults as the
//! program's own calls correct them.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use gpuwhy_blas_core::calibration::{self, Calibration, CpuLibrary};
use gpuwhy_blas_core::cost::{Curves, DEFAULT_START_SECONDS, Estimate, Peaks};
use gpuwhy_blas_core::history::{History, Processor};
use gpuwhy_blas_core::protocol::Gpu;
use gpuwhy_blas_core::record::Event;
use gpuwhy_blas_core::{Call, Routine, settings};

/// After two singular matrices in a row, this many calls stay on the CPU. A loop over such
/// matrices then loses under 5% to the GPU's attempts.
const SKIPPED_CALLS: u32 = 20;

/// The most that any call has moved in a second. Copying is at least that fast.
static BYTES_PER_SECOND: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Model {
    /// By GPU name, for each that was calibrated with this CPU and library.
    measured: Vec<(String, Curves)>,
    pub(crate) start_seconds: f64,
    peaks: Peaks,
    /// Only ever tried, since a fork could leave it locked.
    history: Mutex<History>,
    singular_in_a_row: AtomicU32,
}

impl Model {
    /// `slow_flops` is the speed of a library that is not optimised.
    pub(crate) fn load(routine: Routine, library: CpuLibrary, slow_flops: Option<f64>) -> Self {
        let processor = calibration::Processor::current();
        let mut folders = Vec::from_iter(settings::calibration_folder());
        folders.push(crate::library_folder().join("../share/gpuwhy/blas"));
        let calibrations = calibration::applicable(&folders, &processor, &library);
        let start = |stored: &Calibration| match routine.family.is_lapack() {
            true => stored.start_seconds + stored.solver_start_seconds,
            false => stored.start_seconds,
        };
        let curves =
            |stored: &Calibration| Some((stored.gpu.clone(), Curves::new(stored, routine)?));
        let name = routine.to_string();
        let covering = calibrations.iter().filter(|stored| stored.routines.contains_key(&name));
        let calibrated_gpus = covering.map(|stored| stored.gpu.clone()).collect();
        crate::record_event(|| Event::Estimated { path: library.path, calibrated_gpus });
        Self {
            measured: calibrations.iter().filter_map(curves).collect(),
            start_seconds: calibrations.first().map_or(DEFAULT_START_SECONDS, start),
            peaks: match slow_flops {
                Some(flops) => Peaks { core_flops: 2.0 * flops, ..Peaks::ASSUMED },
                // OpenMP may have bound the calling thread to one core.
                None => Peaks {
                    cores: processor.cores.max(library.threads.unwrap_or(0)),
                    ..Peaks::ASSUMED
                },
            },
            history: Mutex::default(),
            singular_in_a_row: AtomicU32::new(0),
        }
    }

    /// `None` if the CPU is expected to be as fast. Before CUDA starts the GPU is unknown, so this
    /// tries each one that was calibrated.
    pub(crate) fn winning_estimate(&self, call: &Call, gpu: Option<&Gpu>) -> Option<Estimate> {
        let is_used = |(name, _): &&(String, Curves)| gpu.is_none_or(|gpu| gpu.name == *name);
        let peak = |gpu: &Gpu| gpu.flops[usize::from(call.routine.scalar.is_double())];
        let is_gpu_fast =
            gpu.is_none_or(|gpu| call.flops() < peak(gpu) * self.peaks.estimate(call).cpu_seconds);
        let applies = |(_, curves): &&(String, Curves)| curves.apply_to(call, is_gpu_fast);
        let mut curves = self.measured.iter().filter(is_used).filter(applies).peekable();
        let uncalibrated = curves.peek().is_none().then(|| self.uncalibrated(call, gpu));
        let measured = curves.map(|(_, curves)| curves.estimate(call));
        measured.chain(uncalibrated).find(|times| times.favours_gpu())
    }

    /// The least that the GPU saves. A calibration's samples are short, and a CPU does better on
    /// long calls, so its estimate is capped by the defaults.
    pub(crate) fn least_saving(&self, call: &Call, estimate: Estimate) -> f64 {
        let assumed = self.uncalibrated(call, None);
        let cpu_seconds = estimate.cpu_seconds.min(assumed.cpu_seconds);
        (cpu_seconds - estimate.gpu_seconds.min(assumed.gpu_seconds)).max(0.0)
    }

    fn uncalibrated(&self, call: &Call, gpu: Option<&Gpu>) -> Estimate {
        let mut peaks = self.peaks;
        peaks.gpu_flops = gpu.map_or(peaks.gpu_flops, |gpu| gpu.flops);
        let seen = BYTES_PER_SECOND.load(Relaxed) as f64;
        peaks.copied_bytes_per_second = peaks.copied_bytes_per_second.max(seen);
        let assumed = peaks.estimate(call);
        self.history.try_lock().map_or(assumed, |history| history.correct(call, assumed))
    }

    pub(crate) fn learn(&self, call: &Call, processor: Processor, seconds: f64) {
        if processor == Processor::Gpu {
            BYTES_PER_SECOND.fetch_max((call.bytes_moved() / seconds) as i64 as u64, Relaxed);
            self.singular_in_a_row.store(0, Relaxed);
        }
        drop(self.history.try_lock().map(|mut history| history.add(call, processor, seconds)));
    }

    /// Also counts a call that was skipped.
    pub(crate) fn learn_singular(&self) {
        self.singular_in_a_row.fetch_add(1, Relaxed);
    }

    pub(crate) fn expects_singular(&self) -> bool {
        !self.singular_in_a_row.load(Relaxed).saturating_sub(1).is_multiple_of(SKIPPED_CALLS + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(name: &str, slow_flops: Option<f64>) -> (Model, Call) {
        let routine = Routine::named(name).unwrap();
        let library =
            CpuLibrary { build: "none".to_owned(), threads: Some(16), ..Default::default() };
        (Model::load(routine, library, slow_flops), Call::plain(routine, [3000; 3]))
    }

    #[test]
    fn a_loop_over_singular_matrices_seldom_tries_the_gpu() {
        let (model, call) = model("dqrdc2", None);
        let tries = |_: &u32| {
            let is_tried = !model.expects_singular();
            model.learn_singular();
            is_tried
        };
        assert_eq!((0..50).filter(tries).collect::<Vec<_>>(), [0, 1, 22, 43]);
        model.learn(&call, Processor::Gpu, 1.0);
        assert!(!model.expects_singular());
    }

    #[test]
    fn only_an_unoptimised_librarys_first_call_is_worth_waiting_for_cuda() {
        let waits = |slow_flops| {
            let (model, call) = model("dsyevd", slow_flops);
            let estimate = model.winning_estimate(&call, None).unwrap();
            model.least_saving(&call, estimate) > model.start_seconds
        };
        assert!(waits(Some(3e9)) && !waits(None));
    }
}
