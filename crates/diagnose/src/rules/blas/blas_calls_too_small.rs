use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::BlasCallsTooSmall,
    title: "The job's matrices are too small for the GPU",
    detects: "A job under `gpuwhy blas run` whose BLAS time went mostly to calls that the CPU is expected to finish sooner, or that were over before CUDA could start.",
    matters: "Each call's matrices must be copied to the GPU and back, so a small or very skinny call is faster on the CPU. Nothing is lost, but the GPU adds nothing.",
    example: Live("A loop multiplies 50 by 50 matrices a million times."),
    fix: "Combine many small products into one large one, or keep the data on the GPU with a library such as CuPy or R's torch. This shows where the GPU starts to win:\n$ gpuwhy blas bench",
    sources: &[sources::NVBLAS, sources::NVBLAS_NO_GAIN_CASE],
    check: Check::Single(check),
};

/// Calls that took longer were not too small, but came before CUDA was ready.
const START_SECONDS: f64 = 1.0;

fn seconds_on_cpu(routine: &BlasRoutine) -> f64 {
    let is_small = |reason| matches!(reason, CpuReason::TooSmall | CpuReason::StartUp);
    routine.on_cpu.iter().filter(|calls| is_small(calls.reason)).map(|calls| calls.seconds).sum()
}

fn check(evidence: &Evidence) -> Option<Draft> {
    let blas =
        evidence.blas.as_ref().filter(|blas| blas.gpu.is_some() || !evidence.gpus.is_empty())?;
    let (small_calls, small_seconds) = blas.on_cpu(CpuReason::TooSmall);
    // Calls run on the CPU until CUDA has started. That matters only if it could have, and never did.
    let never_started = blas.on_cpu(CpuReason::NoGpu).0 == 0
        && blas.gpu.is_none()
        && blas.on_cpu(CpuReason::StartUp).1 < START_SECONDS;
    let (early_calls, early_seconds) =
        if never_started { blas.on_cpu(CpuReason::StartUp) } else { (0, 0.0) };
    if small_seconds + early_seconds <= blas.seconds() / 2.0 {
        return None;
    }
    let main =
        blas.routines.iter().max_by(|a, b| seconds_on_cpu(a).total_cmp(&seconds_on_cpu(b)))?;
    let (largest, name) = (words::dimensions(main.largest?), &main.name);
    let are_too_few = early_seconds > small_seconds;
    let summary = match are_too_few {
        true => format!(
            "the {} that the GPU would speed up took only {}, too little to wait for CUDA to start",
            words::count(early_calls, "call"),
            words::seconds(early_seconds)
        ),
        false => format!(
            "{} of the BLAS's time went to {} too small to gain from the GPU, which stayed on the CPU",
            words::percent(small_seconds, blas.seconds()),
            words::count(small_calls, "call"),
        ),
    };
    let quote = format!("{name}: {}, the largest {largest}", words::count(main.calls, "call"));
    let is_guess = blas.libraries.iter().any(|library| library.calibrated == Some(false));
    let draft = Draft::new(Note, if is_guess { Possible } else { Certain }, summary)
        .subjects([name])
        .observed("blas run", quote);
    Some(match is_guess {
        true => draft.fix("That was judged by cautious defaults and the job's own timings. After `gpuwhy blas calibrate` has measured this machine, smaller calls may go to the GPU."),
        false if are_too_few => draft.fix("Nothing: a longer job starts the GPU by itself."),
        false => draft,
    })
}
