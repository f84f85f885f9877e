//! What is known of one routine's costs, for the library that provides it.

use gpuwhy_blas_core::calibration::{self, Calibration, CpuLibrary, Processor};
use gpuwhy_blas_core::cost::{ASSUMED_GPU_FLOPS, Curves, DEFAULT_START_SECONDS, Estimate};
use gpuwhy_blas_core::protocol::Gpu;
use gpuwhy_blas_core::record::Event;
use gpuwhy_blas_core::{Call, Routine, settings};

pub(crate) struct Model {
    pub library_path: String,
    /// For each kind of GPU that was measured with this CPU and library.
    measured: Vec<(String, Curves)>,
    pub start_seconds: f64,
    cores: usize,
}

impl Model {
    pub(crate) fn load(routine: Routine, library: CpuLibrary) -> Self {
        let processor = Processor::current();
        let folders = settings::calibration_folders(crate::own_folder());
        let calibrations = calibration::applicable(&folders, &processor, &library);
        let start = |own: &Calibration| match routine.family.is_lapack() {
            true => own.start_seconds + own.solver_start_seconds,
            false => own.start_seconds,
        };
        let curves = |own: &Calibration| Some((own.gpu.clone(), Curves::new(own, routine)?));
        let measured: Vec<_> = calibrations.iter().filter_map(curves).collect();
        if let Some(record) = crate::record() {
            let gpus = measured.iter().map(|(gpu, _)| gpu.clone()).collect();
            record.add(&Event::Weighed { path: library.path.clone(), calibrated_gpus: gpus });
        }
        Self {
            measured,
            start_seconds: calibrations.first().map_or(DEFAULT_START_SECONDS, start),
            // OpenMP may have bound the calling thread to one core.
            cores: processor.cores.max(library.threads.unwrap_or(0)),
            library_path: library.path,
        }
    }

    /// The estimate, if some GPU that this machine may have would win.
    pub(crate) fn hope(&self, call: &Call) -> Option<Estimate> {
        let assumed = || Estimate::by_default(call, self.cores, ASSUMED_GPU_FLOPS);
        let measured = self.measured.iter().map(|(_, curves)| curves.estimate(call));
        measured.chain(self.measured.is_empty().then(assumed)).find(|own| own.favours_gpu())
    }

    pub(crate) fn curves_for(&self, gpu: &Gpu) -> Option<&Curves> {
        self.measured.iter().find(|(name, _)| *name == gpu.name).map(|(_, curves)| curves)
    }

    pub(crate) fn wins_on(&self, gpu: &Gpu, call: &Call) -> bool {
        let by_default = || Estimate::by_default(call, self.cores, gpu.flops);
        self.curves_for(gpu).map_or_else(by_default, |curves| curves.estimate(call)).favours_gpu()
    }
}
