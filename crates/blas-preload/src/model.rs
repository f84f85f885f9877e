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
    pub(crate) fn load(routine: Routine, library: CpuLibrary) -> Self {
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
            // OpenMP may have bound the calling thread to one core.
            peaks: Peaks {
                cores: processor.cores.max(library.threads.unwrap_or(0)),
                ..Peaks::ASSUMED
            },
            history: Mutex::default(),
            singular_in_a_row: AtomicU32::new(0),
        }
    }

    /// `None` if the CPU is expected to be as fast. Before CUDA starts the GPU is unknown, so this
    /// tries each one that was calibrated.
    pub(crate) fn winning_estimate(&self, call: &Call, gpu: Option<&Gpu>) -> Option<Estimate> {
        let is_used = |(name, _): &&(String, Curves)| gpu.is_none_or(|gpu| gpu.name == *name);
        let mut curves = self.measured.iter().filter(is_used).peekable();
        let uncalibrated = curves.peek().is_none().then(|| self.uncalibrated(call, gpu));
        let measured = curves.map(|(_, curves)| curves.estimate(call));
        measured.chain(uncalibrated).find(|times| times.favours_gpu())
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
