use crate::analysis::image;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::DriverTooOld,
    title: "The driver is older than the program needs",
    detects: "CUDA errors 35 and 36, a failed version check of the container toolkit or of NVENC, a driver function that is not found, or a toolkit, file or image that is newer than the driver allows. From CUDA 11 on, a toolkit runs on any driver of its major release, so 12.8 on a 12.2 driver is fine.",
    matters: "The program cannot start CUDA. The \"CUDA Version\" of nvidia-smi is the newest that the driver supports, not one that is installed.",
    example: Pasted(
        "Driver Version: 470.82.01 CUDA Version: 11.4\nCUDA used to build PyTorch: 12.1",
    ),
    fix: "Upgrade the driver, which takes root and stops every GPU job, or use a build of the program for an older CUDA release.",
    sources: &[sources::RELEASE_NOTES],
    check: Check::FirstOf(&[by_image, by_versions, by_requirement, by_files, by_target, by_error]),
};

/// cudaErrorInsufficientDriver is also what the runtime says when it finds no usable libcuda at all.
const NO_LIBCUDA: [FindingId; 5] =
    [StubLibrary, DriverNotLoaded, DriverLibraryMismatch, GpuNotVisible, ForwardCompatUnsupported];

fn symptoms(evidence: &Evidence) -> impl Iterator<Item = Quote> {
    let error = evidence.error(&[
        "cudaErrorInsufficientDriver",
        "cudaErrorCallRequiresNewerDriver",
        "CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER",
    ]);
    let logged = environment::quotes_of(evidence, &[MessageKind::DriverBelowRequired]);
    error.map(|error| error.quote.clone()).into_iter().chain(logged)
}

/// How closely a build must match the newest CUDA that the driver supports.
enum Match {
    /// As the container toolkit demands of an image.
    Release,
    /// From CUDA 11 on, a program runs with any release of that series.
    Series,
}

fn upgrade(evidence: &Evidence, minimum: Option<Version>, needed: Match) -> String {
    let minimum = minimum.filter(|_| !environment::uses_windows_driver(evidence));
    let minimum = minimum.map(|version| environment::also_for_the_gpus(evidence, version));
    let target = words::optional(" to ", minimum, " or newer");
    let older = match (needed, environment::driver_cuda(evidence)) {
        (Match::Series, Some(limit)) if limit.value.major() >= 11 => {
            format!("CUDA {}.x or older", limit.value.major())
        }
        (_, Some(limit)) => format!("CUDA {} or older", limit.value),
        (_, None) => "an older CUDA release".to_owned(),
    };
    let last_branch = environment::archs(evidence)
        .filter_map(|(gpu, arch)| Some((gpu, architectures::find(arch)?.last_branch?)))
        .min_by_key(|(_, last)| *last);
    let caveat = last_branch
        .map(|(gpu, last)| format!(" The last branch that supports the {} is {last}.", gpu.model()))
        .unwrap_or_default();
    let whose = if evidence.in_container() { "the host's" } else { "the" };
    format!(
        "Upgrade {whose} driver{target}, which takes root and stops every GPU job, or use a build or image for {older}.{caveat}"
    )
}

fn by_versions(evidence: &Evidence) -> Option<Draft> {
    let (toolkit, limit) = environment::toolkit_ahead_of_driver(evidence)?;
    let has_symptom = symptoms(evidence).next().is_some();
    if toolkits::starts_on(&toolkit.version, &limit.value)
        || evidence.has(MessageKind::CudaAvailable) && !has_symptom
    {
        return None;
    }
    let minimum = toolkits::minimum_driver(&toolkit.version);
    // An installed compiler may not be the one that built the program.
    let is_compiler = toolkit.role == ToolkitRole::Compiler;
    let what = match is_compiler {
        true => "programs built with the installed toolkit cannot use the GPU: they need",
        false => "the program cannot use the GPU: it needs",
    };
    let (driver, release) = (environment::the_driver(evidence), toolkit.version.release());
    let summary =
        format!("{what} CUDA {release}, but {driver} supports only up to CUDA {}", limit.value);
    let severity = if has_symptom || !is_compiler { Error } else { Warning };
    let draft = Draft::new(severity, if has_symptom { Certain } else { Likely }, summary);
    let draft = draft.quotes(symptoms(evidence)).quote(toolkit).quote(&limit);
    let draft = draft.fix(upgrade(evidence, minimum, Match::Series));
    Some(draft.causes(&[GpuNotVisible, LibraryInitFailed]))
}

