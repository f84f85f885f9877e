use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::DriverLibraryMismatch,
    title: "The driver's libraries and its kernel module differ",
    detects: "CUDA error 803, NVML's version mismatch, the kernel's API mismatch, or a libcuda or NVML library whose version is not the loaded module's. A forward-compatibility libcuda that is newer than the module is normal.",
    matters: "No new CUDA program can start, and many report it as a missing GPU. The usual cause is a package upgrade while the old module stayed loaded.",
    example: Pasted("Failed to initialize NVML: Driver/library version mismatch"),
    fix: "Reboot, to load the kernel module that was installed with the libraries. That ends the jobs that are still running. If the versions differ afterwards, two driver installations are mixed: remove one.",
    sources: &[sources::FORWARD_COMPATIBILITY],
    check: Check::Single(check),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let driver = &evidence.driver;
    let compat = environment::compat_libcuda(evidence);
    let error =
        evidence.error(&["cudaErrorSystemDriverMismatch", "NVML_ERROR_LIB_RM_VERSION_MISMATCH"]);
    let differing = driver.version.as_ref().and_then(|module| {
        let is_forward = compat.is_some()
            || evidence.error(&["cudaErrorCompatNotSupportedOnDevice"]).is_some()
            || evidence.has(MessageKind::ForwardCompatActive);
        let is_intended = |libcuda: &&Fact<Version>| is_forward && libcuda.value > module.value;
        let libcuda = driver.libcuda_version.iter().filter(|libcuda| !is_intended(libcuda));
        let mut libraries = libcuda.chain(&driver.nvml_version);
        let library = libraries.find(|library| !library.value.agrees_with(&module.value))?;
        Some((library, module)).filter(|_| !environment::cuda_works(evidence) || error.is_some())
    });
    let logged = evidence.message(MessageKind::ModuleMismatch);
    let versions = match (differing, logged) {
        (Some((library, module)), _) => Some((library.value.clone(), module.value.clone())),
        (None, Some(logged)) => logged.value("client").zip(logged.value::<Version>("module")),
        (None, None) => error.map(|_| None)?,
    };
    let with_quotes = |draft: Draft| {
        let versions = differing.into_iter().flat_map(|(library, module)| [library, module]);
        draft.quotes(versions).quotes(logged).quotes(error)
    };

    let then_and_now = versions.as_ref().zip(driver.version.as_ref());
    let rebooted = then_and_now.is_some_and(|((_, module), now)| !module.agrees_with(&now.value));
    if differing.is_none() && error.is_none() && (rebooted || environment::cuda_works(evidence)) {
        let summary = "the log shows a program whose driver library differed from the kernel module, but that module has been replaced, or works now";
        let fix = "Nothing, unless that program still fails.";
        return Some(with_quotes(Draft::new(Note, Likely, summary)).fix(fix));
    }
    let nvml = driver.nvml_version.as_ref().map(|nvml| (nvml.value.clone(), "another".to_owned()));
    let summary = match versions.map(|(library, module)| (library, module.to_string())).or(nvml) {
        Some((library, module)) => format!(
            "the driver's libraries are version {library}, but the loaded kernel module is {module}"
        ),
        None => {
            "the driver's libraries and the loaded kernel module are of different versions".into()
        }
    };
    let summary = summary + ", so nvidia-smi or new CUDA programs fail to start";
    let draft = with_quotes(Draft::new(Error, Certain, summary));
    Some(match compat.and_then(|library| library.path.as_ref()) {
        Some(path) => draft.subjects([path]).fix(format!(
            "{path} belongs to a forward-compatibility package that does not fit this driver. Take its folder off LD_LIBRARY_PATH and out of /etc/ld.so.conf.d."
        )),
        None if evidence.in_container() => draft.fix(
            "If nvidia-smi fails on the host too, reboot the host. Otherwise the image has a libcuda of its own, often in /usr/local/cuda/compat: remove it, so that the host's is used.",
        ),
        None => draft,
    })
}
