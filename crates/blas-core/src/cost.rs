//! The cost model: how long a call would take on the CPU and on the GPU. Doubt favours the CPU.

use strum::VariantArray;

use crate::calibration::{Calibration, Sample};
use crate::{Call, Job, Routine, Shape};

/// Smaller calls skip the model, since a round trip to the GPU takes longer than their work.
pub const SMALLEST_SIZE: usize = 128;
pub const SMALLEST_VOLUME: u64 = (SMALLEST_SIZE as u64).pow(3);
/// The GPU must win by more than measurements vary.
const MARGIN: f64 = 1.25;
const MARGIN_SECONDS: f64 = 50e-6;

/// The defaults without a calibration: an AVX-512 core near its peak, and PCIe 3 x8.
const CORE_FLOPS: f64 = 64e9;
const PCIE_BYTES_PER_SECOND: f64 = 5e9;
const ROUND_TRIP_SECONDS: f64 = 1e-3;
pub const DEFAULT_START_SECONDS: f64 = 2.0;

/// The speeds from which a call's times are estimated without a calibration.
#[derive(Clone, Copy)]
pub struct Peaks {
    pub cores: usize,
    /// In double precision.
    pub core_flops: f64,
    /// In single and double precision.
    pub gpu_flops: [f64; 2],
    pub copied_bytes_per_second: f64,
}

impl Peaks {
    pub const ASSUMED: Self = Self {
        cores: 1,
        core_flops: CORE_FLOPS,
        gpu_flops: [30e12, 15e12],
        copied_bytes_per_second: PCIE_BYTES_PER_SECOND,
    };

