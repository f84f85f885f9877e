use gpuwhy_evidence::{BlasRoutine, CpuReason};

use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::BlasCallsTooSmall,
    title: "The job's matrices are too small for the GPU",
    detects: "A job under `gpuwhy blas run` whose BLAS time went mostly to calls that the CPU is expected to finish sooner, or that were too few to pay for starting CUDA.",
    matters: "Each call's matrices must be copied to the GPU and back, so a small or very skinny call is faster on the CPU. Nothing is lost, but the GPU adds nothing.",
    example: Example::Live("A loop multiplies 50 by 50 matrices a million times."),
    fix: "Combine many small products into one large one, or keep the data on the GPU with a library such as CuPy or R's torch. This shows where the GPU starts to win:\n$ gpuwhy blas bench",
    sources: &[sources::NVBLAS, sources::NVBLAS_NO_GAIN_CASE],
    causes: &[],
    check,
};

fn small_seconds(routine: &BlasRoutine) -> f64 {
    let is_small = |reason| matches!(reason, CpuReason::TooSmall | CpuReason::StartUp);
    routine.on_cpu.iter().filter(|own| is_small(own.reason)).map(|own| own.seconds).sum()
}

fn check(evidence: &Evidence) -> Option<Draft> {
    let blas =
        evidence.blas.as_ref().filter(|blas| blas.gpu.is_some() || !evidence.gpus.is_empty())?;
    let [small, early] = [CpuReason::TooSmall, CpuReason::StartUp].map(|own| blas.on_cpu(own));
    let all = blas.seconds();
    // Once CUDA has started, the calls that paid for it were not too few.
    let could_start = blas.on_cpu(CpuReason::NoGpu).0 == 0;
    let early = if could_start && blas.gpu.is_none() { early } else { (0, 0.0) };
    if small.1 + early.1 <= all / 2.0 {
        return None;
    }
    let main = blas.routines.iter().max_by(|a, b| small_seconds(a).total_cmp(&small_seconds(b)))?;
    let (largest, name) = (words::dimensions(main.largest?), &main.name);
    let summary = match early.1 > small.1 {
        true => format!(
            "the {} that the GPU would speed up took only {}, too little to pay for starting CUDA",
            words::count(early.0, "call"),
            words::seconds(early.1)
        ),
        false => format!(
            "{} of the BLAS's time went to {} too small to gain from the GPU, which stayed on the CPU",
            words::percent(small.1, all),
            words::count(small.0, "call"),
        ),
    };
    let quote = format!("{name}: {}, the largest {largest}", words::count(main.calls, "call"));
    let is_guess = blas.libraries.iter().any(|library| library.calibrated == Some(false));
    let draft = Draft::new(Note, if is_guess { Possible } else { Certain }, summary)
        .subjects([name])
        .quote(&Quote::new("blas run", quote));
    Some(match is_guess {
        true => draft.fix("That was judged by cautious defaults. After `gpuwhy blas calibrate` has measured this machine, smaller calls may go to the GPU."),
        false if early.1 > small.1 => draft.fix("Nothing: a longer job starts the GPU by itself."),
        false => draft,
    })
}
