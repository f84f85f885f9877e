//! The few lines with which a report opens.

use gpuwhy_diagnose::analysis::environment;
use gpuwhy_diagnose::words::{self, joined};
use gpuwhy_evidence::{Binary, Evidence, Gpu, Host, MessageKind, PciKind, ToolkitRole, Verdict};

/// Failures that no finding is about.
pub(crate) const UNJUDGED: [MessageKind; 3] =
    [MessageKind::KernelAssertion, MessageKind::RdmaCompletionError, MessageKind::EncoderRefused];

/// A label and its text. Lines with nothing to say are left out.
pub(crate) fn lines(evidence: &Evidence, node: Option<&str>) -> Vec<(&'static str, String)> {
    // These have their own accounts of code and caches.
    let host =
        evidence.host.as_ref().filter(|_| evidence.job.is_none() && !evidence.is_of_cache_only());
    let mut lines = vec![
        ("Job", evidence.job.as_ref().map(crate::job::heading).unwrap_or_default()),
        ("Job", crate::blas::heading(evidence).unwrap_or_default()),
        ("Read", formats(evidence)),
        ("Machine", machine(evidence, node)),
        ("Driver", driver(evidence)),
    ];
    let descriptions: Vec<String> =
        evidence.gpus.iter().map(|gpu| describe(evidence, gpu)).collect();
    for description in words::distinct(&descriptions) {
        let count = descriptions.iter().filter(|other| **other == description).count();
        // A scan's targets are kinds of GPU, not devices.
        let is_target = !evidence.gpus.iter().any(Gpu::is_located);
        lines.push((
            "GPU",
            if is_target && count == 1 { description } else { format!("{count} x {description}") },
        ));
    }
    lines.push(("CUDA", cuda(evidence)));
    let is_listed = |name: &str| {
        evidence.job.is_some()
            && evidence
                .libraries
                .iter()
                .any(|library| library.stem().strip_prefix("lib") == Some(name))
    };
    let versions = evidence
        .versions
        .iter()
        .filter(|(name, _)| !is_listed(name))
        .map(|(name, version)| format!("{name} {}", version.value));
    lines.push(("Libraries", versions.collect::<Vec<_>>().join(", ")));
    lines.push((
        "Python",
        host.and_then(|host| host.python_environment.clone()).unwrap_or_default(),
    ));
    lines.extend(evidence.images.iter().map(|image| {
        let cuda = image.cuda_version.as_ref().map(|version| format!("CUDA {version}"));
        (
            "Image",
            joined([
                Some(image.path.clone()),
                cuda,
                Some(format!("JIT cache in {}", image.cache_path)),
            ]),
        )
    }));
    lines.push(("GPU code", host.and_then(|_| code(evidence)).unwrap_or_default()));
    lines.push((
        "JIT cache",
        host.filter(|_| !environment::has_no_gpu(evidence)).and_then(jit_cache).unwrap_or_default(),
    ));
    lines.extend(crate::bake::lines(evidence));
    lines.extend(crate::cache::lines(evidence));
    lines.extend(crate::blas::lines(evidence));
    lines.extend(crate::probe::lines(evidence));
    // An error that no rule explains must still be seen.
    lines.extend(evidence.current_errors().map(|error| {
        let cause = error
            .definition()
            .map(|known| format!("; usually {}", known.usual_cause))
            .unwrap_or_default();
        ("Seen", format!("{error}{cause}"))
    }));
    lines.extend(environment::quotes_of(evidence, &UNJUDGED).map(|quote| ("Seen", quote.text)));
    let earlier =
        evidence.messages.iter().filter(|message| message.outdated).map(|message| &message.quote);
    let earlier = earlier
        .chain(evidence.errors.iter().filter(|error| error.outdated).map(|error| &error.quote));
    let earlier = words::distinct(earlier.map(|quote| &quote.text)).into_iter().take(3);
    lines.extend(earlier.map(|text| ("Earlier", format!("{text} (a successful start followed)"))));
    lines.retain(|(_, text)| !text.is_empty());
    lines
}

