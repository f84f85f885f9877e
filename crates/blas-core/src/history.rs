//! What a program's own calls have taken. It corrects the defaults where there is no calibration.

use std::collections::BTreeMap;

use crate::Call;
use crate::cost::{Estimate, Peaks};

/// A CPU call this long is little affected by page faults and by threads that have to wake.
const STEADY_SECONDS: f64 = 0.05;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Processor {
    Cpu,
    Gpu,
}

/// The least ratio of a measured time to the default estimate.
#[derive(Clone, Copy)]
struct Best {
    ratio: f64,
    /// One timing can mislead: the GPU's first includes loading kernels.
    is_trusted: bool,
}

/// One routine's timings. Calls count as alike if they want the same vectors, and each dimension is
/// in the same half of an octave.
#[derive(Default)]
pub struct History(BTreeMap<[u32; 5], [Option<Best>; 2]>);

fn class(call: &Call) -> [u32; 5] {
    let [m, n, k] = call.dimensions().map(|size| (size.max(1) as u128).pow(2).ilog2());
    [m, n, k, call.jobs[0] as u32, call.jobs[1] as u32]
}

fn default_seconds(call: &Call) -> [f64; 2] {
    let Estimate { cpu_seconds, gpu_seconds } = Peaks::ASSUMED.estimate(call);
    [cpu_seconds, gpu_seconds]
}

impl History {
    pub fn add(&mut self, call: &Call, processor: Processor, seconds: f64) {
        let best = &mut self.0.entry(class(call)).or_default()[processor as usize];
        let ratio = seconds / default_seconds(call)[processor as usize];
        let is_steady = processor == Processor::Cpu && seconds > STEADY_SECONDS;
        *best = Some(match *best {
            Some(old) => Best { ratio: ratio.min(old.ratio), is_trusted: true },
            None => Best { ratio, is_trusted: is_steady },
        });
    }

    /// Replaces each time that like calls have shown.
    pub fn correct(&self, call: &Call, assumed: Estimate) -> Estimate {
        let Some(known) = self.0.get(&class(call)) else { return assumed };
        let measured = |side: usize| {
            known[side]
                .filter(|best| best.is_trusted)
                .map(|it| it.ratio * default_seconds(call)[side])
        };
        Estimate {
            cpu_seconds: measured(0).unwrap_or(assumed.cpu_seconds),
            gpu_seconds: measured(1).unwrap_or(assumed.gpu_seconds),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Job, Routine};

    fn dsyevd(order: usize) -> Call {
        Call::plain(Routine::named("dsyevd").unwrap(), [order; 3])
    }

    /// Where each of six calls goes. The GPU's first call takes a second longer.
    fn choices(order: usize, cpu_seconds: f64, gpu_seconds: f64) -> String {
        let (call, mut history, mut loading) = (dsyevd(order), History::default(), 1.0);
        let assumed = Peaks { cores: 16, ..Peaks::ASSUMED }.estimate(&call);
        let choose = |_| match history.correct(&call, assumed).favours_gpu() {
            true => {
                history.add(&call, Processor::Gpu, gpu_seconds + std::mem::take(&mut loading));
                'g'
            }
            false => {
                history.add(&call, Processor::Cpu, cpu_seconds);
                'c'
            }
        };
        (0..6).map(choose).collect()
    }

    #[test]
    fn calls_settle_on_whichever_processor_is_faster() {
        assert_eq!(choices(400, 0.002, 0.005), "cccccc");
        assert_eq!(choices(400, 0.020, 0.005), "ccgggg");
        assert_eq!(choices(400, 0.020, 0.030), "ccggcc");
        assert_eq!(choices(3000, 1.0, 0.1), "gggggg");
        assert_eq!(choices(3000, 1.0, 2.0), "ggcccc");
        assert_eq!(choices(3000, 3.0, 2.0), "ggcggg");
    }

    #[test]
    fn a_timing_applies_only_to_like_calls() {
        let (mut history, assumed) = (History::default(), Peaks::ASSUMED.estimate(&dsyevd(9)));
        history.add(&dsyevd(1000), Processor::Cpu, 8.0);
        assert!((history.correct(&dsyevd(900), assumed).cpu_seconds - 8.0 * 0.729).abs() < 1e-9);
        assert_eq!(history.correct(&dsyevd(2000), assumed), assumed);
        assert_eq!(
            history.correct(&Call { jobs: [Job::None; 2], ..dsyevd(1000) }, assumed),
            assumed
        );
    }
}
