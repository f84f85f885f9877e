use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::PtxTooNew,
    title: "The PTX is newer than the driver's compiler",
    detects: "CUDA error 222, a compiler that refuses a PTX version, error 218 with a toolkit newer than the driver, or a file whose only code for the GPU is PTX that the driver does not read.",
    matters: "A newer toolkit runs on an older driver of the same major release only while it has machine code for the GPU. Its PTX needs a driver at least as new as itself.",
    example: Pasted("CUDA error: the provided PTX was compiled with an unsupported toolchain."),
    fix: "Upgrade the driver to the toolkit's release, or build with a toolkit no newer than the \"CUDA Version\" that nvidia-smi shows, or build machine code for this GPU so that no PTX is needed.",
    sources: &[sources::BEST_PRACTICES, sources::PTX],
    check: Check::FirstOf(&[by_report, by_files]),
};

fn by_files(evidence: &Evidence) -> Option<Draft> {
    let found = incompatibility::find(evidence, Incompatibility::PtxTooNew)?;
    let version = found.cases.iter().filter_map(|case| case.coverage.ptx_version.as_ref()).max()?;
    let (files_have, lack) = (found.subject("has", "have"), found.lack());
    let (gpus, driver) = (found.gpus(), environment::the_driver(evidence));
    let summary = format!(
        "{files_have} {lack} for {gpus}, and PTX of version {version}, which {driver} cannot compile, so those kernels fail"
    );
    let driver = toolkits::release_of_ptx(version).map(|release| release.paired_driver.clone());
    let driver = driver.map(|driver| environment::also_for_the_gpus(evidence, driver));
    let target = words::optional(" to ", driver, " or newer");
    let fix = format!("Upgrade the driver{target}, or do without the PTX. {}", found.rebuild());
    Some(found.draft(Error, summary, fix))
}

const UNSUPPORTED: &str = "cudaErrorUnsupportedPtxVersion";

fn by_report(evidence: &Evidence) -> Option<Draft> {
    let refused = evidence.message(MessageKind::PtxVersionRefused);
    let error = evidence.error(&[UNSUPPORTED, "cudaErrorInvalidPtx"]);
    let ahead = environment::toolkit_ahead_of_driver(evidence);
    let mut needed = ahead.as_ref().and_then(|(toolkit, _)| toolkits::release(&toolkit.version));
    let driver = environment::the_driver(evidence);
    let are_versions_known = environment::oldest_toolkit(evidence).is_some()
        && environment::driver_cuda(evidence).is_some();
    let (confidence, why) = if let Some(refused) = refused {
        let (wanted, found) = (refused.value("wanted")?, refused.text("found")?);
        needed = toolkits::release_of_ptx(&wanted);
        let origin = words::optional(", from CUDA ", needed.map(|release| &release.version), "");
        let limit = format!("the compiler that got it reads only up to {found}");
        (Certain, format!("the program's PTX is version {wanted}{origin}, but {limit}"))
    } else if let Some((toolkit, limit)) = &ahead {
        let (built, limit) = (toolkit.version.release(), &limit.value);
        let why = format!(
            "the program's PTX is from CUDA {built}, but {driver} compiles only up to CUDA {limit}"
        );
        (if error?.is(&[UNSUPPORTED]) { Certain } else { Likely }, why)
    } else if error?.is(&[UNSUPPORTED]) {
        (Certain, format!("the program's PTX is from a newer toolkit than {driver} supports"))
    } else if are_versions_known {
        // The versions fit, so cudaErrorInvalidPtx means that the PTX itself is invalid.
        return None;
    } else {
        let why = "the driver could not compile the program's PTX; old drivers say this of PTX that is too new";
        (Possible, why.to_owned())
    };
    let versions =
        ahead.into_iter().flat_map(|(toolkit, limit)| [toolkit.quote.clone(), limit.quote]);
    let draft = Draft::new(Error, confidence, format!("kernels fail to load: {why}"));
    let draft = draft.causes(&[DriverTooOld]);
    let mut draft = draft.quotes(refused).quotes(error).quotes(versions);
    if let Some(release) = needed {
        let target = format!("{} or newer", release.paired_driver);
        draft = draft.fix(RULE.fix.replace("the toolkit's release", &target));
    }
    let better = [ToolkitLacksArch, NoKernelImage];
    Some(draft.when(confidence == Possible, |draft| draft.unless(&better)))
}