    pub fn estimate(&self, call: &Call) -> Estimate {
        let (speed, is_double) =
            (call.routine.description().speed, call.routine.scalar.is_double());
        let core = if is_double { self.core_flops } else { 2.0 * self.core_flops };
        let cores = (speed.cpu_share * self.cores.max(1) as f64).min(speed.max_cores);
        let gpu = speed.gpu_share * self.gpu_flops[usize::from(is_double)].max(1.0);
        // The middle dimension is the shorter side of what is factorised.
        let serial = call.sorted_dimensions()[1] as f64 * speed.column_seconds;
        let copying = call.bytes_moved() / self.copied_bytes_per_second;
        Estimate {
            cpu_seconds: call.flops() / (cores * core),
            gpu_seconds: ROUND_TRIP_SECONDS + serial + copying + call.flops() / gpu,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub cpu_seconds: f64,
    pub gpu_seconds: f64,
}

impl Estimate {
    pub fn favours_gpu(self) -> bool {
        self.gpu_seconds * MARGIN + MARGIN_SECONDS < self.cpu_seconds
    }
}

/// What a call's GPU time grows with. A product's grows with its flops, but a factorisation's also
/// with its columns.
fn gpu_work(call: &Call) -> f64 {
    match call.routine.family.is_lapack() {
        true => Peaks::ASSUMED.estimate(call).gpu_seconds,
        false => call.flops(),
    }
}

struct Point {
    flops: f64,
    gpu_work: f64,
    bytes: f64,
    time: Estimate,
}

/// One routine's measurements, by shape.
pub struct Curves([Vec<Point>; Shape::VARIANTS.len()]);

impl Curves {
    pub fn new(calibration: &Calibration, routine: Routine) -> Option<Self> {
        let mut curves = Self(Default::default());
        let samples = calibration.routines.get(&routine.to_string())?;
        for &Sample { dimensions, cpu_seconds, gpu_seconds } in samples {
            let call = Call::plain(routine, dimensions);
            if call.volume() > 0 && cpu_seconds > 0.0 && gpu_seconds > 0.0 {
                let time = Estimate { cpu_seconds, gpu_seconds };
                let (flops, bytes) = (call.flops(), call.bytes_moved());
                let point = Point { flops, gpu_work: gpu_work(&call), bytes, time };
                curves.0[Shape::of(&call) as usize].push(point);
            }
        }
        for curve in &mut curves.0 {
            curve.sort_by(|one, other| one.flops.total_cmp(&other.flops));
        }
        Some(curves).filter(|curves| !curves.0[Shape::Square as usize].is_empty())
    }

    /// Whether `estimate` can be trusted. The samples have the usual vectors, without which a CPU can
    /// be ten times as fast. They are also too short to show how a large factorisation scales, so
    /// beyond them only a win carries over, and only to a GPU that can keep it up.
    pub fn apply_to(&self, call: &Call, is_gpu_fast: bool) -> bool {
        let wanted = |call: &Call| (call.jobs.map(|job| job != Job::None), call.selection);
        let reaches =
            |last: &Point| call.flops() <= last.flops || is_gpu_fast && last.time.favours_gpu();
        wanted(call) == wanted(&Call::plain(call.routine, call.dimensions()))
            && (!call.routine.family.is_lapack()
                || self.curve_for(call).last().is_some_and(reaches))
    }

    fn curve_for(&self, call: &Call) -> &Vec<Point> {
        let same_shape = Some(&self.0[Shape::of(call) as usize]).filter(|curve| !curve.is_empty());
        same_shape.unwrap_or(&self.0[Shape::Square as usize])
    }

    /// Interpolates by flops. For the GPU it also does so by bytes moved, and the longer time counts.
    pub fn estimate(&self, call: &Call) -> Estimate {
        let (curve, square) = (self.curve_for(call), &self.0[Shape::Square as usize]);
        let lookup = |at: f64, at_zero: f64, pair: fn(&Point) -> (f64, f64)| {
            interpolate(at, at_zero, curve.iter().map(pair))
        };
        let shortest = curve[0].time.gpu_seconds;
        let computing = |point: &Point| (point.gpu_work, point.time.gpu_seconds);
        let as_square = interpolate(gpu_work(call), shortest, square.iter().map(computing));
        let by_bytes =
            lookup(call.bytes_moved(), shortest, |point| (point.bytes, point.time.gpu_seconds));
        // Skinny samples are mostly copy time, so scaling them by flops overestimates. Cap that at
        // the copy time plus the time of a square call with as many flops.
        let by_flops = lookup(gpu_work(call), shortest, computing).min(by_bytes + as_square);
        let on_cpu = |curve: &Vec<Point>| {
            interpolate(call.flops(), 0.0, curve.iter().map(|it| (it.flops, it.time.cpu_seconds)))
        };
        // A CPU factorises some oblong matrices faster than square ones, so one that lies between
        // the shapes gets the best of them.
        let [shortest_side, _, longest_side] = call.sorted_dimensions();
        let is_between = Shape::of(call) == Shape::Square && longest_side > 2 * shortest_side;
        let others = self
            .0
            .iter()
            .filter(|other| is_between && call.routine.family.is_lapack() && !other.is_empty());
        Estimate {
            cpu_seconds: others.map(on_cpu).fold(on_cpu(curve), f64::min),
            gpu_seconds: by_flops.max(by_bytes),
        }
    }
}

/// Linear between the points, and proportional beyond the last.
fn interpolate(at: f64, at_zero: f64, points: impl Iterator<Item = (f64, f64)>) -> f64 {
    let (mut last_x, mut last_y) = (0.0, at_zero);
    for (x, y) in points {
        if at <= x {
            return last_y + (y - last_y) * (at - last_x) / (x - last_x);
        }
        (last_x, last_y) = (x, y);
    }
    last_y * at / last_x
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dgemm(dimensions: [usize; 3]) -> Call {
        Call::plain(Routine::named("dgemm").unwrap(), dimensions)
    }

    fn curves(samples: &[([usize; 3], f64, f64)]) -> Option<Curves> {
        let sample = |&(dimensions, cpu_seconds, gpu_seconds)| Sample {
            dimensions,
            cpu_seconds,
            gpu_seconds,
        };
        let routines = [("dgemm".to_owned(), samples.iter().map(sample).collect())].into();
        Curves::new(&Calibration { routines, ..Default::default() }, dgemm([1; 3]).routine)
    }

    #[test]
    fn the_gpu_wins_above_the_crossover_but_not_on_what_is_mostly_copying() {
        let measured = [([256; 3], 2e-4, 3e-4), ([1024; 3], 5e-3, 1e-3), ([2048; 3], 4e-2, 4e-3)];
        let curves = curves(&measured).unwrap();
        let wins = |dimensions| curves.estimate(&dgemm(dimensions)).favours_gpu();
        assert_eq!([128, 256, 1024, 30_000].map(|n| wins([n; 3])), [false, false, true, true]);
        assert!(!wins([8192, 8192, 4]) && !wins([4, 4, 1 << 28]));
        assert_eq!(curves.estimate(&dgemm([4096; 3])).cpu_seconds, 0.32);
    }

    #[test]
    fn a_measured_shape_uses_its_own_curve() {
        let curves = curves(&[([1024; 3], 5e-3, 1e-3), ([512, 512, 8192], 1e-2, 2e-2)]).unwrap();
        assert!(!curves.estimate(&dgemm([1024, 1024, 16384])).favours_gpu());
        assert!(curves.estimate(&dgemm([2048, 2048, 4096])).favours_gpu());
    }

    #[test]
    fn a_factorisation_between_two_shapes_gets_the_better_cpu_time() {
        let call = |dimensions| Call::plain(Routine::named("dormqr").unwrap(), dimensions);
        let sample =
            |(dimensions, cpu_seconds)| Sample { dimensions, cpu_seconds, gpu_seconds: 1e-3 };
        let samples = [([256; 3], 2e-3), ([512, 512, 64], 1e-3)].map(sample);
        let routines = [("dormqr".to_owned(), samples.into())].into();
        let curves =
            Curves::new(&Calibration { routines, ..Default::default() }, call([1; 3]).routine);
        let wins = |dimensions| curves.as_ref().unwrap().estimate(&call(dimensions)).favours_gpu();
        assert!(wins([256; 3]) && !wins([600, 200, 80]));
    }

    #[test]
    fn the_curves_apply_to_calls_with_vectors_and_beyond_their_end_only_after_a_win() {
        let call = |order| Call::plain(Routine::named("dgesvd").unwrap(), [order; 3]);
        let ending_with = |gpu_seconds| {
            let sample = Sample { dimensions: [200; 3], cpu_seconds: 0.03, gpu_seconds };
            let routines = [("dgesvd".to_owned(), vec![sample])].into();
            Curves::new(&Calibration { routines, ..Default::default() }, call(1).routine).unwrap()
        };
        let (win, draw) = (ending_with(0.01), ending_with(0.03));
        let apply = |jobs| win.apply_to(&Call { jobs, ..call(200) }, true);
        assert!(apply([Job::Full, Job::Overwrite]));
        assert!(!apply([Job::None; 2]) && !apply([Job::Thin, Job::None]));
        assert!(win.apply_to(&call(3000), true) && draw.apply_to(&call(150), false));
        assert!(!win.apply_to(&call(3000), false) && !draw.apply_to(&call(3000), true));
    }

    #[test]
    fn invalid_samples_are_no_calibration() {
        assert!(curves(&[([0; 3], 1.0, 1.0), ([9; 3], -1.0, 1.0), ([9; 3], 1.0, 0.0)]).is_none());
    }

    #[test]
    fn the_defaults_leave_doubles_on_the_cpu_beside_a_gaming_gpu() {
        let wins = |n, gpu_flops| {
            Peaks { cores: 16, gpu_flops, ..Peaks::ASSUMED }.estimate(&dgemm([n; 3])).favours_gpu()
        };
        assert!(wins(6144, Peaks::ASSUMED.gpu_flops) && !wins(1024, Peaks::ASSUMED.gpu_flops));
        assert!(!wins(20_000, [40e12, 0.6e12]));
    }
}
