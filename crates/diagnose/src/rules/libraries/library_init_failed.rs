use crate::rules::prelude::*;
use gpuwhy_evidence::{ApiError, FailureKind, Probe};

pub(crate) const RULE: Rule = Rule {
    id: FindingId::LibraryInitFailed,
    title: "CUDA or one of its libraries did not start",
    detects: "A failure to create a cuBLAS, cuDNN, cuRAND, cuSOLVER or cuSPARSE handle, or to start CUDA itself, for which the evidence shows no deeper cause.",
    matters: "The job fails, and the error names the library that failed, not the cause. That is usually a full GPU, a library that does not fit the framework or the driver, or CUDA used after a fork. \"Out of memory\" from the call that starts the driver usually means a lack of addresses: `ulimit -v`, AddressSanitizer, or WSL with several GPUs.",
    example: Example::Pasted("could not create cudnn handle: CUDNN_STATUS_NOT_INITIALIZED"),
    fix: "See whether the GPU has free memory, and whether the library's version is the one that the framework asks for. Then run this in the job's own environment:\n$ gpuwhy check",
    sources: &[sources::CUDNN_START_CASE],
    causes: &[],
    check,
};

const DEEPER_CAUSES: [FindingId; 17] = [
    FindingId::OutOfMemory,
    FindingId::AddressSpaceLimited,
    FindingId::LibraryConflict,
    FindingId::LibraryMissing,
    FindingId::StubLibrary,
    FindingId::DriverTooOld,
    FindingId::DriverNotLoaded,
    FindingId::DriverLibraryMismatch,
    FindingId::ForwardCompatUnsupported,
    FindingId::FabricManagerNotReady,
    FindingId::UvmUnavailable,
    FindingId::GpuNotVisible,
    FindingId::ComputeModeExclusive,
    FindingId::NoKernelImage,
    FindingId::PtxTooNew,
    FindingId::EccErrors,
    FindingId::DriverKnownBug,
];
const FORK_FIX: &str = "A forked child cannot use CUDA once its parent has. Start workers with the spawn method, or touch CUDA only after the fork.";

fn is_failure_to_start(evidence: &Evidence, error: &ApiError) -> bool {
    match (error.api, error.code) {
        (Api::Cublas | Api::Cusolver | Api::Cusparse, 1)
        | (Api::Curand, 101 | 203)
        | (Api::Cudnn, 1001)
        | (Api::Cuda, 3 | 102 | 805) => true,
        (Api::Nvml | Api::Unknown, _) => false,
        // Whatever else cuInit answered on this very machine.
        (Api::Cuda, _) if evidence.host.is_some() => !environment::has_no_gpu(evidence),
        (Api::Cuda, code) => error.at_start && [46, 304, 801, 999].contains(&code),
        _ => error.at_start,
    }
}

fn usual_causes(error: &ApiError) -> String {
    error
        .definition()
        .map(|known| format!("; usual causes: {}", known.usual_cause))
        .unwrap_or_default()
}

/// A log's `Cublas` or `CUBLAS`, as NVIDIA spells it.
fn proper_name(name: &str) -> String {
    let mut known = Api::KNOWN.iter().map(Api::to_string);
    known.find(|own| own.eq_ignore_ascii_case(name)).unwrap_or_else(|| name.to_owned())
}

fn check(evidence: &Evidence) -> Option<Draft> {
    by_fork(evidence)
        .or_else(|| by_memory(evidence))
        .or_else(|| by_probe(evidence))
        .or_else(|| by_errors(evidence))
}

fn by_fork(evidence: &Evidence) -> Option<Draft> {
    let message = evidence.message(MessageKind::ForkedAfterInit)?;
    let summary = "CUDA cannot start in a process that was forked after its parent had used it";
    Some(Draft::new(Error, Certain, summary).quote(&message.quote).fix(FORK_FIX))
}

/// Driver 580 starts even beside a process that has filled the GPU; only a context then fails.
fn by_memory(evidence: &Evidence) -> Option<Draft> {
    let message = evidence.message(MessageKind::DriverStartLackedMemory)?;
    let host = evidence.host.as_ref();
    let may_be_limited = host.is_none_or(|host| host.address_limit_bytes.is_some());
    let is_a_programs = host.is_none() || message.quote.line.is_some();
    let may_be_wsl = (host.is_none() || evidence.has(MessageKind::Wsl)) && evidence.gpus.len() != 1;
    let mut remedies = [
        (
            may_be_limited,
            "See that `ulimit -v` is unlimited where the job runs.",
            sources::QUEUE_LIMIT_CASE,
        ),
        (
            is_a_programs,
            "A program built with AddressSanitizer needs ASAN_OPTIONS=protect_shadow_gap=0.",
            sources::SANITIZER_CASE,
        ),
        (
            may_be_wsl,
            "Under WSL it happens with several GPUs; offer fewer with CUDA_VISIBLE_DEVICES.",
            sources::WSL_START_CASE,
        ),
        (
            true,
            "See with `free -h` and `nvidia-smi` whether other processes have taken all memory.",
            sources::ADDRESS_SPACE_CASE,
        ),
    ];
    if evidence.has(MessageKind::Wsl) {
        remedies[..3].rotate_right(1);
    }
    let fitting = remedies.into_iter().filter(|(fits, ..)| *fits);
    let (steps, cases): (Vec<_>, Vec<_>) = fitting.map(|(_, step, case)| (step, case)).unzip();
    let summary = "CUDA did not start: the driver lacked memory or addresses before the program had asked for any, so a smaller batch will not help";
    let draft = Draft::new(Error, Likely, summary)
        .subjects([Api::Cuda])
        .quote(&message.quote)
        .fix(steps.join(" "));
    Some(cases.into_iter().fold(draft, Draft::cite).unless(&DEEPER_CAUSES))
}

