use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::ToolkitLacksArch,
    title: "The CUDA toolkit cannot compile for this GPU",
    detects: "nvcc, ptxas, NVRTC or a framework refusing an architecture, or a toolkit that can make no machine code that the GPU runs. A framework's own toolkit is judged, not the system's nvcc beside it.",
    matters: "A toolkit older than the GPU leaves it to slow JIT compilation at best. One that has dropped the GPU cannot serve it at all.",
    example: Pasted("nvcc fatal : Unsupported gpu architecture 'compute_90'"),
    fix: "Use a toolkit, or a build of the framework, whose CUDA release knows this GPU. Check which nvcc comes first on the PATH: a distribution's package is often an old one.",
    sources: &[sources::PTX, sources::RELEASE_NOTES],
    check: Check::FirstOf(&[by_refusal, by_versions, by_fallback]),
};

fn by_refusal(evidence: &Evidence) -> Option<Draft> {
    let has_fallback = evidence.has(MessageKind::CompilerFallback);
    let message = evidence.message(MessageKind::ArchRefused).filter(|_| !has_fallback)?;
    let named =
        message.value("arch").or_else(|| evidence.message(MessageKind::ArchOption)?.value("arch"));
    let arch: Option<Arch> = named.or_else(|| Some(environment::archs(evidence).next()?.1));
    let known = arch.and_then(architectures::find);
    let mut toolkits = evidence.toolkits.iter();
    let toolkit =
        known.and_then(|known| toolkits.find(|toolkit| !known.is_target_of(&toolkit.version)));
    let compiler = toolkit.map(|toolkit| format!("CUDA {}", toolkit.version.release()));
    let compiler = compiler.as_deref().unwrap_or("the CUDA compiler");
    let target = arch.map_or_else(|| "this GPU's architecture".to_owned(), |arch| arch.to_string());
    let summary = format!("{compiler} cannot compile for {target}, so the build fails");
    let draft = Draft::new(Error, Certain, summary).subjects(arch).quote(message).quotes(toolkit);
    let or_drop_it = " If you have no such GPU, take it out of the build's list of architectures.";
    Some(draft.fix(words::optional("", known.map(use_other_toolkit), or_drop_it)))
}

fn use_other_toolkit(known: &architectures::Architecture) -> String {
    build_advice::toolkits_for(known)
        + " Use such a toolkit, or a build of the framework made with one."
}

fn by_versions(evidence: &Evidence) -> Option<Draft> {
    let newest = environment::newest_toolkit(evidence)?;
    let is_unserved = |arch| environment::is_unserved(evidence, arch);
    let (gpu, arch) = environment::archs(evidence).find(|(_, arch)| is_unserved(*arch))?;
    let known = architectures::find(arch)?;
    let (verb, effect) = match newest.version < known.first_toolkit {
        true => ("is older than", "jobs start slowly there, or fail"),
        false => ("has dropped", "what is built with it fails there"),
    };
    let whose =
        if newest.role == ToolkitRole::Compiler { "the installed" } else { "the program's" };
    let (cuda, target) = (newest.version.release(), environment::describe(gpu, arch));
    let summary =
        format!("{whose} CUDA {cuda} {verb} {target} and has no machine code for it, so {effect}");
    // An old card that only drives the display harms nothing.
    let others_served = environment::archs(evidence).any(|(_, other)| !is_unserved(other));
    let draft = Draft::new(if others_served { Note } else { Warning }, Likely, summary)
        .subjects([gpu.model()])
        .quote(newest)
        .fix(use_other_toolkit(known));
    let announced =
        evidence.has(MessageKind::JitAnnounced) || evidence.has(MessageKind::BuiltTooEarly);
    // If the program itself reported the consequence, that finding already says all of this.
    let has_failed = evidence
        .error(&["cudaErrorNoKernelImageForDevice", "cudaErrorInvalidDeviceFunction"])
        .is_some()
        || evidence.has(MessageKind::BuiltArchs)
        || evidence.has(MessageKind::GpuBelowMinimum);
    let draft =
        if has_failed { draft.unless(&[NoKernelImage]) } else { draft.causes(&[NoKernelImage]) };
    Some(draft.when(announced, |draft| draft.unless(&[JitRequired])))
}

fn by_fallback(evidence: &Evidence) -> Option<Draft> {
    let message = evidence.message(MessageKind::CompilerFallback)?;
    let arch: Arch = message
        .value("arch")
        .or_else(|| evidence.message(MessageKind::ArchRefused)?.value("arch"))?;
    let summary = format!(
        "the framework's compiler does not know {arch}, and falls back on slower or more generic compilation"
    );
    Some(Draft::new(Warning, Certain, summary).subjects([arch]).quote(message))
}
