use crate::analysis::build_advice;
use crate::knowledge::architectures::{ORIN, machine_code_rule, ptx_compiles};
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::NoKernelImage,
    title: "The program has no code for this GPU",
    detects: "CUDA errors 209 and 98, a library's architecture mismatch, or a file or a framework's list of architectures with nothing that the GPU can run or compile. The list is judged, not the framework's warning: sm_86 code runs on sm_89. A file that lacks code for only some of its kernels is a warning, unless it is plainly built to pick kernels by GPU.",
    matters: "Every kernel launch fails. The GPU is newer than the build, or so old that the build has dropped it.",
    example: Example::Pasted(
        "CUDA error: no kernel image is available for execution on the device",
    ),
    fix: "Install a build that covers this GPU, or build the program for it. To be told its architecture, give gpuwhy the output of this too:\n$ nvidia-smi -L",
    sources: &[sources::PLATFORM, sources::FAT_BINARIES],
    causes: &[FindingId::LibraryInitFailed, FindingId::OutOfMemory],
    check,
};

fn check(evidence: &Evidence) -> Option<Draft> {
    by_report(evidence).or_else(|| {
        let found = [by_files(evidence), by_modules(evidence)].into_iter().flatten();
        found.rev().max_by_key(|draft| draft.finding.severity)
    })
}

fn by_versions(evidence: &Evidence) -> Option<Draft> {
    let has_other_word = evidence.has(MessageKind::BuiltArchs)
        || evidence.has(MessageKind::BuiltTooEarly)
        || !evidence.binaries.is_empty();
    let (gpu, arch) = environment::archs(evidence)
        .next()
        .filter(|_| environment::is_pytorch_build(evidence) && !has_other_word)?;
    environment::archs(evidence)
        .all(|(_, arch)| environment::is_unserved(evidence, arch))
        .then_some(())?;
    let toolkit = environment::newest_toolkit(evidence)?;
    let summary = format!(
        "a PyTorch wheel for CUDA {} has no code for {}, so every kernel launch fails",
        toolkit.version,
        environment::describe(gpu, arch)
    );
    Some(
        Draft::new(Error, Likely, summary)
            .subjects([gpu.model()])
            .quote(&toolkit.quote)
            .fix(build_advice::rebuild(&[arch])),
    )
}

fn by_files(evidence: &Evidence) -> Option<Draft> {
    let found = incompatibility::find(evidence, Trouble::NoCode)?;
    let summary = format!(
        "{} no code that {} can run, so any kernel from there fails to launch",
        found.subject("has", "have"),
        found.gpus(evidence)
    );
    let may_run = found.cases.iter().all(|case| {
        let cubins = case.binary.modules.iter().flat_map(|modules| &modules.cubin);
        case.gpu.is_some_and(|gpu| depends_on_driver(evidence, cubins, gpu))
    });
    let draft = found.draft(Error, summary, found.rebuild());
    Some(if may_run { doubted(draft) } else { draft })
}

/// Whether the driver is unknown, and a new one would run this machine code.
fn depends_on_driver<'a>(
    evidence: &Evidence,
    mut cubins: impl Iterator<Item = &'a Arch>,
    gpu: Arch,
) -> bool {
    let runs = machine_code_rule(Some(&Version::new(&[u32::MAX])));
    gpu.number == ORIN
        && environment::driver_cuda(evidence).is_none()
        && cubins.any(|code| runs(*code, gpu))
}

fn doubted(mut draft: Draft) -> Draft {
    draft.finding.confidence = Possible;
    draft.finding.summary += ", unless the driver supports CUDA 13.2";
    let fix = format!(
        "From CUDA 13.2, Orin also runs sm_80 and sm_86 code; give gpuwhy the driver's version too. {}",
        draft.finding.fix
    );
    draft.fix(fix)
}

