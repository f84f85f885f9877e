use gpuwhy_evidence::Message;

use super::prelude::*;

pub const RULE: Rule = Rule {
    id: "blas-unoptimized",
    title: "Linear algebra runs on the reference BLAS",
    detects: "R or a linked program on R's own libRblas or Debian's reference libblas, or a NumPy that was built with no BLAS.",
    matters: "The reference BLAS uses one core and no vector instructions. An optimised one is many times faster, before any GPU is involved.",
    example: Example::Pasted(
        "Matrix products: default\nBLAS:   /usr/lib/x86_64-linux-gnu/blas/libblas.so.3.11.0",
    ),
    fix: "Install an optimised BLAS. On Debian and Ubuntu it takes over at once; an R with its own libRblas must be built with --with-blas.\n$ sudo apt install libopenblas0-pthread",
    sources: &[sources::BLAS_CASE],
    causes: &[],
    check,
};

/// Debian's reference library is known by its folder. R's own can have been replaced under its name.
fn confidence_of_reference(path: &str) -> Option<Confidence> {
    let lower = path.to_lowercase();
    if ["openblas", "veclib", "mkl", "microsoft", "ropen", "atlas", "accelerate"]
        .iter()
        .any(|name| lower.contains(name))
    {
        return None;
    }
    if path.contains("/blas/libblas.so") || path.contains("/libblas/libblas.so") {
        return Some(Certain);
    }
    path.contains("/libRblas.").then_some(Likely)
}

fn check(evidence: &Evidence) -> Option<Draft> {
    if let Some(message) = evidence.message(Sign::BlasAbsent) {
        let summary =
            "NumPy was built without a BLAS, so matrix products run in its own slow loops";
        let fix = "Use the wheel, which brings OpenBLAS, or rebuild NumPy with OpenBLAS's headers installed.\n$ pip install --force-reinstall --only-binary=:all: numpy";
        return Some(
            Draft::new(Warning, Certain, summary)
                .subjects(["NumPy"])
                .quote(&message.quote)
                .fix(fix),
        );
    }
    let is_generic = |message: &&Message| {
        message.text("name") == Some("blas")
            && message.text("path").is_some_and(|path| path.starts_with("/usr/lib"))
    };
    if let Some(message) = evidence.messages_of(Sign::BlasLibrary).find(is_generic) {
        let summary = "NumPy found no optimised BLAS when it was built and uses the system's libblas, which by default is the reference one";
        return Some(
            Draft::new(Warning, Possible, summary).subjects(["NumPy"]).quote(&message.quote),
        );
    }
    let reported = evidence
        .messages_of(Sign::BlasLibrary)
        .filter_map(|message| Some((message.text("path")?, &message.quote)));
    let linked = evidence
        .libraries
        .iter()
        .filter_map(|library| Some((library.path.as_deref()?, &library.quote)));
    let (path, quote, confidence) = reported
        .chain(linked)
        .find_map(|(path, quote)| Some((path, quote, confidence_of_reference(path)?)))?;
    Some(
        Draft::new(
            // A job that works on the GPU may load it and never call it.
            if crate::job::on_gpu(evidence).is_some() { Note } else { Warning },
            confidence,
            format!("{path} is the reference BLAS, which uses one core"),
        )
        .subjects([path])
        .quote(quote),
    )
}
