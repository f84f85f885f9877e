use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::BlasUnoptimized,
    title: "Linear algebra runs on a slow CPU BLAS",
    detects: "R or a linked program on R's own libRblas or Debian's reference libblas, or a NumPy that was built with no BLAS. Under `gpuwhy blas`, also an OpenBLAS that chose kernels for a much older CPU.",
    matters: "The reference BLAS uses one core and no vector instructions. An optimised one is many times faster, before any GPU is involved. An OpenBLAS that is older than the CPU may not recognise it, and then leaves its wide vector units unused.",
    example: Pasted(
        "Matrix products: default\nBLAS:   /usr/lib/x86_64-linux-gnu/blas/libblas.so.3.11.0",
    ),
    fix: "Install an optimised BLAS. On Debian and Ubuntu it takes over at once; an R with its own libRblas must be built with --with-blas.\n$ sudo apt install libopenblas0-pthread",
    sources: &[sources::BLAS_CASE],
    check: Check::Single(check),
};

/// How sure it is that this is the reference BLAS. Debian's is known by its folder. R's libRblas is
/// less sure, since people replace it with an optimised library of the same name.
fn confidence_of_reference(path: &str) -> Option<Confidence> {
    let lower = path.to_lowercase();
    let optimised = ["openblas", "veclib", "mkl", "microsoft", "ropen", "atlas", "accelerate"];
    if optimised.iter().any(|name| lower.contains(name)) {
        return None;
    }
    if path.contains("/blas/libblas.so") || path.contains("/libblas/libblas.so") {
        return Some(Certain);
    }
    path.contains("/libRblas.").then_some(Likely)
}

/// OpenBLAS's kernels for CPUs without AVX.
const GENERIC_KERNELS: [&str; 9] = [
    "katmai",
    "prescott",
    "core2",
    "penryn",
    "dunnington",
    "nehalem",
    "atom",
    "barcelona",
    "generic",
];

fn by_blas_command(blas: &Blas) -> Option<Draft> {
    let spent: f64 = blas.routines.iter().map(|routine| routine.cpu_seconds()).sum();
    // A job that spent almost no time in the BLAS has nothing to gain.
    let is_minor = blas.job.as_ref().is_some_and(|job| spent < 0.01 * job.seconds);
    let severity = if is_minor { Note } else { Warning };
    blas.libraries.iter().find_map(|library @ BlasLibrary { path, .. }| {
        // A library that reports its threads is optimised, whatever its file is called.
        match confidence_of_reference(path).filter(|_| library.threads.is_none()) {
            Some(confidence) => {
                Some(reference_blas(severity, confidence, path).observed("loaded", path))
            }
            None => by_kernels(severity, library, blas.cpu_vectors.as_ref()?),
        }
    })
}

fn by_kernels(severity: Severity, library: &BlasLibrary, vectors: &str) -> Option<Draft> {
    let is_generic = |name: &&String| GENERIC_KERNELS.contains(&name.to_lowercase().as_str());
    let kernels = library.kernels.as_ref().filter(is_generic)?;
    let configuration = library.configuration.as_deref().unwrap_or_default();
    let fitting = if vectors == "AVX-512" { "SkylakeX" } else { "Haswell" };
    let fix = match configuration.contains("DYNAMIC_ARCH") {
        true => format!(
            "Install a newer OpenBLAS, or choose its kernels by hand. Risk: on a CPU without {vectors}, this setting crashes the program.\n$ export OPENBLAS_CORETYPE={fitting}"
        ),
        false => "Install an OpenBLAS that was built for this CPU, or with DYNAMIC_ARCH=1.".into(),
    };
    let summary = format!(
        "OpenBLAS runs its generic {kernels} kernels, which leave this CPU's {vectors} unused"
    );
    let draft = Draft::new(severity, Certain, summary).subjects([&library.path]);
    Some(draft.observed(&library.path, configuration).fix(fix).cite(sources::PRESCOTT_CASE))
}

fn reference_blas(severity: Severity, confidence: Confidence, path: &str) -> Draft {
    let summary = format!(
        "{path} is the reference BLAS, which uses one core and is many times slower than an optimised one"
    );
    Draft::new(severity, confidence, summary).subjects([path])
}

fn check(evidence: &Evidence) -> Option<Draft> {
    if let Some(draft) = evidence.blas.as_ref().and_then(by_blas_command) {
        return Some(draft);
    }
    if let Some(message) = evidence.message(MessageKind::BlasAbsent) {
        let summary =
            "NumPy was built without a BLAS, so matrix products run in its own slow loops";
        let fix = "Rebuild NumPy with OpenBLAS's headers installed, or install the wheel, which brings OpenBLAS. Risk: this takes the newest NumPy, unless you name a version.\n$ pip install --force-reinstall --only-binary=:all: numpy";
        let draft = Draft::new(Warning, Certain, summary);
        return Some(draft.subjects(["NumPy"]).quote(message).fix(fix));
    }
    let is_generic = |message: &&Message| {
        message.text("name") == Some("blas")
            && message.text("path").is_some_and(|path| path.starts_with("/usr/lib"))
    };
    if let Some(message) = evidence.messages_of(MessageKind::BlasLibrary).find(is_generic) {
        let summary = "NumPy found no optimised BLAS when it was built and uses the system's libblas, which by default is the slow reference one";
        return Some(Draft::new(Warning, Possible, summary).subjects(["NumPy"]).quote(message));
    }
    let messages = evidence.messages_of(MessageKind::BlasLibrary);
    let reported = messages.map(|message| (message.text("path"), &message.quote));
    let linked = evidence.libraries.iter().map(|library| (library.path.as_deref(), &library.quote));
    let (path, quote, confidence) = reported
        .chain(linked)
        .find_map(|(path, quote)| Some((path?, quote, confidence_of_reference(path?)?)))?;
    // A job that works on the GPU may load it and never call it.
    let severity = if job::on_gpu(evidence).is_some() { Note } else { Warning };
    Some(reference_blas(severity, confidence, path).quote(quote))
}