fn by_modules(evidence: &Evidence) -> Option<Draft> {
    let found = incompatibility::find(evidence, Trouble::SomeKernelsMissing)?;
    let coverage = &found.cases[0].coverage;
    let summary = format!(
        "{} kernels with no code that {} can run, in {} of {}, so the first call of one fails",
        found.subject("has", "have"),
        found.gpus(evidence),
        coverage.missing_modules,
        words::count(
            coverage
                .missing_modules
                .saturating_add(coverage.native_modules)
                .saturating_add(coverage.jit_modules),
            "module"
        )
    );
    let fix = format!(
        "Unless the program avoids those kernels on this GPU, build all of its objects and static libraries for the same architectures. {}",
        found.rebuild()
    );
    let mut draft = found.draft(Warning, summary, fix);
    draft.finding.confidence = draft.finding.confidence.min(Likely);
    Some(draft)
}

fn by_report(evidence: &Evidence) -> Option<Draft> {
    let error = evidence
        .error(Api::Cuda, &[209, 98])
        .or(evidence.error(Api::Cudnn, &[3007]))
        .or(evidence.error(Api::Cublas, &[8]));
    let signs = [MessageKind::NoDeviceCode, MessageKind::GpuBelowMinimum];
    let range = evidence.message(MessageKind::BuiltRange).filter(|range| {
        let (Some(oldest), Some(newest)) =
            (range.value::<Arch>("minimum"), range.value::<Arch>("arch"))
        else {
            return false;
        };
        environment::archs(evidence).any(|(_, gpu)| gpu < oldest || gpu.major() > newest.major())
    });
    let (built, machine_code_runs) =
        (environment::built_archs(evidence), environment::machine_code_rule(evidence));
    let uncovered = built.as_ref().and_then(|(machine_code, ptx, _)| {
        environment::archs(evidence).find(|(_, gpu)| {
            !machine_code.iter().any(|code| machine_code_runs(*code, *gpu))
                && !ptx.iter().any(|code| ptx_compiles(*code, *gpu))
        })
    });
    let confidence = match error {
        _ if uncovered.is_some() || signs.iter().any(|sign| evidence.has(*sign)) => Certain,
        Some(error) if error.code == 209 => Certain,
        // cuBLAS says the same when the GPU only lacks one data type.
        Some(error) => {
            if error.api == Api::Cublas {
                Possible
            } else {
                Likely
            }
        }
        None if range.is_some() => Likely,
        None => return by_versions(evidence),
    };
    let archs: Vec<_> = environment::archs(evidence).collect();
    let only_kind =
        archs.first().copied().filter(|(_, first)| archs.iter().all(|(_, arch)| arch == first));
    let target = uncovered.or(only_kind);
    let mut summary = format!(
        "the program has no code for {}, so it fails there",
        environment::describe_any(target)
    );
    if let Some((machine_code, ..)) =
        built.as_ref().filter(|(machine_code, ..)| uncovered.is_some() && !machine_code.is_empty())
    {
        summary += &format!("; it was built for {}", words::list(machine_code));
    }
    // A framework also warns about a card that only drives the display.
    let is_busy =
        |gpu: &Gpu| gpu.usage.as_ref().is_some_and(|usage| usage.utilization_percent > Some(50));
    let works_on_another =
        error.is_none() && evidence.gpus.len() > 1 && evidence.gpus.iter().any(is_busy);
    let may_run = error.is_none()
        && built.as_ref().zip(uncovered).is_some_and(|((machine_code, ..), (_, gpu))| {
            depends_on_driver(evidence, machine_code.iter(), gpu)
        });
    let draft = Draft::new(if works_on_another { Note } else { Error }, confidence, summary)
        .quotes(error.map(|error| error.quote.clone()))
        .quotes(environment::quotes_of(evidence, &signs))
        .quotes(range.map(|range| range.quote.clone()))
        .quotes(built.map(|(.., quote)| quote.clone()));
    let draft = match target {
        Some((gpu, arch)) => draft.subjects([gpu.model()]).fix(build_advice::rebuild(&[arch])),
        None => draft,
    };
    Some(if may_run { doubted(draft) } else { draft })
}
