//! Judges evidence. Each rule is a pure function of one `Evidence`, or of several set side by side.

pub mod assembler;
mod bugs;
mod build_advice;
pub mod code;
mod command;
pub mod compare;
mod coverage;
mod finding;
pub mod fleet;
mod image;
mod jit_advice;
pub mod job;
pub mod knowledge;
mod masked;
mod memory;
pub mod probe;
mod quantities;
mod ranking;
mod recovery;
mod rule;
mod rules;
mod shortfall;
pub mod stack;
pub mod start_up;
mod statistics;
pub mod storage;
pub mod topology;
mod traits;
pub mod words;

use gpuwhy_evidence::{Evidence, Skipped};

pub use finding::{Confidence, Finding, Reference, Severity, SourceKind};
pub use quantities::Unit;
pub use rule::{Example, Rule};
pub use rules::RULES;
pub use shortfall::{has_alternatives, in_use};

#[derive(Debug, Default)]
pub struct Diagnosis {
    /// Root causes first, notes last.
    pub findings: Vec<Finding>,
    pub skipped: Vec<Skipped>,
}

pub fn diagnose(evidence: &Evidence) -> Diagnosis {
    let rules = RULES.iter().filter(|rule| coverage::applies(evidence, rule));
    let drafts = rules.filter_map(|rule| Some((*rule, (rule.check)(evidence)?))).collect();
    let findings = ranking::rank(drafts);
    Diagnosis { skipped: coverage::skipped(evidence, &findings), findings }
}

pub fn rule(id: &str) -> Option<&'static Rule> {
    RULES.iter().copied().find(|rule| rule.id == id)
}
