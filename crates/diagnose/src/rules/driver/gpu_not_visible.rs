use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::GpuNotVisible,
    title: "The program cannot see the GPU",
    detects: "CUDA_VISIBLE_DEVICES hiding every GPU, a container that was given none or has lost them, a GPU that did not start, an index beyond the visible GPUs, or CUDA error 100 with no better explanation. A machine with no NVIDIA GPU gets a note.",
    matters: "The program fails, or falls back on the CPU without a word.",
    example: Example::Pasted(
        "$ export CUDA_VISIBLE_DEVICES=\"\"\nRuntimeError: No CUDA GPUs are available",
    ),
    fix: "Check that nvidia-smi lists the GPU where the program runs, and that CUDA_VISIBLE_DEVICES is unset or names it. A container needs --gpus all, and a Slurm job --gpus.\n$ gpuwhy check",
    sources: &[sources::VARIABLES],
    causes: &[FindingId::LibraryMissing, FindingId::LibraryInitFailed, FindingId::GpuIdle],
    check,
};

/// Each of these makes CUDA report that there is no GPU.
const DEEPER_CAUSES: [FindingId; 9] = [
    FindingId::DriverLibraryMismatch,
    FindingId::DriverNotLoaded,
    FindingId::DriverTooOld,
    FindingId::StubLibrary,
    FindingId::ForwardCompatUnsupported,
    FindingId::FabricManagerNotReady,
    FindingId::UvmUnavailable,
    FindingId::DriverKnownBug,
    FindingId::XidError,
];
const CONTAINER_FIX: &str = "Install the NVIDIA Container Toolkit on the host, and start the container with GPUs: --gpus all for Docker, --nv for Apptainer, a limit of nvidia.com/gpu for Kubernetes.";

fn check(evidence: &Evidence) -> Option<Draft> {
    if environment::has_no_gpu(evidence) {
        return Some(no_gpu_here(evidence));
    }
    // A program whose driver lacked the memory to start says that it found no GPU. A GPU that is
    // really hidden gives error 100.
    if evidence.has(MessageKind::DriverStartLackedMemory)
        && evidence.error(Api::Cuda, &[100]).is_none()
    {
        return by_device(evidence);
    }
    by_variable(evidence)
        .or_else(|| by_container(evidence))
        .or_else(|| by_device(evidence))
        .or_else(|| by_symptom(evidence))
        .or_else(|| by_blas(evidence))
}

fn by_blas(evidence: &Evidence) -> Option<Draft> {
    let blas = evidence.blas.as_ref().filter(|blas| blas.job.is_some() && blas.calls() > 0)?;
    let summary = "no GPU was found, so every BLAS call stayed on the CPU";
    (blas.gpu.is_none() && evidence.gpus.is_empty()).then(|| Draft::new(Note, Likely, summary))
}

fn symptoms(evidence: &Evidence) -> impl Iterator<Item = Quote> {
    let error = evidence.error(Api::Cuda, &[100]).map(|error| error.quote.clone());
    let no_gpu = environment::quotes_of(evidence, &[MessageKind::NoGpuFound]);
    error.into_iter().chain(no_gpu).chain(environment::no_driver_found(evidence))
}

fn no_gpu_here(evidence: &Evidence) -> Draft {
    match evidence.variable("NVIDIA_VISIBLE_DEVICES").filter(|wanted| evidence.in_container() && !["", "void", "none"].contains(&wanted.value.as_str())) {
        Some(wanted) => Draft::new(Error, Likely, "this container's image asks for GPUs, but it was given none").quote(&wanted.quote).fix(CONTAINER_FIX),
        None if evidence.in_container() => Draft::new(Note, Certain, "there is no NVIDIA GPU in this container").fix(format!("{CONTAINER_FIX} If the host has no GPU either, there is nothing to mend.")),
        None => Draft::new(Note, Certain, "this machine has no NVIDIA GPU").fix("On a cluster, run gpuwhy on a GPU node. To read another machine's output here, use `gpuwhy explain`."),
    }
}

