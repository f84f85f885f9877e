use crate::rules::prelude::*;
use gpuwhy_evidence::Library;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::LibraryConflict,
    title: "Libraries of different CUDA installations are mixed",
    detects: "A framework that loaded another cuDNN or CUDA than it was built with, an NVIDIA symbol or symbol version that the loaded library lacks, two major versions of one library in a program, or an older library on LD_LIBRARY_PATH that hides the Python environment's own.",
    matters: "The program fails at import, or later with errors that point elsewhere. An old entry in LD_LIBRARY_PATH is the usual cause.",
    example: Example::Pasted(
        "ImportError: libcusparse.so.12: undefined symbol: __nvJitLinkComplete_12_4, version libnvJitLink.so.12",
    ),
    fix: "Wheels and conda packages bring their own CUDA libraries, so try without the system's. If that does not help, install the version that the program was built with.\n$ env -u LD_LIBRARY_PATH COMMAND",
    sources: &[sources::CUDNN_CONFLICT_CASE],
    causes: &[FindingId::LibraryInitFailed],
    check,
};

const TOOLKIT_SYMBOLS: [&str; 12] = [
    "cuda",
    "cublas",
    "cudnn",
    "cufft",
    "curand",
    "cusolver",
    "cusparse",
    "cupti",
    "nccl",
    "nvJitLink",
    "nvrtc",
    "ZN5cudnn",
];
/// The libraries in which newer releases add symbols that their users then require.
const FRAGILE: [&str; 5] = ["libnvJitLink", "libcudnn", "libnccl", "libcublas", "libcublasLt"];

fn check(evidence: &Evidence) -> Option<Draft> {
    let path = evidence
        .variable("LD_LIBRARY_PATH")
        .filter(|path| !path.value.is_empty())
        .map(|path| path.quote.clone());
    let draft = by_symbol(evidence)
        .or_else(|| by_report(evidence))
        .or_else(|| by_hiding(evidence))
        .or_else(|| by_listing(evidence))?;
    Some(draft.quotes(path))
}

fn by_symbol(evidence: &Evidence) -> Option<Draft> {
    let is_toolkit = |name: &str| {
        TOOLKIT_SYMBOLS
            .iter()
            .any(|start| name.trim_start_matches('_').trim_start_matches("lib").starts_with(start))
    };
    let relevant = evidence
        .messages_of(MessageKind::UndefinedSymbol)
        .filter(|message| message.fields.values().any(|name| is_toolkit(name)));
    let message = relevant.max_by_key(|message| message.fields.len())?;
    let library = message.text("culprit").unwrap_or("library");
    let lacks = message.text("symbol").map_or_else(|| "a symbol version".to_owned(), str::to_owned);
    let summary = format!(
        "loading failed: the {library} that was found lacks {lacks}, so it is from another release than the program was built with"
    );
    Some(Draft::new(Error, Likely, summary).subjects(message.text("culprit")).quote(&message.quote))
}

fn by_report(evidence: &Evidence) -> Option<Draft> {
    if let Some(message) = evidence.message(MessageKind::CompilerClash) {
        let (found, wanted) = (message.text("found")?, message.text("wanted")?);
        let draft = Draft::new(
            Error,
            Certain,
            format!(
                "the extension cannot be built: the toolkit is CUDA {found}, but PyTorch was built with {wanted}"
            ),
        );
        return Some(draft.quote(&message.quote).fix(format!("Point CUDA_HOME at a CUDA {wanted} toolkit, or install the PyTorch build for CUDA {found}.")));
    }
    if let Some(message) = evidence.message(MessageKind::LibraryVersionClash) {
        let summary = match message.text("found").zip(message.text("wanted")) {
            Some((found, wanted)) => format!(
                "the program was built with version {wanted} of a CUDA component, but found {found}, which it cannot use"
            ),
            None => "the program found another version of a CUDA library than it was built with, and cannot use it"
                .to_owned(),
        };
        return Some(Draft::new(Error, Certain, summary).quote(&message.quote));
    }
    if let Some(error) =
        evidence.error(Api::Cudnn, &[1002, 3006]).or(evidence.error(Api::Curand, &[100]))
    {
        return Some(
            Draft::new(
                Error,
                Likely,
                format!("{} fails because it was loaded with parts of another version", error.api),
            )
            .quote(&error.quote),
        );
    }
    let message = evidence.message(MessageKind::SeveralInstalls)?;
    let draft = Draft::new(
        Warning,
        Certain,
        "builds of one package for several CUDA releases are installed over each other, so the wrong one can be loaded",
    );
    Some(draft.quote(&message.quote).fix("Uninstall them all, then install the one that you need."))
}

fn by_hiding(evidence: &Evidence) -> Option<Draft> {
    let older = evidence.libraries.iter().filter_map(|picked| {
        let own = picked.hides.as_deref()?;
        let (found, wanted) = picked.version.as_ref().zip(own.version.as_ref())?;
        (found.release() < wanted.release()).then_some((picked, own, found, wanted))
    });
    let (picked, own, found, wanted) =
        older.max_by_key(|(picked, ..)| FRAGILE.contains(&picked.stem()))?;
    let by = picked.found_by.as_deref().unwrap_or("the loader");
    let summary = format!(
        "{by} puts {} {found} ahead of the Python environment's own {wanted}, so imports can fail",
        picked.stem()
    );
    let draft = Draft::new(
        if FRAGILE.contains(&picked.stem()) { Warning } else { Note },
        Possible,
        summary,
    );
    let fix = format!("Take that library out of {by} while you use this environment.");
    Some(draft.subjects([&picked.name]).quote(&picked.quote).quote(&own.quote).fix(fix))
}

/// On a live machine, several releases are merely installed. In ldd's output they share a program.
fn by_listing(evidence: &Evidence) -> Option<Draft> {
    let loaded = || {
        evidence.libraries.iter().filter(|library| {
            library.path.is_some()
                && library.found_by.is_none()
                && library.name.starts_with("libcu")
        })
    };
    let is_rival = |a: &Library, b: &Library| {
        let near = a.quote.source == b.quote.source
            && a.quote.line.zip(b.quote.line).is_some_and(|(a, b)| a.abs_diff(b) < 100);
        near && a.stem() == b.stem() && !a.name.starts_with(&b.name) && !b.name.starts_with(&a.name)
    };
    let (a, b) = loaded().find_map(|a| Some((a, loaded().find(|b| is_rival(a, b))?)))?;
    let draft = Draft::new(
        Warning,
        Possible,
        format!("both {} and {} are loaded, which can crash the program", a.name, b.name),
    );
    Some(
        draft
            .subjects([&a.name, &b.name])
            .quote(&a.quote)
            .quote(&b.quote)
            .fix("Build every part of the program with one CUDA release."),
    )
}
