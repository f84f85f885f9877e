//! A stack as a list of names and values, so that two can be set side by side.

use gpuwhy_evidence::{ComputeMode, Evidence, Gpu, Library, PciKind, ToolkitRole, redact};

use crate::analysis::{command, environment, job, masked};
use crate::words;

pub(crate) const ARGUMENTS: &str = "arguments";
pub(crate) const DRIVER: &str = "driver";
pub(crate) const GPU: &str = "GPU";
pub(crate) const GPU_COUNT: &str = "number of GPUs";
pub(crate) const GPUS_USED: &str = "number of GPUs used";
pub(crate) const PROGRAM: &str = "program";
pub(crate) const KERNEL: &str = "Linux kernel";
pub(crate) const UNSET: &str = "unset";
/// These choose the libraries.
const ROUTES: [&str; 6] =
    ["LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_VERSION", "PATH", "PYTHONPATH", PROGRAM];

/// From what is hardest to change to what is easiest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Layer {
    Machine,
    Toolkit,
    Library,
    Variable,
    Command,
}

#[derive(Clone, Debug)]
pub(crate) struct Attribute {
    pub name: String,
    pub layer: Layer,
    pub value: String,
}

pub(crate) fn is_route(name: &str) -> bool {
    ROUTES.contains(&name)
}

/// What it means that this evidence has no such trait. `None` if it only does not show it.
pub(crate) fn when_absent(evidence: &Evidence, layer: Layer) -> Option<&'static str> {
    match layer {
        Layer::Variable if evidence.host.is_some() && !evidence.is_of_cache_only() => Some(UNSET),
        Layer::Library if job::on_gpu(evidence).is_some() => Some("not loaded"),
        _ => None,
    }
}

#[derive(Default)]
struct Traits(Vec<Attribute>);

impl Traits {
    /// The first value of a name stands.
    fn add(&mut self, layer: Layer, name: &str, value: Option<impl ToString>) {
        let is_new = self.0.iter().all(|own| own.name != name);
        let value = value.map(|value| redact::printable(&value.to_string())).filter(|_| is_new);
        self.0.extend(value.map(|value| Attribute { name: redact::printable(name), layer, value }));
    }
}

pub(crate) fn of(evidence: &Evidence) -> Vec<Attribute> {
    with_command(evidence, evidence.command().cloned())
}

/// For sides that are to be compared.
pub(crate) fn of_each(all: &[&Evidence]) -> Vec<Vec<Attribute>> {
    let commands = all.iter().zip(masked::commands(all));
    commands.map(|(evidence, words)| with_command(evidence, words)).collect()
}

fn with_command(evidence: &Evidence, words: Option<Vec<String>>) -> Vec<Attribute> {
    let mut all = Traits::default();
    machine(evidence, &mut all);
    software(evidence, &mut all);
    for (name, fact) in &evidence.environment {
        all.add(Layer::Variable, name, Some(&fact.value));
    }
    if let Some(command) = command::of(evidence, words) {
        for (name, value) in &command.variables {
            all.add(Layer::Variable, name, Some(value));
        }
        all.add(Layer::Command, PROGRAM, command.program);
        all.add(Layer::Command, ARGUMENTS, Some(command.arguments));
        for (name, value) in &command.placeholders {
            all.add(Layer::Command, name, Some(value));
        }
    }
    all.0
}

fn driver(evidence: &Evidence) -> Option<String> {
    let version = &environment::driver(evidence)?.value;
    Some(match evidence.driver.libcuda_version.as_ref().filter(|own| own.value != *version) {
        Some(libcuda) => format!("{version} with libcuda {}", libcuda.value),
        None => version.to_string(),
    })
}