/// CUDA stops reading the list at the first entry that names no GPU.
fn by_variable(evidence: &Evidence) -> Option<Draft> {
    let variable =
        evidence.variable("CUDA_VISIBLE_DEVICES").filter(|_| !environment::cuda_works(evidence))?;
    let first = variable.value.split(',').next().unwrap_or_default().trim();
    let failed = symptoms(evidence).next().is_some() || evidence.has(MessageKind::CudaUnavailable);
    let is_pasted = variable.quote.line.is_some();
    let (confidence, effect) = match first.parse::<i64>() {
        _ if first.starts_with("GPU-") || first.starts_with("MIG-") => {
            let is_known = evidence
                .gpus
                .iter()
                .any(|gpu| gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(first)));
            (failed && !is_known)
                .then_some((Possible, "which names no GPU that is present".to_owned()))?
        }
        Ok(0) => return None,
        Ok(index @ 1..) if failed && evidence.gpus.is_empty() => {
            (Possible, format!("and there seems to be no GPU {index}"))
        }
        Ok(index @ 1..) => {
            let present = evidence.gpus.len();
            (failed && index >= present as i64).then(|| {
                (
                    Certain,
                    format!(
                        "but CUDA numbers this machine's {} from 0",
                        words::count(present, "GPU")
                    ),
                )
            })?
        }
        // A script may print a word of its own for a variable that is not set.
        Err(_) if is_pasted && !["", "NoDevFiles"].contains(&first) => {
            failed.then(|| (Likely, "which hides every GPU".to_owned()))?
        }
        _ => (Certain, "which hides every GPU".to_owned()),
    };
    let value = if variable.value.is_empty() { "empty" } else { &variable.value };
    let draft = Draft::new(if failed { Error } else { Warning }, confidence, format!("CUDA_VISIBLE_DEVICES is {value}, {effect}"))
        .subjects(["CUDA_VISIBLE_DEVICES"])
        .quote(&variable.quote)
        .quotes(symptoms(evidence))
        .fix("Under a scheduler such as Slurm, which sets this variable, ask it for a GPU. Otherwise list GPUs that exist, or unset it:\n$ unset CUDA_VISIBLE_DEVICES");
    Some(if confidence == Certain { draft } else { draft.unless(&DEEPER_CAUSES) })
}

fn by_container(evidence: &Evidence) -> Option<Draft> {
    let signs = [MessageKind::ContainerWithoutDriver, MessageKind::ContainerRuntimeMissing];
    let lost = evidence
        .error(Api::Nvml, &[999])
        .filter(|_| !evidence.has(MessageKind::DeviceHandleFailed));
    let has_no_nodes = evidence.host.as_ref().is_some_and(|host| host.device_nodes.is_empty());
    let lacks_libcuda = evidence.host.is_none()
        && evidence
            .libraries
            .iter()
            .any(|library| library.name == "libcuda.so.1" && library.path.is_none());
    let draft = if evidence.has(MessageKind::ContainerRuntimeMissing) {
        Draft::new(Error, Certain, "the container engine cannot hand out GPUs: the NVIDIA Container Toolkit is missing or not set up")
            .fix("Install the NVIDIA Container Toolkit on the host, register it, and restart the engine. Risk: the restart stops its containers. For Docker:\n$ sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker")
    } else if evidence.has(MessageKind::ContainerWithoutDriver)
        || evidence.in_container()
            && (has_no_nodes
                || lacks_libcuda
                || environment::no_driver_found(evidence).is_some()
                || evidence.has(MessageKind::DriverUnreachable))
            && !evidence.has(MessageKind::HostLacksDriverLibrary)
    {
        Draft::new(Error, Likely, "the container was started without access to the host's GPUs")
            .fix(CONTAINER_FIX)
            .quotes(symptoms(evidence))
    } else {
        Draft::new(Error, Likely, "nvidia-smi's library (NVML) cannot open the GPUs; in a container, this means that it has lost them, and new jobs cannot use them")
            .quote(&lost?.quote).unless(&[FindingId::XidError])
            .fix("Restart the container. If it recurs when systemd reloads on the host, also pass the /dev/nvidia* nodes with --device, or use CDI.")
    };
    Some(
        draft
            .quotes(environment::quotes_of(evidence, &signs))
            .unless(&[FindingId::DriverNotLoaded]),
    )
}

/// Why a GPU does not start, where the evidence says it.
const STATED_CAUSES: [(MessageKind, &str, &str); 4] = [
    (
        MessageKind::NeedsOpenModules,
        "the GPU works only with NVIDIA's open kernel modules, and the proprietary ones are loaded",
        "Install the open variant of the driver, such as nvidia-open or nvidia-driver-NNN-open, and reboot.",
    ),
    (
        MessageKind::AddressesUnassigned,
        "the firmware gave the GPU no address range, so the driver cannot start it",
        "Enable Above 4G Decoding in the firmware. In a virtual machine, enlarge its 64-bit MMIO space.",
    ),
    (
        MessageKind::PowerCableMissing,
        "the GPU does not start because a power cable is missing",
        "Power the machine off and connect all of the card's power cables.",
    ),
    (
        MessageKind::NoMigDevices,
        "the GPU is in MIG mode but has no instances, so CUDA has nothing to use",
        "Ask the administrator to turn MIG mode off, or to create instances. `nvidia-smi mig -lgip` lists the profiles.\n$ sudo nvidia-smi mig -cgi PROFILE -C",
    ),
];

