use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::LibraryKnownBug,
    title: "This library version has a known bug",
    detects: "The versions of nvcc, cuBLAS, cuDNN, NCCL and PyTorch against a cited table. A match is a note, and a warning when the bug's symptom is in the evidence too.",
    matters: "Some of these bugs give wrong results or hangs that no change to the program would fix. Most need one particular operation.",
    example: Pasted(
        "NCCL version 2.25.1+cuda12.8\nNCCL WARN ncclMaxSharedMem 82240 exceeds device/fn maxSharedMem 79856",
    ),
    fix: "Upgrade to the version that the finding names.",
    sources: &[sources::RELEASE_NOTES],
    check: Check::Single(check),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    // `gpuwhy check` lists the bugs that show no symptom. After every `run` they would be noise.
    known_bugs::draft(&known_bugs::of_libraries(evidence))
        .filter(|draft| evidence.job.is_none() || draft.finding.severity > Note)
}
