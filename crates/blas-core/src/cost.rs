//! The cost model: how long a call would take on the CPU and on the GPU. Doubt favours the CPU.

use strum::VariantArray;

use crate::calibration::{Calibration, Sample};
use crate::{Call, Routine, Shape};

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
/// A factorisation's columns are eliminated one after another.
const COLUMN_SECONDS: f64 = 10e-6;
pub const DEFAULT_START_SECONDS: f64 = 2.0;
/// In single and double precision, until the GPU is known.
pub const ASSUMED_GPU_FLOPS: [f64; 2] = [30e12, 15e12];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub cpu_seconds: f64,
    pub gpu_seconds: f64,
}

impl Estimate {
    pub fn favours_gpu(self) -> bool {
        self.gpu_seconds * MARGIN + MARGIN_SECONDS < self.cpu_seconds
    }

    /// Without a calibration, from assumed shares of the peak speeds.
    pub fn uncalibrated(call: &Call, cores: usize, gpu_flops: [f64; 2]) -> Self {
        let Routine { family, scalar } = call.routine;
        let (cpu_share, gpu_share, serial) = match family.is_lapack() {
            true => (0.5, 0.4, call.k as f64 * COLUMN_SECONDS),
            false if family.works_in_place() => (1.0, 0.4, 0.0),
            false => (1.0, 0.8, 0.0),
        };
        let core = if scalar.is_double() { CORE_FLOPS } else { 2.0 * CORE_FLOPS };
        let gpu = gpu_flops[usize::from(scalar.is_double())].max(1.0);
        let copying = call.bytes_moved() / PCIE_BYTES_PER_SECOND;
        Self {
            cpu_seconds: call.flops() / (cpu_share * core * cores.max(1) as f64),
            gpu_seconds: ROUND_TRIP_SECONDS + serial + copying + call.flops() / (gpu_share * gpu),
        }
    }
}

struct Point {
    flops: f64,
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
                let point = Point { flops: call.flops(), bytes: call.bytes_moved(), time };
                curves.0[Shape::of(&call) as usize].push(point);
            }
        }
        for curve in &mut curves.0 {
            curve.sort_by(|one, other| one.flops.total_cmp(&other.flops));
        }
        Some(curves).filter(|curves| !curves.0[Shape::Square as usize].is_empty())
    }

    /// Interpolates by flops. For the GPU it also does so by bytes moved, and the longer time counts.
    pub fn estimate(&self, call: &Call) -> Estimate {
        let same_shape = Some(&self.0[Shape::of(call) as usize]).filter(|curve| !curve.is_empty());
        let square = &self.0[Shape::Square as usize];
        let curve = same_shape.unwrap_or(square);
        let lookup = |at: f64, at_zero: f64, pair: fn(&Point) -> (f64, f64)| {
            interpolate(at, at_zero, curve.iter().map(pair))
        };
        let shortest = curve[0].time.gpu_seconds;
        let computing = |point: &Point| (point.flops, point.time.gpu_seconds);
        let as_square = interpolate(call.flops(), shortest, square.iter().map(computing));
        let by_bytes =
            lookup(call.bytes_moved(), shortest, |point| (point.bytes, point.time.gpu_seconds));
        // Skinny samples are mostly copy time, so scaling them by flops overestimates. Cap that at
        // the copy time plus the time of a square call with as many flops.
        let by_flops = lookup(call.flops(), shortest, computing).min(by_bytes + as_square);
        Estimate {
            cpu_seconds: lookup(call.flops(), 0.0, |point| (point.flops, point.time.cpu_seconds)),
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
    fn invalid_samples_are_no_calibration() {
        assert!(curves(&[([0; 3], 1.0, 1.0), ([9; 3], -1.0, 1.0), ([9; 3], 1.0, 0.0)]).is_none());
    }

    #[test]
    fn the_defaults_leave_doubles_on_the_cpu_beside_a_gaming_gpu() {
        let wins = |n, gpu| Estimate::uncalibrated(&dgemm([n; 3]), 16, gpu).favours_gpu();
        assert!(wins(6144, ASSUMED_GPU_FLOPS) && !wins(1024, ASSUMED_GPU_FLOPS));
        assert!(!wins(20_000, [40e12, 0.6e12]));
    }
}
