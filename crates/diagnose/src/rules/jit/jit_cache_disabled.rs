use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::JitCacheDisabled,
    title: "The JIT cache is switched off",
    detects: "CUDA_CACHE_DISABLE=1, or a cache size of 0.",
    matters: "Whatever the driver must compile, it compiles again at every start.",
    example: Pasted("export CUDA_CACHE_DISABLE=1"),
    fix: "Unset it, and take it out of the script or image that sets it.",
    sources: &[sources::VARIABLES],
    check: Check::Single(|evidence| storage::scale_to_job(evidence, check(evidence)?)),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let disabled = evidence.switch("CUDA_CACHE_DISABLE");
    let name = if disabled.is_some() { "CUDA_CACHE_DISABLE" } else { "CUDA_CACHE_MAXSIZE" };
    let variable = disabled.or(evidence.variable(name).filter(|size| size.value == "0"))?;
    let summary =
        format!("{name}={} makes the driver compile any PTX again at every start", variable.value);
    let draft = Draft::new(Warning, Certain, summary);
    Some(draft.subjects([name]).quote(variable).fix(environment::unset(evidence, name)))
}
