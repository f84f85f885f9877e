//! Describes a machine or job as named attributes (driver, libraries, variables, command), which
//! `compare` and `fleet` compare by name.

use gpuwhy_evidence::{ComputeMode, Evidence, Gpu, Library, ToolkitRole, redact};
use itertools::Itertools;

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
/// These decide which libraries a job loads.
const SEARCH_PATHS: [&str; 6] =
    ["LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_VERSION", "PATH", "PYTHONPATH", PROGRAM];

/// Where an attribute belongs, from the hardest to change to the easiest.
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

pub(crate) fn is_search_path(name: &str) -> bool {
    SEARCH_PATHS.contains(&name)
}

/// The value of an attribute that the evidence lacks. `None` if it may merely not be shown.
pub(crate) fn when_absent(evidence: &Evidence, layer: Layer) -> Option<&'static str> {
    match layer {
        Layer::Variable if evidence.is_live() && !evidence.is_of_cache_only() => Some(UNSET),
        Layer::Library if job::on_gpu(evidence).is_some() => Some("not loaded"),
        _ => None,
    }
}

#[derive(Default)]
struct Attributes(Vec<Attribute>);

impl Attributes {
    /// The first value for a name wins.
    fn add(&mut self, layer: Layer, name: &str, value: Option<impl ToString>) {
        let is_new = self.0.iter().all(|known| known.name != name);
        let value = value.map(|value| redact::printable(&value.to_string())).filter(|_| is_new);
        self.0.extend(value.map(|value| Attribute { name: redact::printable(name), layer, value }));
    }
}

/// The attributes of each side, with masked arguments made comparable.
pub(crate) fn of_each(all: &[&Evidence]) -> Vec<Vec<Attribute>> {
    let commands = all.iter().zip(masked::commands(all));
    commands.map(|(evidence, words)| of(evidence, words)).collect()
}

/// `words` is the job's command line.
pub(crate) fn of(evidence: &Evidence, words: Option<Vec<String>>) -> Vec<Attribute> {
    let mut all = Attributes::default();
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
    let libcuda = evidence.driver.libcuda_version.as_ref().map(|libcuda| &libcuda.value);
    let other = libcuda.filter(|libcuda| *libcuda != version);
    Some(version.to_string() + &words::optional(" with libcuda ", other, ""))
}

fn machine(evidence: &Evidence, all: &mut Attributes) {
    let mut add = |name: &str, value: Option<String>| all.add(Layer::Machine, name, value);
    let of_gpus = |value: &dyn Fn(&Gpu) -> Option<String>| {
        let values = evidence.gpus.iter().filter_map(value).sorted().dedup().collect_vec();
        (!values.is_empty()).then(|| values.join(" and "))
    };
    let switch = |is_on: bool| if is_on { "on" } else { "off" }.to_owned();
    add(DRIVER, driver(evidence));
    // Old drivers omit "NVIDIA", and old nvidia-smi tables cut names short.
    let name = |gpu: &Gpu| {
        let name = environment::gpu_name(evidence, gpu).filter(|name| !name.contains("..."))?;
        Some(name.trim_start_matches("NVIDIA ").to_owned())
    };
    add(GPU, of_gpus(&name));
    let located = evidence.gpus.iter().filter(|gpu| gpu.is_located()).count();
    add(GPU_COUNT, (located > 0).then(|| located.to_string()));
    let watts = |gpu: &Gpu| Some(format!("{} W", gpu.clocks.as_ref()?.power_limit_watts?));
    add("power limit", of_gpus(&watts));
    // Only the maximum: the current generation, and on some cards the width, drop while idle.
    add("PCIe generation", of_gpus(&|gpu| Some(gpu.link.as_ref()?.max_generation?.to_string())));
    add("MIG", of_gpus(&|gpu| gpu.mig.map(switch)));
    add("persistence", of_gpus(&|gpu| gpu.persistence.map(switch)));
    let mode = |mode: ComputeMode| format!("{mode:?}").to_lowercase();
    add("compute mode", of_gpus(&|gpu| gpu.compute_mode.map(mode)));
    add("active NVLinks", of_gpus(&|gpu| Some(gpu.nvlinks.as_ref()?.active.to_string())));
    add("IOMMU", environment::pci_gpus(evidence).find_map(|card| card.iommu_domain.clone()));
    let host = evidence.host.as_ref().filter(|_| !evidence.is_of_cache_only());
    let Some(host) = host else { return };
    add(KERNEL, host.kernel.clone());
    add("container", Some(host.container.clone().unwrap_or_else(|| "none".to_owned())));
    if let Some(job) = job::profiled(evidence) {
        let cores = job.cpu_quota_cores.unwrap_or(f64::MAX).min(job.cpu_cores.into());
        add("CPU cores", Some(cores.to_string()));
        add(GPUS_USED, job.gpus_watched.then(|| job.gpus.len().to_string()));
    }
}

fn name_and_version(library: &Library) -> (&str, String) {
    let name = library.stem().trim_start_matches("lib").split('-').next().unwrap_or_default();
    let value = match (&library.path, &library.version) {
        (None, _) => "missing".to_owned(),
        _ if library.stub => "a stub".to_owned(),
        (_, Some(version)) => version.to_string(),
        (Some(path), None) => path.rsplit('/').next().unwrap_or_default().to_owned(),
    };
    (name, value)
}

fn software(evidence: &Evidence, all: &mut Attributes) {
    for (role, name) in [
        (ToolkitRole::Compiler, "CUDA toolkit"),
        (ToolkitRole::Runtime, "CUDA runtime"),
        (ToolkitRole::Built, "CUDA of the build"),
    ] {
        let versions = evidence.toolkits.iter().filter(|toolkit| toolkit.role == role);
        all.add(Layer::Toolkit, name, versions.map(|toolkit| &toolkit.version).max());
    }
    // The driver and the runtime have attributes already.
    let mut libraries: Vec<_> = evidence.libraries.iter().map(name_and_version).collect();
    libraries.retain(|(name, _)| !["cuda", "nvidia", "cudart"].contains(name));
    for (name, version) in &evidence.versions {
        // A framework can be loaded without its version being known, so it is not a `Library`,
        // whose absence would mean "not loaded".
        let is_library = libraries.iter().any(|(library, _)| library == name);
        let layer = if is_library { Layer::Library } else { Layer::Toolkit };
        all.add(layer, name, Some(&version.value));
    }
    libraries.into_iter().for_each(|(name, value)| all.add(Layer::Library, name, Some(value)));
    let blas = evidence.blas.iter().flat_map(|blas| &blas.libraries).next();
    let blas = blas.map(|library| library.configuration.as_ref().unwrap_or(&library.path));
    all.add(Layer::Toolkit, "CPU BLAS", blas);
    for binary in evidence.binaries.iter().filter(|_| !evidence.is_live()) {
        for (arch, verdict) in &binary.verdicts {
            let name = format!("{} on {arch}", redact::printable(binary.file_name()));
            // Not `add`: a scan can have thousands of files, and it searches the list each time.
            let value = verdict.name().to_owned();
            all.0.push(Attribute { name, layer: Layer::Toolkit, value });
        }
    }
}