/// A driver or a context that hangs is probe-hung. A library that seems to is more often compiling.
fn by_probe(evidence: &Evidence) -> Option<Draft> {
    let driver = evidence.probe.iter().map(|probe| ("the driver".to_owned(), &probe.driver));
    let of_gpus = probe::gpus(evidence).flat_map(|gpu| {
        std::iter::once(&gpu.tests).chain(&gpu.libraries).map(|trial| (gpu.label(), trial))
    });
    let mut failed: Vec<_> = driver
        .chain(of_gpus)
        .filter_map(|(label, trial)| Some((label, trial.library.as_ref(), trial.failure.as_ref()?)))
        .collect();
    failed.retain(|(_, library, failure)| {
        library.is_some() || failure.at_start && failure.kind != FailureKind::Hang
    });
    failed.sort_by_key(|(.., failure)| failure.kind == FailureKind::Hang);
    let &(_, library, failure) = failed.first()?;
    let alike = failed
        .iter()
        .filter(|(.., own)| (&own.step, &own.detail) == (&failure.step, &failure.detail));
    let cause = failure.error.as_ref().map(usual_causes);
    let summary = format!(
        "{} {}{}",
        words::list(alike.map(|(label, ..)| label)),
        failure.describe(),
        cause.unwrap_or_default()
    );
    let draft = match (library, failure.kind) {
        (Some(library), FailureKind::Hang) => Draft::new(Warning, Possible, summary).fix(format!("It may only be compiling its PTX, which takes long. See whether it has machine code for this GPU:\n$ gpuwhy scan {}", words::path_argument(&library.path))),
        (Some(library), _) => Draft::new(Error, Certain, summary).fix(format!("The GPU itself passed its tests. See whether this library has code for it, and fits the driver. If your jobs bring another copy, run this in their environment.\n$ gpuwhy scan {}", words::path_argument(&library.path))),
        (None, _) => Draft::new(Error, Certain, summary).fix("No CUDA program will get further. Look for a driver error (Xid) in the kernel log, and if there is none, reinstall the driver.\n$ sudo dmesg | gpuwhy explain -"),
    };
    let quotes = failed.iter().map(|(label, library, failure)| {
        let source = library.map_or(Probe::SOURCE, |library| &library.path);
        Quote::new(source, failure.quote(label).text)
    });
    let subjects =
        failed.iter().map(|(_, library, _)| library.map_or(Api::Cuda, |library| library.api));
    Some(draft.subjects(subjects).quotes(quotes).unless(&DEEPER_CAUSES))
}

fn by_errors(evidence: &Evidence) -> Option<Draft> {
    if let Some(call) = evidence.host.as_ref().and_then(|host| host.crashed_call.as_ref()) {
        let fix = "Reinstall the driver, and try without LD_PRELOAD and LD_LIBRARY_PATH, which may bring in parts of another.";
        return Some(
            Draft::new(
                Error,
                Certain,
                format!("the driver's library crashed in {call}, as it will in any CUDA program"),
            )
            .subjects([call])
            .fix(fix),
        );
    }
    (!environment::a_kernel_has_failed(evidence)).then_some(())?;
    let errors: Vec<&ApiError> =
        evidence.current_errors().filter(|error| is_failure_to_start(evidence, error)).collect();
    let is_library = |name: &str| name.to_lowercase().starts_with("cu");
    let messages: Vec<_> = evidence
        .messages_of(MessageKind::HandleFailed)
        .filter(|message| message.text("name").is_none_or(is_library))
        .collect();
    let summary = match (errors.first(), messages.first()) {
        (Some(error), _) => {
            format!("{} did not start: {error}{}", error.api, usual_causes(error))
        }
        (None, Some(_)) => {
            match words::list(
                messages.iter().filter_map(|message| message.text("name")).map(proper_name),
            ) {
                names if names.is_empty() => {
                    "cuDNN did not start, and the log does not say why".to_owned()
                }
                names => format!("{names} did not start, and the log does not say why"),
            }
        }
        (None, None) => return None,
    };
    let quotes = errors
        .iter()
        .map(|error| error.quote.clone())
        .chain(messages.iter().map(|message| message.quote.clone()));
    let draft = Draft::new(Error, Likely, summary)
        .subjects(errors.iter().map(|error| error.api))
        .quotes(quotes)
        .unless(&DEEPER_CAUSES);
    let may_be_fork = evidence.host.is_none() && evidence.error(Api::Cuda, &[3]).is_some();
    Some(if may_be_fork {
        draft.fix(format!("{FORK_FIX} If there is no fork, run `gpuwhy check`."))
    } else {
        draft
    })
}
