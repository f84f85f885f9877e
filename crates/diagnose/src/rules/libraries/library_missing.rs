use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::LibraryMissing,
    title: "A CUDA library that the program needs is not found",
    detects: "A library of the driver or the toolkit that the loader cannot find, or a missing part such as libdevice or ptxas. Libraries that are only probed for do not count: TensorRT and CUPTI where the framework goes on without them, optional extensions, TensorFlow's runtime in a PyTorch job, and NCCL's plug-ins.",
    matters: "The program fails at import, or runs on the CPU. The number in the name is the release that it was built for; another will not do.",
    example: Pasted(
        "ImportError: libcudnn.so.8: cannot open shared object file: No such file or directory",
    ),
    fix: "Install the release that has exactly this file, and put its folder on LD_LIBRARY_PATH (on Windows, PATH). Or install the build of the program that fits the CUDA release that you have.",
    sources: &[sources::NVENC_CASE],
    check: Check::Single(check),
};

/// The driver's own libraries, each with the capability that mounts it into a container.
const DRIVER_LIBRARIES: [(&str, &str); 8] = [
    ("libcuda", "compute"),
    ("nvcuda", "compute"),
    ("libnvidia-ptxjitcompiler", "compute"),
    ("libnvidia-ml", "utility"),
    ("libnvidia-encode", "video"),
    ("nvEncodeAPI64", "video"),
    ("libnvcuvid", "video"),
    ("libnvidia-opticalflow", "video"),
];

fn is_named_in(evidence: &Evidence, kind: MessageKind, library: &Library) -> bool {
    evidence.messages_of(kind).any(|message| message.text("culprit") == Some(&library.name))
}

fn is_optional(evidence: &Evidence, library: &Library) -> bool {
    let name = library.name.trim_start_matches("lib");
    let probed = ["nvinfer", "nvonnxparser", "cupti"].iter().any(|start| name.starts_with(start));
    // TensorBoard imports TensorFlow, which looks for its runtime although the job is PyTorch's.
    let is_unneeded = name.starts_with("cudart")
        && is_named_in(evidence, MessageKind::ProbesLibraries, library)
        && evidence.has(MessageKind::CudaAvailable)
        && !evidence.has(MessageKind::ComponentMissing);
    is_named_in(evidence, MessageKind::OptionalPartFailed, library)
        || is_unneeded
        || name.starts_with("nccl-")
        || name.starts_with("cufile_rdma")
        || probed && evidence.has(MessageKind::ProbesLibraries)
}

fn check(evidence: &Evidence) -> Option<Draft> {
    // Programs try several names in turn, and one success is enough.
    let was_found = |library: &Library| {
        let mut found = evidence.libraries.iter().filter(|other| other.path.is_some());
        is_named_in(evidence, MessageKind::LibraryLoaded, library)
            || library.name.ends_with(".so") && found.any(|other| other.stem() == library.stem())
    };
    let mut missing = Vec::from_iter(environment::missing_libraries(evidence));
    missing.retain(|library| !is_optional(evidence, library) && !was_found(library));
    if missing.is_empty() || environment::has_no_gpu(evidence) {
        return by_symptom(evidence);
    }
    let of_driver =
        |library: &&Library| DRIVER_LIBRARIES.iter().find(|row| row.0 == library.stem());
    let capabilities = words::distinct(missing.iter().filter_map(of_driver).map(|row| row.1));
    let names = words::distinct(missing.iter().map(|library| &library.name));

    let only_monitoring = evidence.host.is_some() && capabilities == ["utility"];
    let (severity, effect) = match only_monitoring {
        true => (Note, "GPUs cannot be monitored"),
        false => (Error, "a program can fail, or run without the GPU"),
    };
    let summary = format!("{} cannot be found, so {effect}", words::list(&names));
    let draft = Draft::new(severity, Certain, summary).subjects(names).quotes(missing);
    if capabilities.is_empty() {
        return Some(draft);
    }
    let wanted = ["compute", "utility"].into_iter().chain(capabilities.iter().map(String::as_str));
    let wanted = words::distinct(wanted).join(",");
    let draft = if evidence.has(MessageKind::Wsl) {
        draft.fix("Under WSL the driver's libraries come from Windows. Do not install a Linux driver.\n$ export LD_LIBRARY_PATH=/usr/lib/wsl/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}")
    } else if evidence.has(MessageKind::HostLacksDriverLibrary) {
        draft.fix("The container toolkit cannot find the driver on the host. Make nvidia-smi work there. Docker Desktop on Linux and Docker from a snap cannot see it; use Docker Engine.")
    } else {
        draft.fix(format!(
            "That is part of the driver, not of the toolkit. On a host, install the driver's package that has it. A container gets it from the host when it is started with:\n$ docker run --gpus all -e NVIDIA_DRIVER_CAPABILITIES={wanted} IMAGE"
        ))
    };
    let hidden_by_container = evidence.in_container() && capabilities != ["video"];
    let draft = draft.unless(&[DriverNotLoaded]);
    Some(draft.when(hidden_by_container, |draft| draft.unless(&[GpuNotVisible])))
}

fn by_symptom(evidence: &Evidence) -> Option<Draft> {
    if let Some(message) = evidence.message(MessageKind::CudaVersionAbsent) {
        let summary = "nvidia-smi shows no CUDA version, so libcuda.so.1 is probably missing, and no CUDA program can start without it";
        let fix = "In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility. On a host, install the driver's package that has libcuda.";
        let draft = Draft::new(Warning, Likely, summary);
        return Some(draft.subjects(["libcuda.so.1"]).quote(message).fix(fix));
    }
    let codes = [(Api::Cuda, &[221][..]), (Api::Cudnn, &[1008, 3008]), (Api::Nvml, &[12])];
    if let Some(error) = codes.iter().find_map(|(api, codes)| evidence.error(*api, codes)) {
        let summary = format!("{error}: {}", error.definition()?.usual_cause);
        let draft = Draft::new(Error, Likely, summary).quote(error);
        return Some(draft.fix("Install that library, and put its folder on LD_LIBRARY_PATH."));
    }
    let has_fallback = |message: &&Message| {
        message.quote.text.contains("ptxas") && evidence.has(MessageKind::CompilerFallback)
    };
    let mut messages = evidence.messages_of(MessageKind::ComponentMissing);
    let message = messages.find(|message| !has_fallback(message))?;
    let fix = "Install the CUDA and cuDNN releases that this build of the framework names in its documentation, or the framework's variant that brings its own.";
    let summary = "the framework cannot find a part of CUDA or cuDNN that it needs";
    let draft = Draft::new(Error, Likely, summary);
    Some(draft.quote(message).fix(fix).unless(&[LibraryConflict]))
}
