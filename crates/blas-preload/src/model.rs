//! The cost model of one routine of one CPU library: its calibrations, or else the defaults.

use gpuwhy_blas_core::calibration::{self, Calibration, CpuLibrary, Processor};
use gpuwhy_blas_core::cost::{ASSUMED_GPU_FLOPS, Curves, DEFAULT_START_SECONDS, Estimate};
use gpuwhy_blas_core::protocol::Gpu;
use gpuwhy_blas_core::record::Event;
use gpuwhy_blas_core::{Call, Routine, settings};

pub(crate) struct Model {
    pub(crate) library_path: String,
    /// By GPU name, for each that was calibrated with this CPU and library.
    measured: Vec<(String, Curves)>,
    pub(crate) start_seconds: f64,
    cores: usize,
}

impl Model {
    pub(crate) fn load(routine: Routine, library: CpuLibrary) -> Self {
        let processor = Processor::current();
        let mut folders = Vec::from_iter(settings::calibration_folder());
        folders.push(crate::library_folder().join("../share/gpuwhy/blas"));
        let calibrations = calibration::applicable(&folders, &processor, &library);
        let start = |stored: &Calibration| match routine.family.is_lapack() {
            true => stored.start_seconds + stored.solver_start_seconds,
            false => stored.start_seconds,
        };
        let curves =
            |stored: &Calibration| Some((stored.gpu.clone(), Curves::new(stored, routine)?));
        let measured: Vec<_> = calibrations.iter().filter_map(curves).collect();
        let calibrated_gpus = measured.iter().map(|(gpu, _)| gpu.clone()).collect();
        crate::record_event(|| Event::Estimated { path: library.path.clone(), calibrated_gpus });
        Self {
            measured,
            start_seconds: calibrations.first().map_or(DEFAULT_START_SECONDS, start),
            // OpenMP may have bound the calling thread to one core.
            cores: processor.cores.max(library.threads.unwrap_or(0)),
            library_path: library.path,
        }
    }

    /// Before CUDA starts the GPU is unknown, so this tries each one that was calibrated.
    pub(crate) fn winning_estimate(&self, call: &Call) -> Option<Estimate> {
        let assumed = || Estimate::uncalibrated(call, self.cores, ASSUMED_GPU_FLOPS);
        let measured = self.measured.iter().map(|(_, curves)| curves.estimate(call));
        measured.chain(self.measured.is_empty().then(assumed)).find(|times| times.favours_gpu())
    }

    pub(crate) fn curves_for(&self, gpu: &Gpu) -> Option<&Curves> {
        self.measured.iter().find(|(name, _)| *name == gpu.name).map(|(_, curves)| curves)
    }

    pub(crate) fn wins_on(&self, gpu: &Gpu, call: &Call) -> bool {
        let by_default = || Estimate::uncalibrated(call, self.cores, gpu.flops);
        self.curves_for(gpu).map_or_else(by_default, |curves| curves.estimate(call)).favours_gpu()
    }
}
