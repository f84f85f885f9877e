use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::JitForced,
    title: "Machine code is ignored in favour of PTX",
    detects: "CUDA_FORCE_PTX_JIT=1, or its older name CUDA_FORCE_JIT=1.",
    matters: "It is meant for testing. Every library is compiled again, which takes minutes, and code without PTX fails.",
    example: Pasted("export CUDA_FORCE_PTX_JIT=1"),
    fix: "Unset it, and take it out of the script or image that sets it.",
    sources: &[sources::VARIABLES],
    check: Check::Single(check),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let name = code::force_jit_variable(evidence)?;
    let variable = evidence.switch(name)?;
    let summary = format!(
        "{name}=1 makes the driver compile every kernel from PTX, even where machine code exists, which can add minutes to a start"
    );
    let cost = job::profiled(evidence).map(|job| job.time.jit_seconds);
    let draft = Draft::new(Warning, Certain, summary).cost(cost).charged_to(TimeBucket::Jit);
    Some(draft.subjects([name]).quote(variable).fix(environment::unset(evidence, name)))
}
