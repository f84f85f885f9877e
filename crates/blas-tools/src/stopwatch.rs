//! The child that loads a CPU library and a contender, and times their routines in turns.
#![allow(unsafe_code, reason = "the routines are Fortran's")]

use std::io;
use std::path::Path;

use gpuwhy_blas_core::calibration::CpuLibrary;
use gpuwhy_blas_core::loader::{self, Scope};
use gpuwhy_blas_core::{Call, Family, Routine, Symbol};
use gpuwhy_sys::json_lines;
use serde::{Deserialize, Serialize};

use super::operands::Operands;
use gpuwhy_sys::timing::median;

pub const STOPWATCH_COMMAND: &str = "__blas-stopwatch";
/// Shorter calls are timed in batches.
const LEAST_BATCH_SECONDS: f64 = 100e-6;
const MAX_BATCH: f64 = 1000.0;
const MAX_TURNS: usize = 301;
/// Longer calls vary less, and get two turns where others get three.
const LONG_CALL_SECONDS: f64 = 0.04;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Loaded {
    pub library: CpuLibrary,
    /// With the name to call, and whether the file itself defines it and not one that it needs.
    pub routines: Vec<(Routine, String, bool)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Task {
    pub call: Call,
    pub with_cpu: bool,
    /// For each side, beyond its first few turns.
    pub seconds: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Laps {
    /// The first call's, which may include starting.
    pub first_seconds: f64,
    pub seconds: Vec<f64>,
    pub sample: Vec<f64>,
}

impl Laps {
    pub(crate) fn median(&self) -> f64 {
        median(self.seconds.clone()).unwrap_or(self.first_seconds)
    }

    pub(crate) fn best(&self) -> f64 {
        self.seconds.iter().copied().fold(self.first_seconds, f64::min)
    }

    pub(crate) fn agrees_with(&self, other: &Self, routine: Routine) -> bool {
        let tolerance = if routine.scalar.is_double() { 1e-10 } else { 1e-3 };
        let largest = self.sample.iter().fold(0.0, |most, value| value.abs().max(most));
        let pairs = self.sample.iter().zip(&other.sample);
        pairs.into_iter().all(|(own, other)| (own - other).abs() <= tolerance * largest)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Answer {
    Loaded(Loaded),
    Timed { cpu: Laps, contender: Laps },
    Failed(String),
}

pub fn serve_stopwatch(cpu_library: &Path, contender: &Path) -> io::Result<()> {
    let (cpu, contender, loaded) = match load(cpu_library, contender) {
        Ok(all) => all,
        Err(reason) => return json_lines::send(&Answer::Failed(reason)),
    };
    let names = loaded.routines.clone();
    json_lines::send(&Answer::Loaded(loaded))?;
    let find = |scope: &Scope, routine: Routine| {
        scope.find(&names.iter().find(|(own, ..)| *own == routine)?.1)
    };
    let mut operands = Operands::default();
    for task in json_lines::receive::<Task>(io::stdin()) {
        let routine = task.call.routine;
        let Some(functions) = find(&cpu, routine).zip(find(&contender, routine)) else {
            json_lines::send(&Answer::Failed(format!("it has no {routine}")))?;
            continue;
        };
        let getrf = Routine { family: Family::Getrf, ..routine };
        let found = find(&cpu, getrf).filter(|_| routine.family == Family::Getrs);
        // SAFETY: it was found under that routine's name.
        let width = found.map(|function| unsafe { Operands::pivot_bytes(function, getrf) });
        let [cpu, contender] = race(&mut operands, &task, functions.into(), width.unwrap_or(4));
        json_lines::send(&Answer::Timed { cpu, contender })?;
    }
    Ok(())
}

fn load(file: &Path, contender: &Path) -> Result<(Scope, Scope, Loaded), String> {
    Scope::load(file)?.keep_loaded();
    let real = file.canonicalize().ok();
    let is_it = |object: &loader::Object| object.path.canonicalize().ok() == real;
    let object = loader::objects().into_iter().find(is_it).ok_or("it is not a shared library")?;
    let name_of = |routine, is_there: &dyn Fn(&str) -> bool| {
        let fortran = Symbol::of(routine).filter(|own| !own.convention.is_cblas());
        fortran.map(Symbol::name).find(|name| is_there(name))
    };
    let first = Routine::all().find_map(|routine| name_of(routine, &|name| object.defines(name)));
    let object = loader::implementation(object, &first.unwrap_or_default());
    // The contender passes calls to whichever library is global, so that must be the same one.
    let cpu = Scope::load_globally(&object.path)?;
    let provided = |routine| {
        let name = name_of(routine, &|name| cpu.find(name).is_some())?;
        Some((routine, name.clone(), object.defines(&name)))
    };
    let routines = Routine::all().filter_map(provided).collect();
    let loaded = Loaded { library: loader::describe(&object), routines };
    Ok((cpu, Scope::load(contender)?, loaded))
}

/// The CPU's laps, then the contender's. In turns, a change of the machine's speed meets both, and
/// the CPU library's threads still spin when the contender starts.
fn race(
    operands: &mut Operands,
    task: &Task,
    functions: [usize; 2],
    pivot_bytes: usize,
) -> [Laps; 2] {
    let (call, mut laps) = (&task.call, <[Laps; 2]>::default());
    let mut sides = if task.with_cpu { vec![0, 1] } else { vec![1] };
    for &side in &sides {
        operands.prepare(call, pivot_bytes);
        // SAFETY: both functions were found under the name of the call just prepared.
        laps[side].first_seconds = unsafe { operands.time(functions[side], call, 1) };
        laps[side].sample = operands.sample(call.routine);
    }
    // The CPU has nothing to start, so a long first call counts.
    if laps[0].first_seconds > LONG_CALL_SECONDS {
        laps[0].seconds.push(laps[0].first_seconds);
    }
    let mut spent = [0.0; 2];
    while !sides.is_empty() {
        let quickest = sides.iter().map(|side| laps[*side].best()).fold(f64::MAX, f64::min);
        let batch = (LEAST_BATCH_SECONDS / quickest).clamp(1.0, MAX_BATCH) as u32;
        for &side in &sides {
            operands.reset(call);
            // SAFETY: the same; `reset` keeps the sizes of what was prepared.
            let seconds = unsafe { operands.time(functions[side], call, batch) };
            laps[side].seconds.push(seconds);
            spent[side] += seconds * f64::from(batch);
        }
        sides.reverse();
        sides.retain(|&side| {
            let least = if laps[side].best() > LONG_CALL_SECONDS { 2 } else { 3 };
            let turns = laps[side].seconds.len();
            turns < least || spent[side] < task.seconds && turns < MAX_TURNS
        });
    }
    laps
}