fn by_device(evidence: &Evidence) -> Option<Draft> {
    let has_whole_gpu = evidence.gpus.iter().any(|gpu| gpu.mig == Some(false));
    let is_harmless = has_whole_gpu && symptoms(evidence).next().is_none();
    let stated = STATED_CAUSES
        .iter()
        .filter(|(sign, ..)| *sign != MessageKind::NoMigDevices || !is_harmless)
        .find_map(|(sign, summary, fix)| Some((evidence.message(*sign)?, *summary, *fix)));
    if let Some((message, summary, fix)) = stated {
        return Some(
            Draft::new(Error, Certain, summary)
                .quote(&message.quote)
                .fix(fix)
                .cite(sources::KERNEL_MODULES),
        );
    }
    let signs = [MessageKind::AdapterFailed, MessageKind::DeviceHandleFailed];
    let cards = evidence.pci.iter().filter(|device| device.kind == PciKind::NvidiaGpu).count();
    let recovered = environment::cuda_works(evidence)
        && evidence.gpus.len() >= cards
        && !evidence.has(MessageKind::DeviceHandleFailed);
    if signs.iter().any(|sign| evidence.has(*sign)) && !recovered {
        let addresses = words::distinct(
            evidence
                .messages_of(MessageKind::AdapterFailed)
                .filter_map(|message| message.text("address")),
        );
        let which = if addresses.is_empty() {
            "a GPU".to_owned()
        } else {
            format!("GPU {}", words::list(&addresses))
        };
        let draft = Draft::new(Error, Likely, format!("the driver is loaded, but cannot start or reach {which}"))
            .fix("Read the kernel log for an earlier error, then power the machine off and on. If it persists, check the card's power and seating, and in a virtual machine its pass-through settings.\n$ sudo dmesg | gpuwhy explain -");
        return Some(
            draft
                .subjects(addresses)
                .quotes(environment::quotes_of(evidence, &signs))
                .cite(sources::KERNEL_MODULES)
                .unless(&[FindingId::XidError, FindingId::DriverNotLoaded]),
        );
    }
    let denied =
        evidence.error(Api::Nvml, &[4, 17]).filter(|_| !environment::cuda_works(evidence))?;
    let fix = "Check that this user may read and write /dev/nvidia*, and that no sandbox or device cgroup forbids it. Under a scheduler, ask for a GPU.";
    Some(
        Draft::new(Error, Likely, "this process is not allowed to open the GPUs")
            .quote(&denied.quote)
            .fix(fix),
    )
}

fn by_symptom(evidence: &Evidence) -> Option<Draft> {
    let draft = if symptoms(evidence).next().is_some() {
        Draft::new(Error, Likely, "CUDA found no GPU that it could use").quotes(symptoms(evidence))
    } else if let Some(error) = evidence.error(Api::Cuda, &[101]) {
        Draft::new(Error, Likely, "the program asked for a GPU by a number beyond those that it can see")
            .quote(&error.quote)
            .quotes(evidence.variable("CUDA_VISIBLE_DEVICES").map(|variable| variable.quote.clone()))
            .fix("CUDA numbers the visible GPUs from 0, whatever CUDA_VISIBLE_DEVICES calls them. Use a lower number, or start fewer processes on each machine.")
    } else {
        let unavailable = evidence
            .message(MessageKind::CudaUnavailable)
            .filter(|_| !evidence.has(MessageKind::BuiltWithoutCuda))?;
        let (severity, summary) = match evidence.gpus.is_empty() {
            true => (Note, "neither PyTorch nor nvidia-smi sees a GPU here"),
            false => (Warning, "PyTorch cannot use the GPU that nvidia-smi lists"),
        };
        Draft::new(severity, Possible, summary)
            .quote(&unavailable.quote)
            .unless(&[FindingId::LibraryInitFailed, FindingId::ComputeModeExclusive])
    };
    // Programs also say so when their own CUDA libraries did not load, or do not cover the GPU.
    let own_words = evidence.error(Api::Cuda, &[100, 101]).is_none();
    Some(draft.unless(&DEEPER_CAUSES).unless(if own_words {
        &[FindingId::LibraryMissing, FindingId::LibraryConflict, FindingId::NoKernelImage]
    } else {
        &[]
    }))
}
