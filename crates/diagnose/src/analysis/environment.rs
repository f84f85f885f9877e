//! The driver, toolkit and GPUs that a job would really use, out of all that was seen.

use gpuwhy_evidence::{
    Api, Arch, Evidence, Fact, Gpu, Library, MessageKind, Quote, Toolkit, ToolkitRole, Version,
};

use crate::knowledge::{architectures, gpus, toolkits};

/// On a live machine, an event this old says little about the next job.
pub(crate) const OLD_SECONDS: u64 = 24 * 3600;
/// The source of a driver's version that was given, and not found.
pub const DRIVER_FLAG: &str = "--driver";

pub fn driver(evidence: &Evidence) -> Option<&Fact<Version>> {
    evidence.driver.version.as_ref().or(evidence.driver.logged_version.as_ref())
}

/// A driver that the user has only named need not go with the GPUs.
pub(crate) fn is_only_named(evidence: &Evidence) -> bool {
    driver(evidence).is_some_and(|own| own.quote.source == DRIVER_FLAG)
}

/// A driver that would do for the program may still be older than a GPU.
pub(crate) fn also_for_the_gpus(evidence: &Evidence, least: Version) -> Version {
    let first_driver = |(_, arch)| {
        Some(toolkits::release(&architectures::find(arch)?.first_toolkit)?.paired_driver.clone())
    };
    archs(evidence).filter_map(first_driver).fold(least, Version::max)
}

/// The newest CUDA release that the driver supports. With a forward-compatibility package the
/// driver's own word exceeds what its branch would.
pub fn driver_cuda(evidence: &Evidence) -> Option<Fact<Version>> {
    let by_branch = driver(evidence)
        .filter(|_| !evidence.has(MessageKind::ForwardCompatActive))
        .and_then(|driver| {
            Some(Fact::new(toolkits::newest_for(&driver.value)?.clone(), driver.quote.clone()))
        });
    by_branch
        .into_iter()
        .chain(evidence.driver.cuda_version.clone())
        .max_by(|a, b| a.value.cmp(&b.value))
}

/// `driver 535.54.03`, for a sentence.
pub(crate) fn the_driver(evidence: &Evidence) -> String {
    driver(evidence)
        .map_or_else(|| "the driver".to_owned(), |driver| format!("driver {}", driver.value))
}

/// The toolkits most closely tied to the job. A framework's own outranks the system's nvcc.
fn job_toolkits(evidence: &Evidence) -> impl Iterator<Item = &Toolkit> {
    let closest = evidence
        .toolkits
        .iter()
        .map(|toolkit| toolkit.role)
        .min()
        .filter(|role| *role != ToolkitRole::Unknown);
    evidence.toolkits.iter().filter(move |toolkit| Some(toolkit.role) == closest)
}

/// When several toolkits are shown, any might be the one in use, so a rule must hold for them all.
pub(crate) fn oldest_toolkit(evidence: &Evidence) -> Option<&Toolkit> {
    job_toolkits(evidence).min_by_key(|toolkit| &toolkit.version)
}

pub(crate) fn newest_toolkit(evidence: &Evidence) -> Option<&Toolkit> {
    job_toolkits(evidence).max_by_key(|toolkit| &toolkit.version)
}

/// The job's toolkit and the driver's limit, when the toolkit is the newer.
pub(crate) fn toolkit_ahead_of_driver(evidence: &Evidence) -> Option<(&Toolkit, Fact<Version>)> {
    oldest_toolkit(evidence)
        .zip(driver_cuda(evidence))
        .filter(|(toolkit, limit)| toolkit.version.release() > limit.value.release())
}

/// The driver's name for a GPU, or else the PCI database's.
pub fn gpu_name<'a>(evidence: &'a Evidence, gpu: &'a Gpu) -> Option<&'a str> {
    gpu.name.as_deref().or_else(|| evidence.pci_device(gpu.address?)?.name.as_deref())
}

pub(crate) fn model(evidence: &Evidence, gpu: &Gpu) -> Option<&'static gpus::Model> {
    gpus::by_name(gpu_name(evidence, gpu)?)
}

pub fn arch(evidence: &Evidence, gpu: &Gpu) -> Option<Arch> {
    gpu.compute_capability.or_else(|| model(evidence, gpu)?.arch)
}

pub(crate) fn is_geforce(evidence: &Evidence, gpu: &Gpu) -> bool {
    gpu_name(evidence, gpu).is_some_and(|name| name.contains("GeForce"))
        || model(evidence, gpu).is_some_and(|model| model.class == gpus::Class::GeForce)
}

/// The GPUs whose architecture is known.
pub fn archs(evidence: &Evidence) -> impl Iterator<Item = (&Gpu, Arch)> {
    evidence.gpus.iter().filter_map(|gpu| Some((gpu, arch(evidence, gpu)?)))
}

