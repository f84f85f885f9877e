use crate::analysis::storage;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::JitCacheDisabled,
    title: "The JIT cache is switched off",
    detects: "CUDA_CACHE_DISABLE=1, or a cache size of 0.",
    matters: "Whatever the driver must compile, it compiles again at every start.",
    example: Example::Pasted("export CUDA_CACHE_DISABLE=1"),
    fix: "Unset it, and take it out of the script or image that sets it.",
    sources: &[sources::VARIABLES],
    causes: &[],
    check: |evidence| storage::weigh(evidence, check(evidence)?),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let no_room = || {
        evidence
            .variable("CUDA_CACHE_MAXSIZE")
            .filter(|size| size.value == "0")
            .map(|size| ("CUDA_CACHE_MAXSIZE", size))
    };
    let (name, variable) = evidence
        .switch("CUDA_CACHE_DISABLE")
        .map(|switch| ("CUDA_CACHE_DISABLE", switch))
        .or_else(no_room)?;
    let summary =
        format!("{name}={} makes the driver compile any PTX again at every start", variable.value);
    Some(
        Draft::new(Warning, Certain, summary)
            .subjects([name])
            .quote(&variable.quote)
            .fix(environment::unset(evidence, name)),
    )
}
