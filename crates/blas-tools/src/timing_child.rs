//! The child process that times routines for `timer`. It loads a CPU library and a GPU library
//! (gpuwhy's or NVBLAS), and calls them alternately. A crash or a hang then cannot harm gpuwhy.
#![allow(unsafe_code, reason = "the routines are foreign functions")]

use std::io;
use std::path::Path;

use gpuwhy_blas_core::calibration::CpuLibrary;
use gpuwhy_blas_core::loader::{self, Scope};
use gpuwhy_blas_core::{Call, Family, Routine, Symbol, fortran};
use gpuwhy_evidence::upper_median;
use gpuwhy_sys::json_lines;
use serde::{Deserialize, Serialize};

use crate::operands::Operands;

pub const TIMER_COMMAND: &str = "__blas-timer";
/// Shorter calls are timed in batches.
const MIN_BATCH_SECONDS: f64 = 100e-6;
const MAX_BATCH: f64 = 1000.0;
const MAX_ROUNDS: usize = 301;
/// Longer calls vary less, so two rounds are enough, instead of three.
const LONG_CALL_SECONDS: f64 = 0.005;

/// The child's first message, about the CPU library.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Loaded {
    pub(crate) library: CpuLibrary,
    /// Each with its symbol, and whether the library itself defines it, rather than a dependency.
    pub(crate) routines: Vec<(Routine, String, bool)>,
}

impl Loaded {
    pub(crate) fn name_of(&self, routine: Routine) -> Option<&str> {
        let (_, name, _) = self.routines.iter().find(|(known, ..)| *known == routine)?;
        Some(name)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Task {
    pub(crate) call: Call,
    pub(crate) with_cpu: bool,
    /// How long to keep timing each library, once it has had the minimum of rounds.
    pub(crate) seconds: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Timings {
    /// The first call's time, which may include starting CUDA.
    pub(crate) first_seconds: f64,
    pub(crate) seconds: Vec<f64>,
    /// Some values of the first call's result.
    pub(crate) sample: Vec<f64>,
}

impl Timings {
    pub(crate) fn median(&self) -> f64 {
        upper_median(self.seconds.clone()).unwrap_or(self.first_seconds)
    }

    pub(crate) fn best(&self) -> f64 {
        self.seconds.iter().copied().fold(self.first_seconds, f64::min)
    }

    pub(crate) fn agrees_with(&self, other: &Self, routine: Routine) -> bool {
        let tolerance = if routine.scalar.is_double() { 1e-10 } else { 1e-3 };
        let largest = self.sample.iter().fold(0.0, |max, value| value.abs().max(max));
        self.sample.iter().zip(&other.sample).all(|(a, b)| (a - b).abs() <= tolerance * largest)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Loaded(Loaded),
    /// The CPU's, then the GPU's.
    Timed([Timings; 2]),
    Failed(String),
}

pub fn serve_timer(cpu_library: &Path, gpu_library: &Path) -> io::Result<()> {
    let (cpu, gpu, loaded) = match load(cpu_library, gpu_library) {
        Ok(all) => all,
        Err(reason) => return json_lines::send(&Reply::Failed(reason)),
    };
    json_lines::send(&Reply::Loaded(loaded.clone()))?;
    let mut operands = Operands::default();
    for task in json_lines::receive::<Task>(io::stdin()) {
        let routine = task.call.routine;
        let find = |scope: &Scope| scope.find(loaded.name_of(routine)?);
        let reply = match find(&cpu).zip(find(&gpu)) {
            Some(functions) => Reply::Timed(alternate(&mut operands, &task, functions.into())),
            None => Reply::Failed(format!("it has no {routine}")),
        };
        json_lines::send(&reply)?;
    }
    Ok(())
}

fn load(file: &Path, gpu_library: &Path) -> Result<(Scope, Scope, Loaded), String> {
    Scope::load(file)?.keep_loaded();
    let real = file.canonicalize().ok();
    let is_that_file = |object: &loader::Object| object.path.canonicalize().ok() == real;
    let object =
        loader::objects().into_iter().find(is_that_file).ok_or("it is not a shared library")?;
    let name_of = |routine, exists: &dyn Fn(&str) -> bool| {
        let fortran = Symbol::of(routine).filter(|symbol| !symbol.convention.is_cblas());
        fortran.map(Symbol::name).find(|name| exists(name))
    };
    let first = Routine::all().find_map(|routine| name_of(routine, &|name| object.defines(name)));
    let object = loader::implementation(object, &first.unwrap_or_default());
    // The GPU library forwards calls to the global BLAS, so make that the same one.
    let cpu = Scope::load_globally(&object.path)?;
    let provided = |routine| {
        let name = name_of(routine, &|name| cpu.find(name).is_some())?;
        Some((routine, name.clone(), object.defines(&name)))
    };
    let routines = Routine::all().filter_map(provided).collect();
    let loaded = Loaded { library: loader::describe(&object), routines };
    Ok((cpu, Scope::load(gpu_library)?, loaded))
}

/// Side 0 is the CPU and side 1 the GPU. Alternating exposes both to the same drift in speed.
/// Taking turns leaves the CPU library's threads spinning during GPU calls, as in a real job.
fn alternate(operands: &mut Operands, task: &Task, functions: [usize; 2]) -> [Timings; 2] {
    let (call, mut timings) = (&task.call, <[Timings; 2]>::default());
    // SAFETY: the function was found under that routine's name.
    let detect_width = || unsafe { fortran::integer_bytes(call.routine, functions[0]) };
    let pivot_bytes = (call.routine.family == Family::Getrs).then(detect_width).flatten();
    let mut sides = if task.with_cpu { vec![0, 1] } else { vec![1] };
    for &side in &sides {
        operands.prepare(call, pivot_bytes.unwrap_or(4));
        // SAFETY: both functions were found under the name of the call just prepared.
        timings[side].first_seconds = unsafe { operands.time(functions[side], call, 1) };
        timings[side].sample = operands.sample(call);
    }
    // The CPU has nothing to start, so a long first call counts.
    if timings[0].first_seconds > LONG_CALL_SECONDS {
        timings[0].seconds.push(timings[0].first_seconds);
    }
    let mut spent = [0.0; 2];
    while !sides.is_empty() {
        let fastest = sides.iter().map(|side| timings[*side].best()).fold(f64::MAX, f64::min);
        let batch = (MIN_BATCH_SECONDS / fastest).clamp(1.0, MAX_BATCH) as u32;
        for &side in &sides {
            operands.reset(call);
            // SAFETY: the same; `reset` keeps the sizes of what was prepared.
            let seconds = unsafe { operands.time(functions[side], call, batch) };
            timings[side].seconds.push(seconds);
            spent[side] += seconds * f64::from(batch);
        }
        sides.reverse();
        sides.retain(|&side| {
            let min_rounds = if timings[side].best() > LONG_CALL_SECONDS { 2 } else { 3 };
            let rounds = timings[side].seconds.len();
            rounds < min_rounds || spent[side] < task.seconds && rounds < MAX_ROUNDS
        });
    }
    timings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_agree_within_the_rounding_of_their_precision() {
        let timings = |value| Timings { sample: vec![-100.0, value], ..Default::default() };
        let agree =
            |name, value| timings(1.0).agrees_with(&timings(value), Routine::named(name).unwrap());
        assert!(agree("sgemm", 1.01) && agree("dgemm", 1.0 + 1e-9));
        assert!(!agree("sgemm", 2.0) && !agree("dgemm", 1.01) && !agree("dgemm", f64::MAX));
    }
}