/// Messages that any program might print are worth naming only when there was nothing else.
fn formats(evidence: &Evidence) -> String {
    let named = evidence
        .formats
        .iter()
        .filter(|format| evidence.formats.len() == 1 || *format != Evidence::ANY_PROGRAM);
    named.cloned().collect::<Vec<_>>().join(", ")
}

fn machine(evidence: &Evidence, node: Option<&str>) -> String {
    let host = evidence.host.clone().unwrap_or_default();
    let mut domains = evidence
        .pci
        .iter()
        .filter(|device| device.kind == PciKind::NvidiaGpu)
        .filter_map(|device| device.iommu_domain.as_ref());
    joined([
        node.map(str::to_owned),
        host.kernel.map(|kernel| format!("Linux {kernel}")),
        evidence.in_virtual_machine().then(|| "virtual machine".to_owned()),
        host.container.as_ref().map(|kind| format!("{kind} container")),
        host.container.and(host.shm_bytes).map(|bytes| format!("/dev/shm {}", words::bytes(bytes))),
        domains.next().map(|domain| format!("IOMMU {domain}")),
    ])
}

fn driver(evidence: &Evidence) -> String {
    let version = environment::driver(evidence);
    let libcuda = evidence.driver.libcuda_version.as_ref();
    joined([
        version.map(|version| version.value.to_string()),
        libcuda
            .filter(|libcuda| version.is_none_or(|version| version.value != libcuda.value))
            .map(|libcuda| format!("libcuda {}", libcuda.value)),
        environment::driver_cuda(evidence)
            .map(|limit| format!("supports up to CUDA {}", limit.value)),
        evidence
            .host
            .as_ref()
            .and_then(|host| host.cuda_devices)
            .map(|count| format!("cuInit works and offers {}", words::count(count, "GPU"))),
    ])
}

fn describe(evidence: &Evidence, gpu: &Gpu) -> String {
    let link = gpu.link.as_ref();
    joined([
        environment::gpu_name(evidence, gpu)
            .or(gpu.compute_capability.is_none().then_some("unnamed"))
            .map(str::to_owned),
        environment::arch(evidence, gpu).map(|arch| arch.to_string()),
        gpu.usage.as_ref().and_then(|usage| usage.memory_total_mib).map(|mib| format!("{mib} MiB")),
        link.and_then(|link| link.max_generation.zip(link.lanes))
            .map(|(generation, lanes)| format!("PCIe {generation} x{lanes}")),
    ])
}

fn cuda(evidence: &Evidence) -> String {
    let toolkits = evidence.toolkits.iter().filter_map(|toolkit| {
        let role = match toolkit.role {
            ToolkitRole::Built => "built with",
            ToolkitRole::Runtime => "runtime",
            ToolkitRole::Compiler => "toolkit",
            ToolkitRole::Unknown => return None,
        };
        Some(format!("{role} {}", toolkit.version))
    });
    toolkits.collect::<Vec<_>>().join(", ")
}

fn jit_cache(host: &Host) -> Option<String> {
    let cache = host.jit_cache.as_ref()?;
    Some(joined([
        Some(cache.directory.path.clone()),
        Some(words::bytes(cache.size_bytes)),
        cache.directory.file_system.as_ref().map(|kind| format!("on {kind}")),
    ]))
}

fn code(evidence: &Evidence) -> Option<String> {
    let with_kernels = || evidence.binaries.iter().filter(|binary| !binary.modules.is_empty());
    let is_native =
        |binary: &&Binary| binary.verdicts.values().all(|verdict| *verdict == Verdict::Native);
    let (all, native) = (with_kernels().count(), with_kernels().filter(is_native).count());
    let is_partial = |binary: &&Binary| binary.verdicts.values().max() == Some(&Verdict::Partial);
    let partly = match with_kernels().filter(is_partial).count() {
        0 => String::new(),
        partial => format!(", and in part in {partial}"),
    };
    (all > 0).then(|| format!("native in {native} of {}{partly}", words::count(all, "library")))
}