fn by_image(evidence: &Evidence) -> Option<Draft> {
    let limit = environment::driver_cuda(evidence)?.value;
    evidence.images.iter().find_map(|found| {
        let draft = refused_image(evidence, found, &limit)
            .or_else(|| newer_image(evidence, found, &limit))?;
        Some(draft.subjects([&found.path]).causes(&[PtxTooNew]))
    })
}

fn refused_image(evidence: &Evidence, found: &Image, limit: &Version) -> Option<Draft> {
    let required = image::unmet_requirement(evidence, found)?;
    let (image, driver) = (&found.path, environment::the_driver(evidence));
    let summary = format!(
        "the container toolkit will refuse {image}: it requires {required}, and {driver} supports CUDA {limit}"
    );
    let minimum = required.split_once(">=").and_then(|(name, version)| {
        let version: Version = version.parse().ok()?;
        if name == "cuda" { toolkits::paired_driver(&version) } else { Some(version) }
    });
    let text = format!("NVIDIA_REQUIRE_CUDA has {required}, and no exception for this driver");
    let draft = Draft::new(Error, Certain, summary).observed(&found.path, text);
    Some(draft.fix(upgrade(evidence, minimum, Match::Release)))
}

fn newer_image(evidence: &Evidence, found: &Image, limit: &Version) -> Option<Draft> {
    let version = found.cuda_version.as_ref()?;
    if toolkits::starts_on(version, limit) || image::uses_compat(evidence, found) {
        return None;
    }
    let (image, driver) = (&found.path, environment::the_driver(evidence));
    let summary = format!(
        "{image} is built on CUDA {version}, but {driver} supports only up to CUDA {limit}, so its programs cannot use the GPU"
    );
    let draft =
        Draft::new(Error, Likely, summary).observed(&found.path, format!("CUDA_VERSION={version}"));
    Some(draft.fix(upgrade(evidence, toolkits::minimum_driver(version), Match::Release)))
}

fn by_files(evidence: &Evidence) -> Option<Draft> {
    let found = incompatibility::find(evidence, Incompatibility::DriverTooOld)?;
    let newest = found.cases.iter().filter_map(|case| case.binary.toolkit.as_ref()).max()?;
    let limit = environment::driver_cuda(evidence)?.value;
    let (files, driver) = (found.subject("was", "were"), environment::the_driver(evidence));
    let summary = format!(
        "{files} built with CUDA {newest}, but {driver} supports only up to CUDA {limit} and cannot run such code"
    );
    let fix = upgrade(evidence, toolkits::minimum_driver(newest), Match::Series);
    Some(found.draft(Error, summary, fix).causes(&[PtxTooNew]))
}

/// A driver named with `--driver` that is older than a GPU.
fn by_target(evidence: &Evidence) -> Option<Draft> {
    let limit = environment::driver_from_flag(evidence).and(environment::driver_cuda(evidence))?;
    let first_toolkit = |arch| {
        Some(&architectures::find(arch)?.first_toolkit).filter(|first| **first > limit.value)
    };
    let (gpu, arch, first) = environment::archs(evidence)
        .find_map(|(gpu, arch)| Some((gpu, arch, first_toolkit(arch)?)))?;
    let (driver, gpu) = (environment::the_driver(evidence), environment::describe(gpu, arch));
    let summary = format!("{driver} cannot run {gpu}, which came later, with CUDA {first}");
    let least = environment::also_for_the_gpus(evidence, toolkits::paired_driver(first)?);
    let draft = Draft::new(Error, Likely, summary).subjects([arch]).quote(&limit);
    Some(draft.fix(format!("Use driver {least} or newer.")).causes(&[PtxTooNew]))
}

