//! What a program's own calls have taken. It corrects the defaults where there is no calibration.

use std::collections::BTreeMap;

use crate::Call;
use crate::cost::{Estimate, Peaks};

/// From this many like calls on, each doubling of their number gives the other processor a new try.
const FIRST_RETRY: u64 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Processor {
    Cpu,
    Gpu,
}

#[derive(Default)]
struct Class {
    calls: u64,
    /// For each processor, its last two times as ratios to the default estimate. The better counts,
    /// and one alone does not: it may include loading kernels, a busy moment or an early exit.
    ratios: [[Option<f64>; 2]; 2],
}

/// One routine's timings. Calls count as alike if they want the same vectors, and each dimension is
/// in the same half of an octave.
#[derive(Default)]
pub struct History(BTreeMap<[u32; 5], Class>);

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
        let (class, side) = (self.0.entry(class(call)).or_default(), processor as usize);
        class.ratios[side] = [Some(seconds / default_seconds(call)[side]), class.ratios[side][0]];
        class.calls += 1;
        if class.calls >= FIRST_RETRY && class.calls.is_power_of_two() {
            class.ratios[1 - side][1] = None;
        }
    }

    /// Replaces each time that like calls have shown.
    pub fn correct(&self, call: &Call, assumed: Estimate) -> Estimate {
        let Some(known) = self.0.get(&class(call)) else { return assumed };
        let measured = |side: usize| {
            let [last, before] = known.ratios[side];
            Some(last?.min(before?) * default_seconds(call)[side])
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

    /// Where each call goes, given the CPU's times for them. The GPU's first takes a second longer.
    fn choices(order: usize, cpu_seconds: &[f64], gpu_seconds: f64) -> String {
        let (call, mut history, mut loading) = (dsyevd(order), History::default(), 1.0);
        let assumed = Peaks { cores: 16, ..Peaks::ASSUMED }.estimate(&call);
        let choose = |cpu_seconds: &f64| match history.correct(&call, assumed).favours_gpu() {
            true => {
                history.add(&call, Processor::Gpu, gpu_seconds + std::mem::take(&mut loading));
                'g'
            }
            false => {
                history.add(&call, Processor::Cpu, *cpu_seconds);
                'c'
            }
        };
        cpu_seconds.iter().map(choose).collect()
    }

    #[test]
    fn calls_settle_on_whichever_processor_is_faster() {
        assert_eq!(choices(400, &[0.002; 6], 0.005), "cccccc");
        assert_eq!(choices(400, &[0.020; 6], 0.005), "ccgggg");
        assert_eq!(choices(400, &[0.020; 6], 0.030), "ccggcc");
        assert_eq!(choices(3000, &[1.0; 6], 0.1), "gggggg");
        assert_eq!(choices(3000, &[1.0; 6], 2.0), "ggcccc");
        assert_eq!(choices(3000, &[3.0; 6], 2.0), "ggccgg");
    }

    #[test]
    fn a_misleading_timing_is_outgrown() {
        assert_eq!(choices(400, &[0.4, 0.002, 0.002, 0.002], 0.005), "cccc");
        assert_eq!(choices(400, &[1e-5, 0.02, 0.02, 0.02], 0.005), "cccg");
        let after_a_busy_spell = choices(400, &[&[0.4; 2][..], &[0.002; 17]].concat(), 0.005);
        assert_eq!(after_a_busy_spell, ["cc", &"g".repeat(6), &"c".repeat(11)].concat());
    }

    #[test]
    fn a_timing_applies_only_to_like_calls() {
        let (mut history, assumed) = (History::default(), Peaks::ASSUMED.estimate(&dsyevd(9)));
        history.add(&dsyevd(1000), Processor::Cpu, 8.0);
        history.add(&dsyevd(1000), Processor::Cpu, 9.0);
        assert!((history.correct(&dsyevd(900), assumed).cpu_seconds - 8.0 * 0.729).abs() < 1e-9);
        assert_eq!(history.correct(&dsyevd(2000), assumed), assumed);
        assert_eq!(
            history.correct(&Call { jobs: [Job::None; 2], ..dsyevd(1000) }, assumed),
            assumed
        );
    }
}