fn machine(evidence: &Evidence, all: &mut Traits) {
    let mut add = |name: &str, value: Option<String>| all.add(Layer::Machine, name, value);
    let of_gpus = |value: &dyn Fn(&Gpu) -> Option<String>| {
        let mut values = words::distinct(evidence.gpus.iter().filter_map(value));
        values.sort();
        (!values.is_empty()).then(|| values.join(" and "))
    };
    let switch = |is_on: bool| if is_on { "on" } else { "off" }.to_owned();
    add(DRIVER, driver(evidence));
    // Old drivers leave the maker out, and old tables cut a name short.
    let name = |gpu: &Gpu| {
        let name = environment::gpu_name(evidence, gpu).filter(|name| !name.contains("..."))?;
        Some(name.trim_start_matches("NVIDIA ").to_owned())
    };
    add(GPU, of_gpus(&name));
    let located = evidence.gpus.iter().filter(|gpu| gpu.is_located()).count();
    add(GPU_COUNT, (located > 0).then(|| located.to_string()));
    let watts = |gpu: &Gpu| Some(format!("{} W", gpu.clocks.as_ref()?.power_limit_watts?));
    add("power limit", of_gpus(&watts));
    // The present generation and, on some cards, the width fall while a GPU is idle.
    add("PCIe generation", of_gpus(&|gpu| Some(gpu.link.as_ref()?.max_generation?.to_string())));
    add("MIG", of_gpus(&|gpu| gpu.mig.map(switch)));
    add("persistence", of_gpus(&|gpu| gpu.persistence.map(switch)));
    let mode = |mode: ComputeMode| format!("{mode:?}").to_lowercase();
    add("compute mode", of_gpus(&|gpu| gpu.compute_mode.map(mode)));
    add("active NVLinks", of_gpus(&|gpu| Some(gpu.nvlinks.as_ref()?.active.to_string())));
    let mut cards = evidence.pci.iter().filter(|device| device.kind == PciKind::NvidiaGpu);
    add("IOMMU", cards.find_map(|card| card.iommu_domain.clone()));
    let Some(host) = evidence.host.as_ref().filter(|_| !evidence.is_of_cache_only()) else {
        return;
    };
    add(KERNEL, host.kernel.clone());
    add("container", Some(host.container.clone().unwrap_or_else(|| "none".to_owned())));
    if let Some(job) = job::watched(evidence) {
        let cores = job.cpu_quota_cores.unwrap_or(f64::MAX).min(job.cpu_cores.into());
        add("CPU cores", Some(cores.to_string()));
        add(GPUS_USED, job.gpus_watched.then(|| job.gpus.len().to_string()));
    }
}

fn library(own: &Library) -> (&str, String) {
    let name = own.stem().trim_start_matches("lib").split('-').next().unwrap_or_default();
    let value = match (&own.path, &own.version) {
        (None, _) => "missing".to_owned(),
        _ if own.stub => "a stub".to_owned(),
        (_, Some(version)) => version.to_string(),
        (Some(path), None) => path.rsplit('/').next().unwrap_or_default().to_owned(),
    };
    (name, value)
}

fn software(evidence: &Evidence, all: &mut Traits) {
    for (role, name) in [
        (ToolkitRole::Compiler, "CUDA toolkit"),
        (ToolkitRole::Runtime, "CUDA runtime"),
        (ToolkitRole::Built, "CUDA of the build"),
    ] {
        let versions = evidence.toolkits.iter().filter(|own| own.role == role);
        all.add(Layer::Toolkit, name, versions.map(|own| &own.version).max());
    }
    let is_covered = |name: &str| ["cuda", "nvidia", "cudart"].contains(&name);
    let libraries: Vec<_> =
        evidence.libraries.iter().map(library).filter(|(name, _)| !is_covered(name)).collect();
    for (name, version) in &evidence.versions {
        // A job's version of a framework can be unknown although it is loaded.
        let is_library = libraries.iter().any(|(own, _)| own == name);
        let layer = if is_library { Layer::Library } else { Layer::Toolkit };
        all.add(layer, name, Some(&version.value));
    }
    libraries.into_iter().for_each(|(name, value)| all.add(Layer::Library, name, Some(value)));
    let blas = evidence.blas.iter().flat_map(|blas| &blas.libraries).next();
    all.add(
        Layer::Toolkit,
        "CPU BLAS",
        blas.map(|own| own.configuration.as_ref().unwrap_or(&own.path)),
    );
    for binary in evidence.binaries.iter().filter(|_| evidence.host.is_none()) {
        for (arch, verdict) in &binary.verdicts {
            let name = format!("{} on {arch}", redact::printable(binary.file_name()));
            // A scan can have thousands, which `add` would search each time.
            let value = verdict.name().to_owned();
            all.0.push(Attribute { name, layer: Layer::Toolkit, value });
        }
    }
}