fn by_requirement(evidence: &Evidence) -> Option<Draft> {
    let driver = environment::the_driver(evidence);
    let required = |kind| {
        evidence.messages_of(kind).find_map(|message| message.value::<Version>("required_driver"))
    };
    // ffmpeg prints the same message when the encoder library is missing altogether.
    let has_encoder = environment::missing_libraries(evidence).next().is_none();
    if evidence.has(MessageKind::VideoApiTooOld) && has_encoder {
        let target = words::optional(" to ", required(MessageKind::VideoApiTooOld), " or newer");
        let summary = format!(
            "this ffmpeg needs a newer NVENC interface than {driver} has, so it cannot encode on the GPU"
        );
        let fix =
            format!("Upgrade the driver{target}, or use an ffmpeg built with older NVENC headers.");
        let quotes = evidence.messages_of(MessageKind::VideoApiTooOld);
        return Some(Draft::new(Error, Certain, summary).quotes(quotes).fix(fix));
    }
    let cuda: Option<Version> =
        evidence.message(MessageKind::DriverBelowRequired)?.value("required_cuda");
    let minimum = required(MessageKind::DriverBelowRequired)
        .or_else(|| toolkits::paired_driver(cuda.as_ref()?));
    let summary = match (cuda, environment::driver_cuda(evidence).map(|limit| limit.value)) {
        (Some(cuda), _) => format!(
            "the container cannot start: its image requires CUDA {cuda}, which {driver} does not support"
        ),
        (None, Some(limit)) => {
            format!("{driver} supports only up to CUDA {limit}, which is too old for this program")
        }
        (None, None) => format!("{driver} is too old for this program"),
    };
    let fix = upgrade(evidence, minimum, Match::Release);
    Some(Draft::new(Error, Certain, summary).quotes(symptoms(evidence)).fix(fix))
}

fn by_error(evidence: &Evidence) -> Option<Draft> {
    let driver = environment::the_driver(evidence);
    let fix = || upgrade(evidence, None, Match::Series);
    for message in evidence.messages_of(MessageKind::UndefinedSymbol) {
        if let Some(symbol) = message.text("symbol").filter(|symbol| is_driver_function(symbol)) {
            let summary = format!(
                "the program fails because it calls {symbol}, which {driver} does not have"
            );
            let draft = Draft::new(Error, Likely, summary).quote(message);
            return Some(draft.fix(fix()).unless(&NO_LIBCUDA));
        }
    }
    if let Some(error) = evidence.error(&["cudaErrorInvalidKernelImage", "cudaErrorInvalidSource"])
        && let Some((toolkit, limit)) = environment::toolkit_ahead_of_driver(evidence)
    {
        let summary = format!(
            "{driver} supports CUDA {}, and cannot load this machine code from CUDA {}",
            limit.value, toolkit.version
        );
        return Some(Draft::new(Error, Possible, summary).quote(error).fix(fix()));
    }
    symptoms(evidence).next()?;
    let lacks_libcuda = environment::missing_libraries(evidence).any(|lib| lib.stem() == "libcuda");
    if lacks_libcuda || evidence.has(MessageKind::CudaVersionAbsent) {
        return None;
    }
    let summary =
        format!("{driver} is older than the program's CUDA runtime needs, so CUDA cannot start");
    let fix = fix()
        + " If nvidia-smi does not work where the program runs, the driver is missing instead.";
    Some(Draft::new(Error, Likely, summary).quotes(symptoms(evidence)).fix(fix).unless(&NO_LIBCUDA))
}

/// `cuLaunchKernelEx` is the driver's; `cublasSgemm` and `cudaMalloc` are the toolkit's.
fn is_driver_function(symbol: &str) -> bool {
    let rest = symbol.strip_prefix("cu").or(symbol.strip_prefix("nvml")).unwrap_or_default();
    rest.starts_with(|c: char| c.is_ascii_uppercase()) && !rest.starts_with("File")
}