/// `the Tesla T4 (sm_75)`.
pub(crate) fn describe(gpu: &Gpu, arch: Arch) -> String {
    format!("the {} ({arch})", gpu.model())
}

/// The same, or `this GPU` where the evidence does not say which.
pub(crate) fn describe_any(target: Option<(&Gpu, Arch)>) -> String {
    target.map_or_else(|| "this GPU".to_owned(), |(gpu, arch)| describe(gpu, arch))
}

/// The libcuda of a forward-compatibility package, when the loader picks that one.
pub(crate) fn compat_libcuda(evidence: &Evidence) -> Option<&Library> {
    evidence.libraries.iter().find(|library| library.name == "libcuda.so.1" && library.is_compat())
}

/// The architectures that the framework says it was built for: machine code, then PTX.
pub(crate) fn built_archs(evidence: &Evidence) -> Option<(Vec<Arch>, Vec<Arch>, &Quote)> {
    let message = evidence.message(MessageKind::BuiltArchs)?;
    let words = || message.text("archs").unwrap_or_default().split([' ', ',', '\'', '"']);
    let of_kind = |kind: &str| {
        words().filter(|word| word.starts_with(kind)).filter_map(|word| word.parse().ok()).collect()
    };
    Some((of_kind("sm_"), of_kind("compute_"), &message.quote))
}

/// Whether CUDA is known to start. Earlier trouble in the same evidence is then history.
pub fn cuda_works(evidence: &Evidence) -> bool {
    evidence.host.as_ref().is_some_and(|host| host.cuda_devices.is_some_and(|count| count > 0))
        || crate::analysis::job::on_gpu(evidence).is_some()
}

/// A program's word that it found no driver. A Jetson, and many a container, works without nvidia-smi.
pub(crate) fn no_driver_found(evidence: &Evidence) -> Option<Quote> {
    let is_seen_working = evidence.has(MessageKind::CudaAvailable)
        || evidence.driver.cuda_version.is_some() && !evidence.gpus.is_empty();
    let lacks_tool = evidence.message(MessageKind::SmiNotFound).filter(|_| !is_seen_working);
    Some(evidence.message(MessageKind::NoDriverFound).or(lacks_tool)?.quote.clone())
}

/// Whether this is a look at a machine that has nothing to do with NVIDIA GPUs.
pub fn has_no_gpu(evidence: &Evidence) -> bool {
    evidence
        .host
        .as_ref()
        .is_some_and(|host| host.device_nodes.is_empty() && host.hung_call.is_none())
        && evidence.gpus.is_empty()
        && evidence.pci.is_empty()
        && evidence.driver.version.is_none()
}

/// Whether it is Windows itself or Linux under it, where there are no NVIDIA kernel modules.
pub(crate) fn uses_windows_driver(evidence: &Evidence) -> bool {
    evidence.has(MessageKind::Windows) || evidence.has(MessageKind::Wsl)
}

/// The quotes of the first message of each kind.
pub fn quotes_of<'a>(
    evidence: &'a Evidence,
    signs: &'a [MessageKind],
) -> impl Iterator<Item = Quote> + 'a {
    signs.iter().filter_map(|sign| Some(evidence.message(*sign)?.quote.clone()))
}

/// After a kernel's fault every later call fails, with any status.
pub(crate) fn a_kernel_has_failed(evidence: &Evidence) -> bool {
    evidence.has(MessageKind::KernelAssertion) || evidence.error(Api::Cuda, &[700, 710]).is_some()
}

/// Whether the job's toolkit is the one inside a PyTorch build. Its wheels have no PTX to fall back on.
pub(crate) fn is_pytorch_build(evidence: &Evidence) -> bool {
    evidence.versions.contains_key("torch")
        && newest_toolkit(evidence).is_some_and(|toolkit| toolkit.role == ToolkitRole::Built)
}

/// A GPU for which none of the job's toolkits can have made machine code.
pub(crate) fn is_unserved(evidence: &Evidence, gpu: Arch) -> bool {
    let mut served = job_toolkits(evidence)
        .map(|toolkit| architectures::can_serve(&toolkit.version, gpu))
        .peekable();
    served.peek().is_some() && served.all(|served| served == Some(false))
}

/// How to be rid of a variable, which an image sets with ENV.
pub(crate) fn unset(evidence: &Evidence, name: &str) -> String {
    if evidence.images.is_empty() {
        format!("Unset it, and take it out of the script or image that sets it.\n$ unset {name}")
    } else {
        format!("Take {name} out of the image's ENV.")
    }
}

/// Whether machine code, given first, runs on a GPU with this evidence's driver.
pub fn machine_code_rule(evidence: &Evidence) -> fn(Arch, Arch) -> bool {
    architectures::machine_code_rule(driver_cuda(evidence).map(|limit| limit.value).as_ref())
}
