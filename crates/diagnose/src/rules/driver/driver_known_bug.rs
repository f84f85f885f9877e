use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::DriverKnownBug,
    title: "This driver version has a known bug",
    detects: "The driver's version, and the GPU where it matters, against a cited table. A match is a note. It is a warning when the bug's symptom is in the evidence too, or for the 331 series, whose only symptom is slowness.",
    matters: "A driver's bug looks like a fault of the program or of the hardware, and an administrator wants a citation before upgrading.",
    example: Pasted(
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module 331.67\nGPU 0: Tesla K40c (UUID: GPU-0)",
    ),
    fix: "Upgrade the driver to the version that the finding names, or send the finding to whoever administers the machine. Risk: every GPU job must stop for the upgrade.",
    sources: &[sources::RELEASE_NOTES],
    check: Check::Single(|evidence| known_bugs::draft(&known_bugs::of_driver(evidence))),
};
